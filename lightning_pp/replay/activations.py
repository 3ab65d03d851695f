"""The tensors of one micro-batch on one rank: which are here, which go to the next stage, and how gradients go back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.replay.refs import EVERYWHERE, NOWHERE, RefTable, RemoteTensor, TensorRef, is_held, swap_activation
from lightning_pp.replay.signature import Call
from lightning_pp.replay.subclasses import CLASS, check_sendable
from lightning_pp.replay.tape import Segment
from lightning_pp.tensors.sharded_weight import is_sharded
from lightning_pp.tensors.storageless import call_plainly
from lightning_pp.tensors.swap import is_dispatch_subclass
from lightning_pp.utils.torch_compat import base_of, is_alias, run_backward, unsafe_view

_WORTH_FREEING = 1 << 16

WEIGHT = -1
"""In a group of aliases, stands for a weight of the model."""

ActivationGrads = dict[tuple[int, int], Tensor]
"""By the stage that the tensor came from, and its number."""


class StageOutput(NamedTuple):
    """The tensors that go to the next stage.

    Attributes:
        requires_grad: By their numbers, in the order of `tensors`.
        aliases: The groups of numbers that shared memory.
    """

    requires_grad: dict[int, bool]
    aliases: list[list[int]]
    tensors: list[Tensor]


class ActivationStore:
    """`fetch(stage, serial, number)` asks the rank that ran a stage for a tensor that it kept, detached, in `kept`."""

    def __init__(self, table: RefTable, serial: int, fetch: Callable[[int, int, int], Tensor | None]) -> None:
        self.table, self.serial, self._fetch = table, serial, fetch
        self.stage = 0
        self.refs: dict[int, TensorRef] = {}
        self.kept: dict[int, Tensor] = {}
        self.weight_views: dict[int, int] = {}
        self.aliases: list[list[int]] = []
        self.spoiled: set[int] = set()
        self._inbox: dict[int, Tensor] = {}
        self._holders: dict[int, tuple[int, bool]] = {}
        self._last_stage: int | None = None
        self._leaves: dict[int, ActivationGrads] = {}
        self._edges: dict[int, dict[int, GradientEdge]] = {}
        self._origins: dict[int, GradientEdge] = {}  # Of those that were made or last changed in an earlier stage here.
        self._received: dict[int, object] = {}  # The `grad_fn` with which each arrived in this stage.

    def add(self, tensor: Tensor, number: int, stage: int, root: Tensor | None = None) -> TensorRef:
        ref = self.refs[number] = self.table.add(tensor, self.serial, number, stage, root)
        return ref

    def own(self, tensor: Tensor) -> TensorRef | None:
        ref = self.table.get(id(tensor))
        return ref if ref is not None and ref.serial == self.serial else None

    def forget(self, ref: TensorRef) -> None:
        del self.refs[ref.number], self.table[ref.key]

    def rename(self, ref: TensorRef, number: int) -> None:
        if ref.number in self.weight_views:
            self.weight_views[number] = self.weight_views.pop(ref.number)
        for table in (self._origins, self._received):
            if ref.number in table:
                table[number] = table.pop(ref.number)  # type: ignore[assignment]
        del self.refs[ref.number]
        ref.renumber(number)
        self.refs[number] = ref
        if number in self._inbox:
            self._put(number, self._inbox.pop(number))

    def recall(self, number: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The object for a recorded result: the one that exists, the value that was sent, or a `RemoteTensor`."""
        ref = self.refs.get(number)
        if ref is not None and (tensor := ref()) is not None:
            if ref.stage not in (self.stage, EVERYWHERE) and (tensor.shape != shape or tensor.dtype != dtype):
                swap_activation(tensor, RemoteTensor.make(shape, dtype, device))
            return tensor
        if (tensor := self._inbox.pop(number, None)) is not None:
            self.add(tensor, number, self.stage)
        else:
            self.add(tensor := RemoteTensor.make(shape, dtype, device), number, NOWHERE)
        return tensor

    def note_segment(self, segment: Segment, stage: int) -> None:
        """Take note of another rank's segment, or of this rank's own."""
        for number, requires_grad in segment.withheld.items():
            self._holders[number] = stage, requires_grad
        self.spoiled.update(segment.spoiled)
        if segment.pending is None:
            self._last_stage = stage

    def deliver(self, segment: Segment) -> None:
        for number, value in segment.delivered.items():
            self._put(number, value.detach())

    def enter(self, stage: int, output: StageOutput | None) -> None:
        self.stage = stage
        self._inbox.clear()
        if output is not None:
            self.aliases = output.aliases
            for (number, requires_grad), tensor in zip(output.requires_grad.items(), output.tensors, strict=True):
                self._put(number, self._attach(tensor, stage - 1, number) if requires_grad else tensor.detach())

    def _attach(self, tensor: Tensor, source: int, number: int) -> Tensor:
        self._leaves.setdefault(self.stage, {})[source, number] = tensor.requires_grad_()
        with torch.enable_grad():  # A leaf could not be changed in place.
            if tensor.nbytes <= _WORTH_FREEING:
                self._received[number] = (value := tensor.clone()).grad_fn
                return value
            self._received[number] = (value := unsafe_view(tensor, tensor.shape)).grad_fn
        # Only the leaf's gradient is needed now. It gives up its memory, and keeps its layout.
        tensor.data = torch.empty_like(tensor)
        tensor.untyped_storage().resize_(0)
        return value

    def _put(self, number: int, value: Tensor) -> None:
        ref = self.refs.get(number)
        if ref is None or (tensor := ref()) is None:
            self._inbox[number] = value
        else:
            swap_activation(tensor, value)
            ref.move_to(self.stage)

    def resolve(self, ref: TensorRef, *, required: bool = True) -> bool:
        """Bring a tensor that was not sent, because no step has needed it here before."""
        number = ref.number
        if number in self.spoiled:
            raise UnsupportedError(
                "Two tensors that share memory crossed from one stage to the next, one was changed in place there, "
                "and the other is used afterwards. Use the out-of-place operation, or `.clone()` one of them."
            )
        if type(remote := ref()) is RemoteTensor and required:
            check_sendable(vars(remote).get(CLASS, Tensor))
        source, requires_grad = self._holders.get(number, (self._last_stage, False))
        value = None if source is None else self._fetch(source, self.serial, number)
        if value is None or source is None:
            if not required:
                return False
            raise PipelineError(
                "This rank reads a tensor of the step that another pipeline rank has already freed, in code that "
                "only some ranks run (such as a logger's). Return the tensor from the step, and use it in "
                "`on_train_batch_end` or a similar hook. If `torch.vmap` or a native kernel reads it, call that inside "
                "an `autograd.Function`."
            )
        tensor = ref()
        assert tensor is not None
        value = value.to(tensor.device, copy=True)
        self._put(number, self._attach(value, source, number) if requires_grad else value)
        return True

    def changed(self, ref: TensorRef) -> None:
        """A tensor was changed in place here, which the copies of its aliases have missed."""
        for group in self.aliases:
            if ref.number not in group:
                continue
            if WEIGHT in group:
                raise UnsupportedError(
                    "The step changes a weight in place through a view (such as `.data`), on a pipeline rank that "
                    "does not own it. Change weights in a hook such as `on_train_batch_end`."
                )
            for number in group:
                if number != ref.number and number in self.refs:
                    self.spoiled.add(number)
                    self.refs[number].move_to(NOWHERE)

    def is_received(self, ref: TensorRef, tensor: Tensor) -> bool:
        """Whether a tensor of this stage is as an earlier one made it. Its gradient here is then only a part."""
        return ref.number in self._received and self._received[ref.number] is tensor.grad_fn

    def origin(self, ref: TensorRef) -> GradientEdge | None:
        """Where a tensor's whole gradient arrives, if that is in an earlier stage of this rank."""
        return self._origins.get(ref.number)

    def changed_elsewhere(self, numbers: list[int]) -> None:
        for number in numbers:
            self._origins.pop(number, None)

    def follow_weight_views(self, call: Call, weight_indices: dict[int, int], made: list[Tensor]) -> dict[int, int]:
        """Note which tensors that a call `made` are views of a weight. Returns the weight behind each argument."""
        found = {}
        for argument, tensor in enumerate(call.tensors):
            ref = self.own(tensor)
            if (weight := self.weight_views.get(ref.number) if ref else weight_indices.get(id(tensor))) is not None:
                found[argument] = weight
                self.weight_views.update(
                    {self.table[id(view)].number: weight for view in made if is_alias(view, tensor)}
                )
        return found

    def forget_dead(self) -> None:
        self.refs = {number: ref for number, ref in self.refs.items() if ref() is not None}

    def alive(self) -> list[TensorRef]:
        """The tensors that the step can still reach. The others are forgotten."""
        self.forget_dead()
        return [s for s in self.refs.values() if is_held(s) and s.stage != EVERYWHERE and self.table.get(s.key) is s]

    def leave(self, wanted: Callable[[int], bool]) -> tuple[StageOutput, dict[int, bool]]:
        """End the stage: what to send on, and what is withheld."""
        output, withheld = StageOutput({}, [], []), {}
        edges = self._edges[self.stage] = {}
        for ref in self.alive():
            if ref.stage != self.stage or (tensor := ref()) is None:
                continue
            # A view that was taken under `no_grad` says that it requires a gradient, but has no way to pass one on.
            severed = tensor.grad_fn is None and (base := base_of(tensor)) is not None and base.requires_grad
            number, requires_grad = ref.number, tensor.requires_grad and not severed
            if requires_grad:
                edges[number] = get_gradient_edge(tensor)
                if not self.is_received(ref, tensor):
                    self._origins[number] = edges[number]
            if not can_travel(tensor):
                pass  # Another rank that needs it is refused.
            elif wanted(number):
                output.requires_grad[number] = requires_grad
                output.tensors.append(values_of(tensor))
            else:
                withheld[number] = requires_grad
                self.kept[number] = values_of(tensor)
            ref.move_to(NOWHERE)
        numbers, self._received = list(output.requires_grad), {}
        if len(numbers) > 1:
            output.aliases.extend(_sharing(numbers, output.tensors))
        output.aliases.extend([number, WEIGHT] for number in numbers if number in self.weight_views)
        output.aliases.extend(group for group in self.aliases if any(number in group for number in numbers))
        return output, withheld

    def backward(
        self, stage: int, gradients: ActivationGrads, seeds: Iterable[tuple[Tensor, Tensor]]
    ) -> ActivationGrads:
        """Run a stage's backward pass. The result is `gradients`, less this stage's, plus those of its inputs."""
        edges, self._origins, self._received = self._edges.pop(stage, {}), {}, {}
        pairs: list[tuple[Any, Tensor]] = list(seeds)
        pairs += [(edges[key[1]], gradients.pop(key)) for key in list(gradients) if key[0] == stage]
        if pairs:
            run_backward(*zip(*pairs, strict=True))
        return _with_those_of(self._leaves.pop(stage, {}), gradients)

    def graph_of(self, stage: int) -> tuple[dict[int, GradientEdge], ActivationGrads]:
        """The edges of what a stage has left, and the leaves of what it has received."""
        return self._edges.get(stage, {}), self._leaves.get(stage, {})

    def forget_graphs(self) -> None:
        for table in (self._edges, self._leaves, self._origins, self._received):
            table.clear()


def _with_those_of(leaves: ActivationGrads, gradients: ActivationGrads) -> ActivationGrads:
    for key, leaf in leaves.items():
        if (gradient := leaf.grad) is not None:
            gradients[key] = gradient + gradients[key] if key in gradients else gradient
            leaf.grad = None
    return gradients


def can_travel(tensor: Tensor) -> bool:
    return not is_dispatch_subclass(tensor) or is_sharded(tensor)


def values_of(tensor: Tensor) -> Tensor:
    """Without its history and its class."""
    if is_sharded(tensor):
        return call_plainly(Tensor.detach, (tensor,), None).clone()
    return tensor.detach() if type(tensor) is Tensor else call_plainly(Tensor.detach, (tensor,), None)


def _sharing(numbers: list[int], tensors: list[Tensor]) -> list[list[int]]:
    """The pairs of tensors that may have elements in common."""
    spans = []
    for number, tensor in zip(numbers, tensors, strict=True):
        if tensor.layout is torch.strided and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size(), number, tensor))
    spans.sort(key=lambda span: span[0])
    pairs = []
    for index, (_, end, number, tensor) in enumerate(spans):
        for start, _, other, second in spans[index + 1 :]:
            if start > end:
                break
            if _intersect(tensor, second):
                pairs.append([number, other])
    return pairs


def _intersect(first: Tensor, second: Tensor) -> bool:
    """False only for the common case of interleaved parts: those of `chunk` or `split` along an inner dimension."""
    if first.stride() != second.stride() or first.dtype != second.dtype:
        return True
    distance = second.storage_offset() - first.storage_offset()
    inner, reach = 0, 0
    for stride, size, other in sorted(zip(first.stride(), first.shape, second.shape, strict=True)):
        if max(size, other) > 1 and stride > distance:
            return not (inner < distance and distance + reach < stride)
        inner, reach = inner + (size - 1) * stride, reach + (other - 1) * stride
    return True
