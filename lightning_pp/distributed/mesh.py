"""Which rank is where, and the process groups between them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from lightning_pp.utils.torch_compat import group_counter

DATA_PARALLEL, PIPELINE_PARALLEL = "data_parallel", "pipeline_parallel"
RANK_ORDERS = PIPELINE_FIRST, REPLICA_FIRST = "pipeline_first", "replica_first"
_NCCL_MARGIN = timedelta(minutes=5)
_WORLD_BARRIER = "TORCH_DIST_INIT_BARRIER"


def is_direct(device: torch.device) -> bool:
    """Whether tensors go from device to device, as with NCCL, and not through the host."""
    return device.type != "cpu" and dist.get_backend() != "gloo"


def has_one_queue(device: torch.device) -> bool:
    """Whether all streams share a hardware queue, so that nothing can be copied from the device while a send waits."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1" and is_direct(device)


def backend_timeout(backend: str, timeout: timedelta) -> timedelta:
    """NCCL's watchdog counts from the enqueue and aborts the process. Our waits name the cause, so they end first."""
    return timeout if backend == "gloo" else timeout + _NCCL_MARGIN


def own_group(members: Sequence[Sequence[int]], timeout: timedelta, *, host: bool) -> ProcessGroup:
    """Divide the world into groups, and return this rank's. All ranks call it, but each makes only its own group.

    torch names a group by a counter, and wants every rank to make every group so that the counters agree. Setting the
    counter gives the same names. With a bound device, a new group would also be split off the world's communicator,
    which needs all ranks and which gloo cannot do.
    """
    rank, first, backend = dist.get_rank(), group_counter(), "gloo" if host else dist.get_backend()
    index = next(index for index, ranks in enumerate(members) if rank in ranks)
    world: Any = dist.group.WORLD
    bound, world.bound_device_id = world.bound_device_id, None
    barrier = os.environ.pop(_WORLD_BARRIER, None)  # It would wait for the ranks of the other groups.
    try:
        group_counter(first + index)
        return dist.new_group(list(members[index]), backend_timeout(backend, timeout), backend)
    finally:
        group_counter(first + len(members))
        world.bound_device_id = bound
        if barrier is not None:
            os.environ[_WORLD_BARRIER] = barrier


def rank_grid(world_size: int, pipeline_size: int, rank_order: str) -> np.ndarray:
    """The ranks, by replica and then by their place in its pipeline. They ascend along both dimensions."""
    return np.arange(world_size).reshape(-1, pipeline_size, order="F" if rank_order == REPLICA_FIRST else "C")


class Mesh:
    """A DeviceMesh, and gloo twins of its groups. Every rank of the world must construct it at the same time.

    Groups named ``*_host`` use gloo and carry host tensors. The others use the default backend and carry tensors on
    ``device``. Traffic that may be in flight at the same time has separate groups, because collectives match in order.

    Attributes:
        device_mesh: Its dimensions are "data_parallel" and "pipeline_parallel". The user's module gets it.
        position: This rank's number by replica and then by stage, which does not depend on the `rank_order`.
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
        rank_order: str = PIPELINE_FIRST,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        self.device, self.timeout = device, timeout
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.groups: list[ProcessGroup] = []
        self._serves_shards = False
        self._while_waiting: Callable[[], None] | None = None
        self._shared: dict[object, ProcessGroup] = {}

        grid = rank_grid(self.world_size, pipeline_size, rank_order)
        self.world_host = self._group_along(np.arange(self.world_size), 0, host=True)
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
        self.position = self.replica * pipeline_size + self.pipeline_rank

        self.shard_count = shard_count or self.replica_count
        sharded = grid.reshape(-1, self.shard_count, pipeline_size)  # The replicas, as replicate x shard.
        self.shard_group = self._group_along(sharded, 1, apart="gradients")
        self.shard_host = self._group_along(sharded, 1, host=True, apart="votes")
        self.replicate_group = self._group_along(sharded, 0, apart="gradients")
        self.shard_rank = self.shard_group.rank()
        self._twins = {
            dist.group.WORLD: self.world_host,
            self.pipeline: self.pipeline_host,
            self.replicas: self.replicas_host,
            self.shard_group: self.shard_host,
        }

    def _group_along(self, grid: np.ndarray, dim: int, *, host: bool = False, apart: str = "") -> ProcessGroup:
        """Each gloo group has a polling thread, so the same ranks share one, unless their traffic is kept `apart`."""
        members = np.moveaxis(grid, dim, -1).reshape(-1, grid.shape[dim]).tolist()
        key = frozenset(map(tuple, members)), host or dist.get_backend() == "gloo", apart * (grid.shape[dim] > 1)
        if key not in self._shared:
            self._shared[key] = self.new_group(members, host=host)
        return self._shared[key]

    def new_group(self, members: Sequence[Sequence[int]], *, host: bool = False) -> ProcessGroup:
        """This rank's group among `members`, which divide the world."""
        self.groups.append(group := own_group(members, self.timeout, host=host))
        if not host and is_direct(self.device):
            # NCCL connects on first use, in a call that no other rank's failure can end. Now all are known to be here.
            # A group of one needs it too: until it has had a tensor, its barrier guesses a device from the rank.
            group.bound_device_id = self.device
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return group

    def note_served_shards(self) -> None:
        """From now on, replicas may ask each other for weights too, as under ZeRO-3."""
        self._serves_shards = True

    def call_while_waiting(self, wait: Callable[[], None] | None) -> None:
        """`wait` lasts until the other replicas have come to a collective of the user's."""
        self._while_waiting = wait

    def meet_on_host(self, group: ProcessGroup | None) -> None:
        """Call this before a collective on `group` that a user's hook can start. None is the world.

        A rank that waits in NCCL occupies its device, and could not serve a weight to a rank that it is waiting for.
        """
        group = group or dist.group.WORLD
        if self._while_waiting is not None and group in (dist.group.WORLD, self.replicas, self.shard_group):
            self._while_waiting()
        if (self.pipeline_size > 1 or self._serves_shards) and is_direct(self.device):
            twin = self._twins.get(group)
            if twin is not None and twin.size() > 1:
                dist.barrier(twin)
