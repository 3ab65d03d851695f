"""A tensor that stays on disk until it is used, so that a rank reads only its own part of a sharded checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.tensors.storageless import (
    Args,
    Func,
    Kwargs,
    StoragelessTensor,
    Types,
    call_plainly,
    metadata_queries,
)
from lightning_pp.utils import trees

_QUERIES = metadata_queries("layout", "requires_grad", "is_sparse")


class LazyTensor(StoragelessTensor):
    """Acts as a host tensor. Copying from it keeps nothing; any other use reads it once and keeps the value.

    Tensors with equal ``origin`` are the same bytes on disk, as tied weights are.
    """

    origin: Hashable
    _reader: Callable[[int, int], Tensor]
    value: Tensor | None

    @staticmethod
    def __new__(
        cls, shape: tuple[int, ...], dtype: torch.dtype, reader: Callable[[int, int], Tensor], origin: Hashable
    ) -> LazyTensor:
        self = cls.make(shape, dtype, torch.device("cpu"))
        self._reader, self.value, self.origin = reader, None, origin
        return self

    def read_flat(self, start: int, stop: int) -> Tensor:
        return self._reader(start, stop) if self.value is None else self.value.reshape(-1)[start:stop]

    def read(self) -> Tensor:
        return self._reader(0, self.numel()).view(self.shape) if self.value is None else self.value

    def load(self) -> Tensor:
        """Read the value and keep it. It is never an inference tensor, since it may be changed in place later."""
        with torch.inference_mode(False):
            self.value = self.read()
        return self.value

    @classmethod
    def __torch_function__(cls, function: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if function in _QUERIES and args[0].value is None:
            return call_plainly(function, args, kwargs)
        return _call(function, args, kwargs, copying=function is Tensor.copy_)

    @classmethod
    def __torch_dispatch__(cls, function: Func, types: Types, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        return _call(function, args, kwargs or {}, copying=function is torch.ops.aten.copy_.default)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        if self.value is None:
            return LazyTensor(tuple(self.shape), self.dtype, self._reader, self.origin)
        return self.value.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)


def _call(function: Func, args: Args, kwargs: Kwargs, *, copying: bool) -> Any:
    if copying and len(args) > 1 and not isinstance(args[0], LazyTensor):
        return args[0] if is_placeholder(args[0]) else function(args[0], args[1].read(), *args[2:], **kwargs)
    args, kwargs = trees.map_leaves((args, kwargs), LazyTensor, LazyTensor.load)
    return function(*args, **kwargs)
