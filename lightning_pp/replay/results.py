"""Writing a call's result and its side effects on the tape, and reading them back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lightning_pp.distributed.serialization import DTYPE_CODES, DTYPES
from lightning_pp.errors import UnsupportedError
from lightning_pp.replay import codec
from lightning_pp.replay.activations import ActivationStore
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.refs import EVERYWHERE, NOWHERE, Cursor
from lightning_pp.replay.signature import Call
from lightning_pp.replay.stand_ins import RemoteNode
from lightning_pp.replay.subclasses import is_bare
from lightning_pp.replay.tape import Effects, Encoded, ResultKind, Write
from lightning_pp.tensors.placeholder import Placeholder
from lightning_pp.utils.torch_compat import is_alias, version_of

VALUE, TENSOR, TENSORS, PICKLED, UNAVAILABLE, VIEWS, TRACED = ResultKind

_Form = tuple[tuple[int, ...], int, bool]  # Shape, dtype code, and whether it is on the accelerator.
TensorSpec = tuple[int, _Form] | int
"""A tensor's number and form; or the index of an argument; or, counting down from -1, that of a weight."""

_HOST = torch.device("cpu")
# These change their arguments without counting a version.
_QUIET_WRITERS = frozenset({"batch_norm", "instance_norm", "native_batch_norm", "data="})


class Results:
    def __init__(self, activations: ActivationStore, cursor: Cursor, local: LocalModel) -> None:
        self._activations, self._cursor, self._local = activations, cursor, local
        self._made: list[Tensor] | None = None  # While they are collected.
        self._replaced = False
        self._forms: dict[_Form, _Form] = {}  # One object for each, which is then sent once.

    def _spec(self, tensor: Tensor, call: Call) -> TensorSpec:
        activations = self._activations
        ref = activations.table.get(id(tensor))
        if ref is None or ref.serial != activations.serial or ref.stage == EVERYWHERE:
            for argument in call.older:
                if call.tensors[argument] is tensor:
                    return argument
            if (weight := self._local.weight_indices.get(id(tensor))) is not None:
                return -1 - weight
            if isinstance(tensor, Placeholder):
                raise UnsupportedError(
                    f"A block computes with `{tensor.label}`, which lives on another pipeline rank and which it did "
                    "not use in the first step. Pass the weight to the block as an argument, or register it there too."
                )
            if ref is not None:  # It has a number from another step, which may still need it.
                tensor, self._replaced = tensor.view_as(tensor), True
            ref = activations.add(tensor, self._cursor.take_number(), activations.stage)
            if self._made is not None:
                self._made.append(tensor)
        form = tuple(tensor.shape), DTYPE_CODES[tensor.dtype], not tensor.is_cpu
        return ref.number, self._forms.setdefault(form, form)

    def _tensor(self, spec: TensorSpec, call: Call) -> Tensor:
        if isinstance(spec, int):
            return call.tensors[spec] if spec >= 0 else self._local.model_blocks.weights[-1 - spec].tensor
        number, (shape, code, on_device) = spec
        tensor = self._activations.recall(number, shape, DTYPES[code], self._local.device if on_device else _HOST)
        if self._made is not None:
            self._made.append(tensor)
        return tensor

    def encode(self, result: Any, call: Call) -> tuple[ResultKind, Any, Any, list[Tensor]]:
        """The kind and the payload, the result to hand to the step, and the tensors in it that are new."""
        if type(result) in codec.PLAIN:
            return VALUE, result, result, []
        self._made, self._replaced = [], False
        payload: Any
        if isinstance(result, Tensor) and is_bare(result):
            kind, payload = TENSOR, self._spec(result, call)
        elif type(result) is tuple and all(
            item is None or (isinstance(item, Tensor) and is_bare(item)) for item in result
        ):
            kind, payload = TENSORS, [None if item is None else self._spec(item, call) for item in result]
        else:
            try:
                kind, payload = PICKLED, self.encode_value(result, call)
            except codec.UNPICKLABLE:
                kind, self._replaced = UNAVAILABLE, False
                payload = result.name() if isinstance(result, Node) else None
        made, self._made = self._made, None
        return kind, payload, self.decode(kind, payload, call) if self._replaced else result, made

    def decode(self, kind: ResultKind, payload: Any, call: Call) -> Any:
        if kind is TENSOR:
            return self._tensor(payload, call)
        if kind is VALUE:
            return payload
        if kind is TENSORS:
            return tuple([None if spec is None else self._tensor(spec, call) for spec in payload])
        if kind is PICKLED:
            with contextlib.suppress(codec.UnknownTypeError):
                return self.decode_value(payload, call)
        return RemoteNode(payload) if type(payload) is str else codec.Unavailable(str(call.name))

    @contextlib.contextmanager
    def collecting(self, tensors: list[Tensor]) -> Iterator[None]:
        """Add to `tensors` those that `encode_value` numbers and those that `decode_value` gives."""
        self._made = tensors
        try:
            yield
        finally:
            self._made = None

    def encode_value(self, value: Any, call: Call) -> Encoded:
        spec = partial(self._spec, call=call)
        return codec.abbreviate(value, spec) or codec.encode(value, spec, call.objects)

    def decode_value(self, data: Encoded, call: Call) -> Any:
        tensor, device = partial(self._tensor, call=call), self._local.device
        if isinstance(data, tuple):
            return codec.expand(data, tensor, device)
        return codec.decode(data, tensor, device, call.objects)

    def rename(self, result: Any, call: Call, first: int) -> bool:
        """Number what a block made (from number `first` on) and returned, as `encode` would for an opaque block.

        Returns whether the result could have been encoded.
        """
        activations, last = self._activations, self._cursor.next_number

        def visit(tensor: Tensor) -> None:
            ref = activations.own(tensor)
            if ref is not None and first <= ref.number < last and ref.stage != EVERYWHERE:
                activations.rename(ref, self._cursor.take_number())

        try:
            codec.encode(result, visit, call.objects)
        except codec.UNPICKLABLE:
            return False
        return True

    def share_views(self, result: Any, call: Call, first: int) -> int:
        """Number the views that every rank has made of the call's first tensor. Returns the next number."""
        base, views = self._activations.own(call.tensors[0]), result if isinstance(result, (tuple, list)) else [result]
        for number, view in enumerate(views, first):
            self._activations.add(view, number, EVERYWHERE, call.tensors[0] if base is None else base.root)
        return first + len(views)

    def changed(self, call: Call, versions: list[int]) -> list[int]:
        """The indices of the arguments that a call changed in place."""
        name = call.name
        if versions == (after := versions_of(call.tensors)) and (not call.older or type(name) is int):
            return []
        changed = [argument for argument, version in enumerate(versions) if version != after[argument]]
        if type(name) is str and call.older and not changed:
            if (name in _QUIET_WRITERS and not _only_reads_statistics(call)) or name.startswith("distributed."):
                return [at for at in call.older if name == "data=" or not call.tensors[at].requires_grad]
            if versions[0] < 0 and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
                return [0]
        return changed

    def effects(self, call: Call, changed: list[int]) -> Effects:
        """Record changes. Other ranks need not hear of those to a weight that only this rank holds."""
        activations, local, effects = self._activations, self._local, Effects([], [])
        for argument in changed:
            tensor = call.tensors[argument]
            ref = activations.own(tensor)
            if ref is not None and argument not in call.older:
                effects.changed.append(ref.number)
                activations.changed(ref)
            elif (weight := local.weight_indices.get(id(tensor))) is None or local.is_shared(weight):
                numbers = () if tensor.grad_fn is None else (self._cursor.take_number(), self._cursor.take_number())
                effects.writes.append(Write(argument, tensor.detach().clone(), numbers))
                self._promote(tensor, numbers, activations.stage)
        for argument, value in enumerate(call.objects):
            if isinstance(value, torch.Generator):
                effects.writes.append(Write(argument, value.get_state(), is_generator=True))
        return effects

    def apply(self, effects: Effects, call: Call) -> None:
        for argument, value, numbers, is_generator in effects.writes:
            if is_generator:
                call.objects[argument].set_state(value)
                continue
            tensor = call.tensors[argument]
            if (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
                tensor.data.copy_(value)
            else:
                tensor.data = value.clone()
            self._promote(tensor, numbers, NOWHERE)

    def _promote(self, tensor: Tensor, numbers: Sequence[int], stage: int) -> None:
        """An older tensor that now has a gradient exists for autograd on one rank only, like any that the step made."""
        if numbers:
            ref = self._activations.own(tensor)
            if ref is not None and ref.root is not None:
                self._promoted(ref.root, numbers[1], stage)
            self._promoted(tensor, numbers[0], stage)

    def _promoted(self, tensor: Tensor, number: int, stage: int) -> None:
        self._activations.rename(self._activations.add(tensor, -1, stage), number)


def _only_reads_statistics(call: Call) -> bool:
    named = dict(zip(*call.key[2], strict=True)) if call.key[2] else {}
    return named.get("training", named.get("use_input_stats")) is False


def versions_of(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return [-1 if tensor.is_inference() else version_of(tensor) for tensor in tensors]


def views_of(result: Any, tensor: Tensor) -> bool:
    """Whether `result` is one or more new views of `tensor`."""
    items = result if isinstance(result, (tuple, list)) and result else [result]
    return all(isinstance(i, Tensor) and i is not tensor and is_alias(i, tensor) for i in items)
