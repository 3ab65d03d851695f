"""Writing a call's result and its side effects on the tape, and reading them back."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_pp.distributed.serialization import DTYPE_CODES, DTYPES
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import Weight
from lightning_pp.replay import codec
from lightning_pp.replay.activations import ActivationStore
from lightning_pp.replay.refs import EVERYWHERE, NOWHERE
from lightning_pp.replay.signature import Call
from lightning_pp.replay.tape import Effects
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils.torch_compat import is_alias, version_of

VALUE, TENSOR, TENSORS, PICKLED, UNAVAILABLE, REPEAT = range(6)
"""How a result is encoded. `REPEAT` has every rank make the call, which gives views of a tensor that they all have."""

_PLAIN = frozenset({type(None), bool, int, float, str})
_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RecursionError, ValueError)
_HOST = torch.device("cpu")
# These change their arguments without counting a version.
_QUIET_WRITERS = frozenset({"batch_norm", "instance_norm", "native_batch_norm", "data="})


class Results:
    """A tensor is encoded as a slot (number, shape, dtype, whether on the accelerator), as the position of an argument,
    or as the negative index of a weight."""

    def __init__(
        self, values: ActivationStore, weights: Sequence[Weight], indices: dict[int, int], device: torch.device
    ):
        self._values, self._weights, self._indices, self._device = values, weights, indices, device
        self.counter = 0
        self.made: list[Tensor] = []
        self.tensors: list[Tensor] = []
        self._replaced = False
        self._forms: dict[Any, Any] = {}  # One object for each, which is then sent once.

    def number(self) -> int:
        self.counter += 1
        return self.counter - 1

    def _spec(self, tensor: Tensor, call: Call) -> Any:
        values = self._values
        ref = values.table.get(id(tensor))
        if ref is None or ref.serial != values.serial or ref.stage == EVERYWHERE:
            for argument in call.older:
                if call.tensors[argument] is tensor:
                    return argument
            if (weight := self._indices.get(id(tensor))) is not None:
                return -1 - weight
            if is_placeholder(tensor):
                raise UnsupportedError(
                    f"A block computes with `{tensor.label}`, which lives on another pipeline rank and which it did "  # type: ignore[attr-defined]
                    "not use in the first step. Pass the weight to the block as an argument, or register it there too."
                )
            if ref is not None:  # It has a number from another step, which may still need it.
                tensor, self._replaced = tensor.view_as(tensor), True
            ref = values.add(tensor, self.number(), values.stage)
            self.made.append(tensor)
        form = tuple(tensor.shape), DTYPE_CODES[tensor.dtype], not tensor.is_cpu
        return ref.number, self._forms.setdefault(form, form)

    def _tensor(self, spec: Any, call: Call) -> Tensor:
        if type(spec) is int:
            return call.tensors[spec] if spec >= 0 else self._weights[-1 - spec].tensor
        number, (shape, code, on_device) = spec
        return self._values.recall(number, shape, DTYPES[code], self._device if on_device else _HOST)

    def encode(self, result: Any, call: Call) -> tuple[Any, Any]:
        """The encoding, and the result to hand to the step. The new tensors are left in `made`."""
        kind = type(result)
        self.made, self._replaced = [], False
        encoded: tuple[Any, ...]
        if kind in _PLAIN:
            return (VALUE, result), result
        if isinstance(result, Tensor):
            encoded = TENSOR, self._spec(result, call)
        elif kind is tuple and all(item is None or isinstance(item, Tensor) for item in result):
            encoded = TENSORS, [None if item is None else self._spec(item, call) for item in result]
        else:
            try:
                encoded = PICKLED, codec.encode(result, lambda tensor: self._spec(tensor, call), call.objects)
            except _UNPICKLABLE:
                return (UNAVAILABLE,), result
        return encoded, self.decode(encoded, call) if self._replaced else result

    def decode(self, encoded: Any, call: Call) -> Any:
        kind = encoded[0]
        if kind == TENSOR:
            return self._tensor(encoded[1], call)
        if kind == VALUE:
            return encoded[1]
        if kind == TENSORS:
            return tuple([None if spec is None else self._tensor(spec, call) for spec in encoded[1]])
        if kind == PICKLED:
            try:
                return codec.decode(encoded[1], lambda spec: self._tensor(spec, call), self._device, call.objects)
            except codec.UnknownTypeError:
                pass
        return codec.Unavailable(str(call.key[0]))

    def rename(self, result: Any, call: Call, first: int) -> bool:
        """Number what a block made from slot `first` on and returned, as `encode` would have if it had not been taped.

        Returns whether the result could have been encoded.
        """
        values, last = self._values, self.counter

        def visit(tensor: Tensor) -> None:
            ref = values.own(tensor)
            if ref is not None and first <= ref.number < last and ref.stage != EVERYWHERE:
                values.rename(ref, self.number())

        try:
            codec.encode(result, visit, call.objects)
        except _UNPICKLABLE:
            return False
        return True

    def share(self, result: Any, call: Call, first: int) -> None:
        """Number the views that every rank has made of the call's first tensor."""
        base = self._values.own(call.tensors[0])
        for offset, view in enumerate(result if isinstance(result, (tuple, list)) else [result]):
            self._values.add(view, first + offset, EVERYWHERE).root = call.tensors[0] if base is None else base.root

    def changed(self, call: Call, versions: list[int]) -> list[int]:
        """The positions of the tensors that a call changed in place."""
        name = call.key[0]
        if versions == (after := versions_of(call.tensors)) and (not call.older or type(name) is int):
            return []
        changed = [argument for argument, version in enumerate(versions) if version != after[argument]]
        if type(name) is str and call.older and not changed:
            if name in _QUIET_WRITERS or name.startswith("distributed."):
                return [at for at in call.older if name == "data=" or not call.tensors[at].requires_grad]
            if versions[0] < 0 and (name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))):
                return [0]
        return changed

    def effects(self, call: Call, changed: list[int], exclusive: Sequence[bool]) -> Effects:
        """Record changes. A weight that only this rank holds (`exclusive`) is nobody else's business."""
        values = self._values
        refs, older = [], []
        for argument in changed:
            tensor = call.tensors[argument]
            ref = values.own(tensor)
            if ref is not None and argument not in call.older:
                refs.append(ref.number)
                values.changed(ref)
            elif (weight := self._indices.get(id(tensor))) is None or not exclusive[weight]:
                numbers = [] if tensor.grad_fn is None else [self.number(), self.number()]
                older.append((argument, len(self.tensors), *numbers))
                self.tensors.append(tensor.detach().clone())
                self._promote(tensor, numbers, values.stage)
        for argument, value in enumerate(call.objects):
            if isinstance(value, torch.Generator):
                older.append((-1 - argument, len(self.tensors)))
                self.tensors.append(value.get_state())
        return refs, older

    def apply(self, effects: Effects, call: Call) -> None:
        for argument, value, *numbers in effects[1]:
            if argument < 0:
                call.objects[-1 - argument].set_state(value)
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
            ref = self._values.own(tensor)
            if ref is not None and ref.root is not None:
                self._promoted(ref.root, numbers[1], stage)
            self._promoted(tensor, numbers[0], stage)

    def _promoted(self, tensor: Tensor, number: int, stage: int) -> None:
        self._values.rename(self._values.add(tensor, -1, stage), number)


def versions_of(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return [-1 if tensor.is_inference() else version_of(tensor) for tensor in tensors]


def views_of(result: Any, tensor: Tensor) -> bool:
    """Whether `result` is one or more new views of `tensor`."""
    items = result if isinstance(result, (tuple, list)) and result else [result]
    return all(isinstance(i, Tensor) and i is not tensor and is_alias(i, tensor) for i in items)
