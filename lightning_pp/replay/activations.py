"""The tensors of one micro-batch on one rank: which are here, which cross a cut, and how gradients go back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, _engine_run_backward, get_gradient_edge

from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.replay.refs import EVERYWHERE, NOWHERE, Ghost, Slot, Table, become, is_held
from lightning_pp.replay.tape import Segment

_WORTH_FREEING = 1 << 16

WEIGHT = -1
"""In a group of aliases, stands for a weight of the model."""

Gradients = dict[tuple[int, int], Tensor]
"""By the stage that the tensor came from, and its slot number."""


class Cut(NamedTuple):
    """The tensors that go to the next stage, and the groups of them that shared memory."""

    numbers: list[tuple[int, bool]]
    aliases: list[list[int]]
    tensors: list[Tensor]


class Values:
    """`fetch(stage, number)` asks the rank that ran a stage for a tensor that it kept, detached, in `kept`."""

    def __init__(self, table: Table, serial: int, fetch: Callable[[int, int], Tensor | None]) -> None:
        self.table, self.serial, self._fetch = table, serial, fetch
        self.stage = 0
        self.slots: dict[int, Slot] = {}
        self.kept: dict[int, Tensor] = {}
        self.weight_views: dict[int, int] = {}
        self.aliases: list[list[int]] = []
        self.spoiled: set[int] = set()
        self._inbox: dict[int, Tensor] = {}
        self._holders: dict[int, tuple[int, bool]] = {}
        self._last_stage: int | None = None
        self._leaves: dict[int, Gradients] = {}
        self._edges: dict[int, dict[int, GradientEdge]] = {}

    def add(self, tensor: Tensor, number: int, stage: int) -> Slot:
        slot = self.slots[number] = self.table.add(tensor, self.serial, number, stage)
        return slot

    def own(self, tensor: Tensor) -> Slot | None:
        slot = self.table.get(id(tensor))
        return slot if slot is not None and slot.serial == self.serial else None

    def rename(self, slot: Slot, number: int) -> None:
        if slot.number in self.weight_views:
            self.weight_views[number] = self.weight_views.pop(slot.number)
        del self.slots[slot.number]
        slot.number, self.slots[number] = number, slot
        if number in self._inbox:
            self._put(number, self._inbox.pop(number))

    def recall(self, number: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """The object for a recorded result: the one that exists, the value that was sent, or a new stand-in."""
        slot = self.slots.get(number)
        if slot is not None and (tensor := slot()) is not None:
            if slot.stage not in (self.stage, EVERYWHERE) and (tensor.shape != shape or tensor.dtype != dtype):
                become(tensor, Ghost.make(shape, dtype, device))
            return tensor
        if (tensor := self._inbox.pop(number, None)) is not None:
            self.add(tensor, number, self.stage)
        else:
            self.add(tensor := Ghost.make(shape, dtype, device), number, NOWHERE)
        return tensor

    def learn(self, segment: Segment, stage: int) -> None:
        """Take note of another rank's segment, or of this rank's own."""
        for number, requires_grad in segment.withheld:
            self._holders[number] = stage, requires_grad
        self.spoiled.update(segment.spoiled)
        if segment.pending is None:
            self._last_stage = stage

    def deliver(self, segment: Segment) -> None:
        for number, index in segment.delivered:
            self._put(number, segment.tensors[index].detach())

    def enter(self, stage: int, cut: Cut | None) -> None:
        self.stage = stage
        self._inbox.clear()
        if cut is not None:
            self.aliases = cut.aliases
            for (number, requires_grad), tensor in zip(cut.numbers, cut.tensors, strict=True):
                self._put(number, self._attach(tensor, stage - 1, number) if requires_grad else tensor.detach())

    def _attach(self, tensor: Tensor, source: int, number: int) -> Tensor:
        self._leaves.setdefault(self.stage, {})[source, number] = tensor.requires_grad_()
        with torch.enable_grad():
            value = tensor.clone()  # A leaf could not be changed in place.
        if tensor.nbytes > _WORTH_FREEING:  # Only its gradient is needed now.
            tensor.untyped_storage().resize_(0)
        return value

    def _put(self, number: int, value: Tensor) -> None:
        slot = self.slots.get(number)
        if slot is None or (tensor := slot()) is None:
            self._inbox[number] = value
        else:
            become(tensor, value)
            slot.stage = self.stage

    def resolve(self, slot: Slot, *, required: bool = True) -> bool:
        """Bring a tensor that was not sent, because no step has needed it here before."""
        number = slot.number
        if number in self.spoiled:
            raise UnsupportedError(
                "Two tensors that share memory crossed from one stage to the next, one was changed in place there, "
                "and the other is used afterwards. Use the out-of-place operation, or `.clone()` one of them."
            )
        source, requires_grad = self._holders.get(number, (self._last_stage, False))
        value = None if source is None else self._fetch(source, number)
        if value is None or source is None:
            if not required:
                return False
            raise PipelineError(
                "This rank reads a tensor of the step that another pipeline rank has already freed, in code that "
                "only some ranks run (such as a logger's). Return the tensor from the step, and use it in "
                "`on_train_batch_end` or a similar hook. If `torch.vmap` or a native kernel reads it, call that inside "
                "an `autograd.Function`."
            )
        tensor = slot()
        assert tensor is not None
        value = value.to(tensor.device, copy=True)
        self._put(number, self._attach(value, source, number) if requires_grad else value)
        return True

    def changed(self, slot: Slot) -> None:
        """A tensor was changed in place here, which the copies of its aliases have missed."""
        for group in self.aliases:
            if slot.number not in group:
                continue
            if WEIGHT in group:
                raise UnsupportedError(
                    "The step changes a weight in place through a view (such as `.data`), on a pipeline rank that "
                    "does not own it. Change weights in a hook such as `on_train_batch_end`."
                )
            for number in group:
                if number != slot.number and number in self.slots:
                    self.spoiled.add(number)
                    self.slots[number].stage = NOWHERE

    def alive(self) -> list[Slot]:
        """The slots that the step can still reach. The others are forgotten."""
        self.slots = {number: slot for number, slot in self.slots.items() if slot() is not None}
        return [s for s in self.slots.values() if s.stage != EVERYWHERE and self.table.get(s.key) is s and is_held(s)]

    def cut(self, wanted: Callable[[int], bool]) -> tuple[Cut, list[tuple[int, bool]]]:
        """End the stage: what to send on, and what is withheld."""
        cut, withheld = Cut([], [], []), []
        edges = self._edges[self.stage] = {}
        for slot in self.alive():
            if slot.stage != self.stage or (tensor := slot()) is None:
                continue
            # A view that was taken under `no_grad` says that it requires a gradient, but has no way to pass one on.
            severed = tensor.grad_fn is None and tensor._base is not None and tensor._base.requires_grad
            number, requires_grad = slot.number, tensor.requires_grad and not severed
            if requires_grad:
                edges[number] = get_gradient_edge(tensor)
            if wanted(number):
                cut.numbers.append((number, requires_grad))
                cut.tensors.append(tensor.detach())
            else:
                withheld.append((number, requires_grad))
                self.kept[number] = tensor.detach()
            slot.stage = NOWHERE
        numbers = [number for number, _ in cut.numbers]
        if len(numbers) > 1:
            cut.aliases.extend(_sharing(numbers, cut.tensors))
        cut.aliases.extend([number, WEIGHT] for number in numbers if number in self.weight_views)
        cut.aliases.extend(group for group in self.aliases if any(number in group for number in numbers))
        return cut, withheld

    def backward(self, stage: int, gradients: Gradients, seeds: Iterable[tuple[Tensor, Tensor]]) -> Gradients:
        """Run a stage's backward pass. The result is `gradients`, less this stage's, plus those of its inputs."""
        edges = self._edges.pop(stage, {})
        pairs: list[tuple[Any, Tensor]] = list(seeds)
        pairs += [(edges[key[1]], gradients.pop(key)) for key in list(gradients) if key[0] == stage]
        if pairs:
            run_backward(*zip(*pairs, strict=True))
        for key, leaf in self._leaves.pop(stage, {}).items():
            if (gradient := leaf.grad) is not None:
                gradients[key] = gradient + gradients[key] if key in gradients else gradient
                leaf.grad = None
        return gradients


def run_backward(roots: Sequence[Any], gradients: Sequence[Tensor]) -> None:
    _engine_run_backward(tuple(roots), tuple(gradients), False, False, (), allow_unreachable=True, accumulate_grad=True)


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
