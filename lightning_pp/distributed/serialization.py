"""The byte layout of a message: plain Python values, and the tensors that go with them."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_pp.errors import PipelineError, UnsupportedError

DTYPES: list[torch.dtype] = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
ALIGNMENT = 64

BufferLayout = tuple[int, tuple[int, ...], tuple[int, ...], int, int]
"""A tensor's place in a buffer: dtype code, shape, strides, elements, offset in bytes."""


class PlainUnpickler(pickle.Unpickler):
    """Reads builtin values only."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise PipelineError(f"Another rank sent a `{module}.{name}`. Only plain values and tensors are accepted.")


def dumps(value: Any) -> bytes:
    return pickle.dumps(value, protocol=5)


def loads(data: bytes) -> Any:
    return PlainUnpickler(io.BytesIO(data)).load()


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lay_out(tensor: Tensor, offset: int) -> tuple[BufferLayout, int]:
    """Place a tensor at `offset`, keeping the order of its dimensions in memory. Also returns the next offset."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnsupportedError(
            "A sparse or nested tensor cannot be sent between pipeline ranks. Keep its indices and values as dense "
            "tensors, and build it inside the block that uses it."
        )
    strides = (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()
    count = tensor.numel()
    layout = (DTYPE_CODES[tensor.dtype], tuple(tensor.shape), strides, count, offset)
    return layout, offset + aligned(count * tensor.element_size())


def host_view(buffer: Any, start: int, layout: BufferLayout) -> Tensor:
    """The tensor at `layout` in a writable Python buffer whose tensors begin at `start`."""
    code, shape, strides, count, offset = layout
    if not count:
        return torch.empty(shape, dtype=DTYPES[code], device="cpu")
    return torch.frombuffer(buffer, dtype=DTYPES[code], count=count, offset=start + offset).as_strided(shape, strides)


def device_view(buffer: Tensor, layout: BufferLayout) -> Tensor:
    """The tensor at `layout` in a tensor of bytes."""
    code, shape, strides, count, offset = layout
    dtype = DTYPES[code]
    return buffer[offset : offset + count * dtype.itemsize].view(dtype).as_strided(shape, strides)


def pack_tensor(tensor: Tensor) -> tuple[BufferLayout, bytes]:
    layout, size = lay_out(tensor, 0)
    buffer = bytearray(size)
    host_view(buffer, 0, layout).copy_(tensor.detach())
    return layout, bytes(buffer)


def unpack_tensor(layout: BufferLayout, parts: Sequence[bytes]) -> Tensor:
    return host_view(bytearray().join(parts), 0, layout).clone()
