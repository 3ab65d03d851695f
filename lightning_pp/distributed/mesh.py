"""Which rank is where, and the process groups between them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

DATA_PARALLEL, PIPELINE_PARALLEL = "data_parallel", "pipeline_parallel"


def rank_grid(world_size: int, pipeline_size: int) -> np.ndarray:
    """The ranks, by replica and then by their place in its pipeline. The ranks of a pipeline are adjacent."""
    return np.arange(world_size).reshape(-1, pipeline_size)


class Mesh:
    """A DeviceMesh, and gloo twins of its groups. Every rank of the world must construct it at the same time.

    Groups named ``*_host`` use gloo and carry host tensors. The others use the default backend and carry tensors on
    ``device``. Traffic that may be in flight at the same time has separate groups, because NCCL matches in order.

    Attributes:
        device_mesh: Its dimensions are "data_parallel" and "pipeline_parallel". The user's module gets it.
        pipeline, pipeline_host: The ranks of this pipeline.
        replicas, replicas_host: The ranks that hold the same stage.
        shard_group, shard_host: The replicas that divide one copy of the optimizer state between them.
        replicate_group: The replicas that hold the same shard, one from each shard group, as in HSDP.
    """

    def __init__(
        self,
        pipeline_size: int,
        device: torch.device,
        *,
        shard_count: int | None = None,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        self.device, self.timeout = device, timeout
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.groups: list[ProcessGroup] = []
        self._shared: dict[object, ProcessGroup] = {}

        grid = rank_grid(self.world_size, pipeline_size)
        self.world_host = self._group_along(grid.reshape(-1), 0, host=True)
        self.pipeline, self.pipeline_host = self._group_along(grid, 1), self._group_along(grid, 1, host=True)
        self.replicas, self.replicas_host = self._group_along(grid, 0), self._group_along(grid, 0, host=True)
        self.device_mesh = mesh = DeviceMesh.from_group(
            [self.replicas, self.pipeline],
            device.type,
            grid.tolist(),
            mesh_dim_names=(DATA_PARALLEL, PIPELINE_PARALLEL),
        )
        self.replica_count, self.pipeline_size = mesh.shape
        self.replica, self.pipeline_rank = mesh.get_local_rank(DATA_PARALLEL), mesh.get_local_rank(PIPELINE_PARALLEL)
        self.pipelines: list[list[int]] = grid.tolist()
        self.pipeline_ranks = self.pipelines[self.replica]

        self.shard_count = shard_count or self.replica_count
        sharded = grid.reshape(-1, self.shard_count, pipeline_size)  # The replicas, as replicate x shard.
        self.shard_group = self._group_along(sharded, 1, apart="gradients")
        self.shard_host = self._group_along(sharded, 1, host=True, apart="votes")
        self.replicate_group = self._group_along(sharded, 0, apart="gradients")
        self.shard_rank = self.shard_group.rank()

    def _group_along(self, grid: np.ndarray, dim: int, *, host: bool = False, apart: str = "") -> ProcessGroup:
        """Each gloo group has a polling thread, so the same ranks share one, unless their traffic is kept `apart`."""
        members = np.moveaxis(grid, dim, -1).reshape(-1, grid.shape[dim]).tolist()
        key = frozenset(map(tuple, members)), host or dist.get_backend() == "gloo", apart * (grid.shape[dim] > 1)
        if key not in self._shared:
            self._shared[key] = self.new_group(members, host=host)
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
