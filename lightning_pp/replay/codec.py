"""Turning batches and results into bytes without trusting the sender.

This is pickle with every global taken out: a class or function travels as a name, and the receiver looks the name up
among those that it has itself encoded. Nothing is imported, and nothing unknown is called.
"""

from __future__ import annotations

import collections
import contextlib
import io
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pp.distributed.serialization import DTYPE_CODES, DTYPES, PlainUnpickler
from lightning_pp.errors import PipelineError
from lightning_pp.replay import subclasses
from lightning_pp.utils.trees import is_own_namespace

_known: dict[str, Any] = {}
_GLOBALS = (type, types.FunctionType, types.BuiltinFunctionType)
UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RecursionError, ValueError)
PLAIN = frozenset({type(None), bool, int, float, str})
_OWNERS = (type(None), types.ModuleType, type)


class UnknownTypeError(PipelineError):
    """The bytes name a class that this rank has not met."""


class Unavailable:
    """Stands for a Python object that another rank made and could not send."""

    def __init__(self, origin: str) -> None:
        self._origin = origin

    def _refuse(self, *_: Any) -> NoReturn:
        raise PipelineError(
            f"The result of `{self._origin}` was made on another pipeline rank and cannot be sent here. "
            "Use it inside the block that makes it, or keep only tensors and plain Python values from it."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __iter__ = __getitem__ = __len__ = _refuse

    def __bool__(self) -> bool:
        return True


class _Encoder(pickle.Pickler):
    def __init__(
        self, stream: io.BytesIO, tensor: Callable[[Tensor], Any], kept: Sequence[Any], dressed: set[int]
    ) -> None:
        super().__init__(stream, protocol=4)
        self._tensor, self._objects, self._dressed = tensor, kept, dressed
        self._kept = {id(value): index for index, value in enumerate(kept)}

    def _encode_subclass(self, value: Tensor) -> Any:
        """An attribute that cannot be sent is left out, so using it is an error."""
        self._dressed.add(id(value))
        reference, fields = self._tensor(value), {}
        for name, field in subclasses.own_fields(value).items():
            with contextlib.suppress(*UNPICKLABLE):
                _Encoder(stream := io.BytesIO(), self._tensor, self._objects, self._dressed).dump(field)
                fields[name] = stream.getvalue()
        return "subclass", (reference, subclasses.class_name(type(value)), fields)

    def reducer_override(self, value: Any) -> Any:
        if is_own_namespace(value):
            return _own_namespace, (type(value),), None, None, iter(dict.items(value))
        return NotImplemented

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            is_bare = subclasses.is_bare(value) or id(value) in self._dressed
            return ("tensor", self._tensor(value)) if is_bare else self._encode_subclass(value)
        if id(value) in self._kept:
            return "kept", self._kept[id(value)]
        if isinstance(value, (torch.dtype, torch.device)):
            return _name_constant(value)
        if isinstance(value, (nn.Module, types.MethodType)) or value is getattr:
            raise pickle.PicklingError(f"a {type(value).__name__} cannot be sent")
        if isinstance(value, _GLOBALS):
            name = f"{value.__module__}.{value.__qualname__}"
            if "<" in value.__name__ or getattr(value, "__closure__", None):
                raise pickle.PicklingError(f"the local function {name} cannot be sent")
            # A method's name does not tell its object, so the receiver would take another object's.
            if not isinstance(getattr(value, "__self__", None), _OWNERS) and not isinstance(value, type):
                raise pickle.PicklingError(f"the bound method {value.__qualname__} cannot be sent")
            _known[name] = value
            return "global", name
        return None


def _own_namespace(cls: type[dict[Any, Any]]) -> dict[Any, Any]:
    made = dict.__new__(cls)
    object.__setattr__(made, "__dict__", made)
    return made


class _Decoder(PlainUnpickler):
    def __init__(self, data: bytes, tensor: Callable[[Any], Tensor], kept: Sequence[Any], device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._tensor, self._kept, self._device = tensor, kept, device

    def persistent_load(self, reference: Any) -> Any:
        kind, value = reference
        if kind == "tensor":
            return self._tensor(value)
        if kind == "subclass":
            tensor, value, fields = value
            if (cls := subclasses.find_class(value)) is not None:
                fields = {name: decode(data, self._tensor, self._device, self._kept) for name, data in fields.items()}
                return subclasses.dress(self._tensor(tensor), cls, fields)
        if kind == "kept":
            return self._kept[value]
        if kind in ("dtype", "device"):
            return _find_constant(kind, value, self._device)
        if value not in _known:
            raise UnknownTypeError(
                f"Another rank sent a `{value}`, a type that this rank has not met in its own batches or results. "
                "Use tensors, arrays, plain Python values and containers, or the same types on every rank."
            )
        return _known[value]


def encode(value: Any, tensor: Callable[[Tensor], Any], kept: Sequence[Any] = ()) -> bytes:
    """Encode `value`, with each tensor replaced by `tensor(it)` and each object in `kept` by its position."""
    stream = io.BytesIO()
    _Encoder(stream, tensor, kept, set()).dump(value)
    return stream.getvalue()


def decode(data: bytes, tensor: Callable[[Any], Tensor], device: torch.device, kept: Sequence[Any] = ()) -> Any:
    """The inverse of `encode`. The sender's accelerator becomes `device`."""
    return _Decoder(data, tensor, kept, device).load()


def abbreviate(value: Any, tensor: Callable[[Tensor], Any]) -> tuple[str, Any] | None:
    """A quicker form for a single plain value, tensor, dtype or device."""
    if (kind := type(value)) in PLAIN:
        return "plain", value
    if kind is Tensor and subclasses.is_bare(value):
        return "tensor", tensor(value)
    return _name_constant(value) if kind is torch.dtype or kind is torch.device else None


def expand(short: tuple[Any, ...], tensor: Callable[[Any], Tensor], device: torch.device) -> Any:
    """The inverse of `abbreviate`."""
    kind, value = short
    return value if kind == "plain" else tensor(value) if kind == "tensor" else _find_constant(kind, value, device)


def _name_constant(value: torch.dtype | torch.device) -> tuple[str, Any]:
    return ("dtype", DTYPE_CODES[value]) if isinstance(value, torch.dtype) else ("device", value.type)


def _find_constant(kind: str, name: Any, device: torch.device) -> torch.dtype | torch.device:
    return DTYPES[name] if kind == "dtype" else device if name == device.type else torch.device(name)


# What torch calls return is known from the start.
encode(
    [
        np.zeros(1),
        collections.deque(),
        types.SimpleNamespace(),
        np.float32(0),
        torch.Size(),
        collections.OrderedDict(),
        _own_namespace,
        1j,
        slice(0),
        range(0),
        bytearray(),
        list(torch.return_types.all_return_types),
    ],
    id,
)
