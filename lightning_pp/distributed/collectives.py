"""Small collectives on the host, by which the ranks of a gloo group agree."""

from __future__ import annotations

import contextlib
import io
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

_T = TypeVar("_T")


def all_gather_values(value: _T, group: ProcessGroup) -> list[_T]:
    """Give every rank of a gloo group every rank's value: builtins, dtypes and small host tensors, and nothing else."""
    if group.size() == 1:
        return [value]
    stream = io.BytesIO()
    torch.save(value, stream)
    data = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
    sizes = [torch.zeros(1, dtype=torch.int64, device="cpu") for _ in range(group.size())]
    dist.all_gather(sizes, torch.tensor([len(data)], device="cpu"), group=group)
    longest = int(max(sizes))
    parts = [data.new_empty(longest) for _ in sizes]
    dist.all_gather(parts, torch.cat([data, data.new_zeros(longest - len(data))]), group=group)
    return [
        torch.load(io.BytesIO(part[: int(size)].numpy().tobytes()), weights_only=True)
        for part, size in zip(parts, sizes, strict=True)
    ]


def all_reduce_max(values: Sequence[float], group: ProcessGroup, *, dtype: torch.dtype = torch.float64) -> list[float]:
    """The maximum of each value over the ranks."""
    if group.size() == 1 or not values:
        return list(values)
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def any_rank(flags: Sequence[bool], group: ProcessGroup) -> list[bool]:
    """For each flag, whether it is set on any rank."""
    return list(map(bool, all_reduce_max(flags, group, dtype=torch.uint8)))


def all_agree(text: str, group: ProcessGroup) -> bool:
    """Whether all ranks have the same text."""
    code = zlib.crc32(text.encode())
    return all_reduce_max([code, -code], group) == [code, -code]


def all_agree_patiently(text: str, group: ProcessGroup, interval: timedelta, overdue: Callable[[], None]) -> bool:
    """`all_agree`, which calls `overdue` after each `interval` that it has waited. That may raise, to end the wait."""
    code = zlib.crc32(text.encode())
    codes = torch.tensor([code, -code], device="cpu")
    work = dist.all_reduce(codes, dist.ReduceOp.MAX, group, async_op=True)
    while not work.is_completed():
        with contextlib.suppress(RuntimeError):  # An error of the collective itself is raised again below.
            work.wait(interval)
        if not work.is_completed():
            overdue()
    work.wait()
    return codes.tolist() == [code, -code]
