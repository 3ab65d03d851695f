"""Which rank is where, and the process groups between them.

The ranks of a pipeline are adjacent: ``rank = replica * pipeline_size + pipeline_rank``.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from lightning_pp.distributed import serialization

_SMALL_MESSAGE = 1024


class Mesh:
    """The groups of this rank. Every rank of the world must construct it at the same time.

    Groups named ``*_host`` use gloo and carry host tensors. The others use the default backend and carry tensors on
    ``device``. Traffic that may be in flight at the same time has separate groups, because NCCL matches in order.

    Attributes:
        world_host: All ranks.
        pipeline, pipeline_host: The ranks of this pipeline.
        replicas: The ranks that hold the same stage, for the user's own collectives.
        replicas_host: The same ranks, for the package's small agreements.
        shards, shards_host: The replicas that divide one copy of the optimizer state between them.
        across: The replicas that hold the same shard, one from each sharding group.
    """

    def __init__(
        self,
        pipeline_size: int,
        device: torch.device,
        *,
        shard_count: int | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        self.device = device
        self.timeout = timeout
        self.rank = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.pipeline_size = pipeline_size
        self.replica_count = self.world_size // pipeline_size
        self.replica, self.pipeline_rank = divmod(self.rank, pipeline_size)
        self.shard_count = shard_count or self.replica_count
        self.shard_rank = self.replica % self.shard_count
        self.groups: list[ProcessGroup] = []

        self.pipelines = _chunks(range(self.world_size), pipeline_size)
        self.pipeline_ranks = self.pipelines[self.replica]
        columns = [list(column) for column in zip(*self.pipelines, strict=True)]
        count = self.shard_count
        self._shared: dict[Any, ProcessGroup] = {}
        self.world_host = self._group([range(self.world_size)], host=True)
        self.pipeline = self._group(self.pipelines)
        self.pipeline_host = self._group(self.pipelines, host=True)
        self.replicas = self._group(columns)
        self.replicas_host = self._group(columns, host=True)
        groups = [chunk for column in columns for chunk in _chunks(column, count)]
        self.shard_group = self._group(groups, apart="gradients")
        self.shard_host = self._group(groups, host=True, apart="votes")
        self.replicate_group = self._group(
            [column[i::count] for column in columns for i in range(count)], apart="gradients"
        )

    def _group(self, members: Sequence[Sequence[int]], *, host: bool = False, apart: str = "") -> ProcessGroup:
        """Each gloo group has a polling thread, so the same ranks share one, unless their traffic is kept `apart`."""
        lists = tuple(map(tuple, members))
        key = lists, host or dist.get_backend() == "gloo", apart if len(lists[0]) > 1 else ""
        if key not in self._shared:
            self._shared[key] = self.new_group(lists, host=host)
        return self._shared[key]

    def new_group(self, members: Iterable[Sequence[int]], *, host: bool = False) -> ProcessGroup:
        """Create a group for each list of ranks, and return the one that this rank is in (None if in none)."""
        lists = [list(ranks) for ranks in members]
        world: Any = dist.group.WORLD
        bound = world.bound_device_id
        if host:  # With a bound device, the ranks outside a new group split NCCL's communicator, even for a gloo group.
            world.bound_device_id = None
        try:
            group, _ = dist.new_subgroups_by_enumeration(lists, timeout=self.timeout, backend="gloo" if host else None)
        finally:
            world.bound_device_id = bound
        if group is not None:
            self.groups.append(group)
        return group


def all_gather_values(value: Any, group: ProcessGroup) -> list[Any]:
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


def exchange_plain(value: Any, group: ProcessGroup) -> list[Any]:
    """`all_gather_values` for builtins only, in one collective if they are small."""
    if group.size() == 1:
        return [value]
    data = serialization.dumps(value)
    padded = (data if len(data) <= _SMALL_MESSAGE else b"").ljust(_SMALL_MESSAGE, b"\0")
    parts = [torch.empty(_SMALL_MESSAGE, dtype=torch.uint8, device="cpu") for _ in range(group.size())]
    dist.all_gather(parts, torch.frombuffer(bytearray(padded), dtype=torch.uint8), group=group)
    found = [part.numpy().tobytes() for part in parts]
    return [
        serialization.loads(part)
        for part in (found if all(part[0] for part in found) else all_gather_values(data, group))
    ]


def all_reduce_max(values: Sequence[float], group: ProcessGroup) -> list[float]:
    """The maximum of each value over the ranks of a gloo group."""
    tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
    return tensor.tolist()


def _chunks(items: Sequence[int], size: int) -> list[list[int]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]
