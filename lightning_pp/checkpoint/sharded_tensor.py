"""A tensor whose elements lie on several ranks, and how rank 0 collects it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_pp.checkpoint.agreement import agree, share_records
from lightning_pp.errors import CheckpointError
from lightning_pp.utils.trees import Path

CHUNK_BYTES = 32 * 2**20
"""The most that is copied off a device, sent, or read from a shard at once."""


class Part(NamedTuple):
    """Elements ``start:stop`` of a flattened tensor, on ``rank``."""

    start: int
    stop: int
    rank: int


class PartReport(NamedTuple):
    """A rank's notice that it holds elements ``start:stop`` of the flattened tensor that ``key`` identifies."""

    key: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    stop: int


@dataclass(eq=False)
class ShardedTensorSpec:
    """All ranks know the parts. ``local`` has the live tensors of this rank's parts, by their start."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: list[Part] = field(default_factory=list)
    local: dict[int, Tensor] = field(default_factory=dict)

    def require_whole(self) -> None:
        self.parts.sort()
        starts, stops = [part.start for part in self.parts], [part.stop for part in self.parts]
        if [*starts, math.prod(self.shape)] != [0, *stops]:
            raise CheckpointError(f"The ranks do not hold exactly one copy of `{self.name}`: they hold {self.parts}.")

    def chunks(self, part: Part) -> Iterator[tuple[int, int]]:
        step = max(1, CHUNK_BYTES // self.dtype.itemsize)
        return ((start, min(start + step, part.stop)) for start in range(part.start, part.stop, step))

    def flat(self, part: Part) -> Tensor:
        tensor = self.local[part.start]
        if not is_dense(tensor):
            raise CheckpointError(f"`{self.name}` is sparse or quantized. Store it dense, or outside the blocks.")
        return tensor.detach().reshape(-1)


def locate_parts(
    group: ProcessGroup, action: str, own_parts: Callable[[], Iterator[tuple[PartReport, Tensor]]]
) -> dict[Path, ShardedTensorSpec]:
    """Put the parts of all ranks together by their key, and check that they cover each tensor exactly once."""
    local: dict[PartReport, Tensor] = {}

    def own_reports() -> list[PartReport]:
        local.update(own_parts())
        return list(local)

    specs: dict[Path, ShardedTensorSpec] = {}
    for rank, reports in enumerate(share_records(group, action, PartReport, own_reports)):
        for report in reports:
            spec = specs.setdefault(report.key, ShardedTensorSpec(report.name, report.shape, report.dtype))
            spec.parts.append(Part(report.start, report.stop, rank))
            if rank == group.rank():
                spec.local[report.start] = local[report]
    for spec in specs.values():
        spec.require_whole()
    return specs


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def gather(specs: Iterable[ShardedTensorSpec], group: ProcessGroup, action: str) -> dict[ShardedTensorSpec, Tensor]:
    """Copy the tensors to rank 0's host memory. The other ranks get an empty dict, and need one chunk of memory."""
    specs, rank = list(dict.fromkeys(specs)), group.rank()
    if not specs:
        return {}

    def allocate() -> tuple[dict[ShardedTensorSpec, Tensor], Tensor]:
        whole = {s: torch.empty(s.shape, dtype=s.dtype, device="cpu") for s in specs if rank == 0}
        sizes = [(p.stop - p.start) * s.dtype.itemsize for s in specs for p in s.parts if p.rank == rank != 0]
        return whole, torch.empty(min(CHUNK_BYTES, max(sizes, default=0)), dtype=torch.uint8, device="cpu")

    whole, outbox = agree(group, action, allocate)
    # A rank that fails to read a part still sends, so that no rank is left waiting; the error follows afterwards.
    errors: list[Exception] = []
    for spec in specs:
        for part in spec.parts:
            if rank not in (0, part.rank):
                continue
            flat = None
            for start, stop in spec.chunks(part):
                if rank == 0:
                    buffer = whole[spec].view(-1)[start:stop].view(torch.uint8)
                else:
                    buffer = outbox[: (stop - start) * spec.dtype.itemsize]
                if rank != part.rank:
                    dist.recv(buffer, group=group, group_src=part.rank)
                    continue
                try:
                    flat = spec.flat(part) if flat is None else flat
                    buffer.view(spec.dtype).copy_(flat[start - part.start : stop - part.start])
                except Exception as error:
                    errors.append(error)
                if rank != 0:
                    dist.send(buffer, group=group, group_dst=0)

    def check() -> None:
        if errors:
            raise errors[0]

    agree(group, action, check)
    return whole
