"""Describing a call so that ranks can tell whether they made the same one."""

from __future__ import annotations

import enum
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp.replay.refs import EVERYWHERE, RefTable, RemoteTensor, TensorRef
from lightning_pp.replay.stand_ins import RemoteAddress
from lightning_pp.replay.tape import Key, Name
from lightning_pp.utils.torch_compat import is_functional_collective

FUNCTIONAL_COLLECTIVE = "distributed.functional_collective"
_ATOMS = frozenset({type(None), bool, int, bytes})
_MOVES = frozenset({"to", "cuda"})
_names: dict[Any, str] = {}
_opaque: set[type] = set()  # The types that `_describe_other` has found nothing in.


def name_of(function: Any) -> str:
    name = _names.get(function)
    if name is None:
        name = getattr(function, "__name__", type(function).__name__)
        if name in ("__get__", "__set__"):
            field = getattr(function.__self__, "fget", function.__self__)
            name = getattr(field, "__name__", "property") + "=" * (name == "__set__")
        elif str(getattr(function, "__module__", "")).startswith("torch.distributed"):
            name = f"distributed.{name}"
        elif is_functional_collective(function):
            name = FUNCTIONAL_COLLECTIVE
        _names[function] = name
    return name


class Call:
    """A call's key, and what its arguments hold.

    Attributes:
        tensors: The tensor arguments, in order.
        refs: Those that this step made, and that may be on another rank.
        weights: The indices of the model's weights among them.
        older: The indices of those that are older than the step, or views of such, weights included.
        objects: The arguments that the key gives only by type.
        foreign: Whether one was made by another micro-batch of this batch.
        is_flat: The arguments are only tensors, plain values and tuples of them, so they have no state.
    """

    __slots__ = (
        "_first",
        "_indices",
        "_serial",
        "_table",
        "foreign",
        "is_flat",
        "key",
        "name",
        "objects",
        "older",
        "refs",
        "tensors",
        "weights",
    )
    name: Name
    key: Key

    def __init__(self, table: RefTable, weights: dict[int, int], serial: int, first_serial: int) -> None:
        self._table, self._indices, self._serial, self._first = table, weights, serial, first_serial
        self.tensors: list[Tensor] = []
        self.refs: list[TensorRef] = []
        self.weights: list[int] = []
        self.older: list[int] = []
        self.objects: list[Any] = []
        self.foreign, self.is_flat = False, True

    def sign(self, name: Name, args: tuple[Any, ...], kwargs: dict[str, Any] | None, earlier: object) -> object:
        """Make the key. Returns its part for the keyword arguments, to be passed as `earlier` to the next call.

        Layer after layer gets the same masks and positions. One object for them all is sent and read once.
        """
        if name in _MOVES and len(args) > 1 and type(args[1]) is int:  # Each rank's device has another index.
            args = (args[0], "cuda", *args[2:])
        positional, named = self._describe_all(args), None
        if kwargs:
            if type(kwargs.get("device")) is int:
                kwargs = {**kwargs, "device": "cuda"}
            described = tuple(kwargs), self._describe_all(kwargs.values())
            named = earlier = earlier if described == earlier else described
        self.name, self.key = name, (name, positional, named)
        return earlier

    def sign_as(self, key: Key, *, needs_arguments: bool = True) -> None:
        self.name, self.key, self.refs = key[0], key, self.refs if needs_arguments else []

    def _describe_all(self, values: Iterable[Any]) -> tuple[Any, ...]:
        parts = []
        for value in values:
            if (kind := type(value)) in _ATOMS:
                parts.append(value)
            elif kind is Tensor or kind is RemoteTensor or isinstance(value, Tensor):
                ref = self._table.get(id(value))
                self.tensors.append(value)
                if ref is not None and ref.serial == self._serial and ref.stage != EVERYWHERE:
                    self.refs.append(ref)
                    parts.append(("#", ref.number))
                else:
                    parts.append(self._describe_older(value, ref))
            else:
                parts.append(self._describe_all(value) if kind is tuple else self._describe_rest(value, kind))
        return tuple(parts)

    def describe(self, value: Any) -> Any:
        return self._describe_all((value,))[0]

    def _describe_rest(self, value: Any, kind: type) -> Any:
        if kind is float:
            return value if value == value else "nan"
        if kind is str:
            return "cuda" if value.startswith("cuda") else value
        self.is_flat = False
        if kind is list:
            return self._describe_all(value)
        if kind in _opaque:
            self.objects.append(value)
            return kind.__name__
        if isinstance(value, dict):
            return tuple([(k if type(k) is str else None, self.describe(v)) for k, v in value.items()])
        return self._describe_other(value)

    def _describe_older(self, tensor: Tensor, ref: TensorRef | None) -> Any:
        self.older.append(len(self.tensors) - 1)
        if (weight := self._indices.get(id(tensor))) is not None:
            self.weights.append(weight)
            return ("weight", weight)
        if ref is not None and ref.serial >= self._first:
            self.foreign |= ref.serial != self._serial
            return ("#", ref.number, ref.serial)
        return ("tensor", *tensor.shape)

    def _describe_other(self, value: Any) -> Any:
        if isinstance(value, slice):
            return self._describe_all((value.start, value.stop, value.step))
        if isinstance(value, (tuple, list)):
            return self._describe_all(value)
        if isinstance(value, torch.device):
            return value.type
        if isinstance(value, RemoteAddress):
            return value.value
        if isinstance(value, (torch.dtype, enum.Enum, complex, range, np.generic, type(...), torch.memory_format)):
            return str(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return ("array", *value.shape, zlib.crc32(value.tobytes()))
        if not isinstance(value, np.ndarray) and len(_opaque) < 1024:
            _opaque.add(type(value))
        self.objects.append(value)
        return type(value).__name__
