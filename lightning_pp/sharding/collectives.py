"""The collectives that move buckets, in the form that is fastest on the backend."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, Work

from lightning_pp.distributed.mesh import Mesh, is_direct
from lightning_pp.sharding.buckets import Bucket
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.utils.dtypes import HALF

# Small enough for the allocator to recycle the receive buffer instead of mapping fresh pages.
_EXCHANGE_BYTES = 8 * 2**20
_WEIGHTS, _GRADIENTS = range(2)  # Tags, since two threads send in one group.


def _reduce_scatter(own: Tensor, full: Tensor, group: ProcessGroup) -> None:
    (getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor)(own, full, group=group)


def _all_gather(full: Tensor, own: Tensor, group: ProcessGroup) -> Work:
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return all_gather(full, own, group=group, async_op=True)


class Collectives:
    """Sums gradients over the replicas and gathers weights inside the sharding group.

    A sum that passes through fp16 is divided by the replica count first, so that it cannot overflow. Any other sum is
    left for `finish` to divide, which then touches only this rank's shard.
    """

    def __init__(self, mesh: Mesh, config: ShardingConfig) -> None:
        self._mesh = mesh
        self._reduce_scatter_dtype = config.reduce_scatter_dtype or config.all_reduce_dtype
        self._all_reduce_dtype = config.all_reduce_dtype
        self.has_replicate_group = mesh.replica_count > mesh.shard_count
        self.native = is_direct(mesh.device)
        if self.native:
            self._warm_up(int(config.bucket_bytes))

    def _warm_up(self, bucket_bytes: int) -> None:
        """NCCL connects and allocates for each algorithm on its first use, and chooses one by operation and size.

        That blocks the host, so it is done here and not in a backward pass, when memory is at its peak.
        """
        mesh, group = self._mesh, self._mesh.shard_group
        for size in (1, bucket_bytes // 4 // mesh.shard_count + 1) if mesh.replica_count > 1 else ():
            full = torch.zeros(size * mesh.shard_count, dtype=torch.float32, device=mesh.device)
            own = full[size * mesh.shard_rank :][:size]
            if mesh.shard_count > 1:
                _reduce_scatter(own, full, group)
                _all_gather(full, own, group).wait()
                dist.reduce(own, group=group, group_dst=0)
                dist.broadcast(own, group=group, group_src=0)
            if self.has_replicate_group:
                dist.all_reduce(own, group=mesh.replicate_group)

    def divides_first(self, bucket: Bucket) -> bool:
        scattered = self._reduce_scatter_dtype if self._mesh.shard_count > 1 else None
        all_reduced = self._all_reduce_dtype if self.has_replicate_group else None
        return self._mesh.replica_count > 1 and torch.float16 in (bucket.grad_dtype, scattered, all_reduced)

    def reduce_scatter(self, bucket: Bucket, full: Tensor, *, divided: bool = False) -> Tensor:
        """Sum `full` over the sharding group, overwriting it. Returns this rank's shard, in the wire dtype.

        Args:
            divided: `full` comes from an earlier sum, so it must not be divided again.
        """
        if self._mesh.shard_count == 1:
            return full
        wire = self._to_wire(bucket, full, self._reduce_scatter_dtype, first=not divided)
        parts = [wire[start:stop] for start, stop in pairwise(bucket.bounds)]
        own, group = parts[self._mesh.shard_rank], self._mesh.shard_group
        if not self.native:
            self._exchange_and_add(parts)
        elif bucket.whole:
            for rank, part in enumerate(parts):
                if part.numel():
                    dist.reduce(part, dist.get_global_rank(group, rank), group=group)
        else:
            _reduce_scatter(own, wire, group)
        return own

    def terms(self, bucket: Bucket, full: Tensor, *, divided: bool) -> Iterator[Tensor]:
        """Tensors that add up to `reduce_scatter`'s. Each overwrites the one before, which saves a receive buffer."""
        dtype = bucket.grad_dtype
        if self.native or dtype in HALF or self._reduce_scatter_dtype not in (None, dtype):
            yield self.reduce_scatter(bucket, full, divided=divided)
            return
        wire = self._to_wire(bucket, full, dtype, first=not divided)
        parts = [wire[start:stop] for start, stop in pairwise(bucket.bounds)]
        count, rank = self._mesh.shard_count, self._mesh.shard_rank
        yield parts[rank]
        for shift in range(1, count):
            target = (rank + shift) % count
            self._exchange(parts[target], target, parts[rank], (rank - shift) % count)
            yield parts[rank]

    def all_reduce(self, bucket: Bucket, shard: Tensor) -> Tensor:
        """Sum a shard over the sharding groups, overwriting it. Returns the sum, in the wire dtype."""
        if not self.has_replicate_group or not shard.numel():
            return shard
        wire = self._to_wire(bucket, shard, self._all_reduce_dtype, first=self._mesh.shard_count == 1)
        dist.all_reduce(wire, group=self._mesh.replicate_group)
        return wire

    def gather(self, bucket: Bucket, full: Tensor) -> list[Work]:
        """Start filling `full` with every rank's shard of it. Wait for each result once, and no more."""
        group = self._mesh.shard_group
        if self._mesh.shard_count == 1:
            return []
        if self.native and not bucket.whole:
            return [_all_gather(full, full[bucket.start : bucket.stop], group)]
        parts = [full[start:stop] for start, stop in pairwise(bucket.bounds)]
        if not full.is_cpu:  # gloo cannot send device tensors.
            return [
                dist.broadcast(part, dist.get_global_rank(group, rank), group=group, async_op=True)
                for rank, part in enumerate(parts)
                if part.numel()
            ]
        # All receives are posted at once. gloo's broadcasts take turns on two threads, and wait for each other.
        count, rank = self._mesh.shard_count, self._mesh.shard_rank
        peers = [(rank + shift) % count for shift in range(1, count)]
        works = [group.recv([parts[peer]], peer, _WEIGHTS) for peer in peers if parts[peer].numel()]
        return works + [group.send([parts[rank]], peer, _WEIGHTS) for peer in peers if parts[rank].numel()]

    def stack_shards(self, value: Tensor) -> Tensor:
        """Stack the `value` of every rank in one copy of the model, so that all ranks can reduce it identically."""
        value = value.unsqueeze(0)
        for group in (self._mesh.shard_group, self._mesh.pipeline):
            if group.size() > 1:
                parts = [torch.empty_like(value) for _ in range(group.size())]
                self._mesh.meet_on_host(group)
                dist.all_gather(parts, value, group=group)
                value = torch.cat(parts)
        return value

    def _to_wire(self, bucket: Bucket, tensor: Tensor, dtype: torch.dtype | None, *, first: bool) -> Tensor:
        dtype = dtype or bucket.grad_dtype
        if not (first and self.divides_first(bucket)):
            return tensor.to(dtype)
        # The division is done in whichever of the two dtypes is not fp16.
        if dtype == torch.float16 and tensor.dtype != dtype:
            return torch.div(tensor, self._mesh.replica_count, out=torch.empty_like(tensor, dtype=dtype))
        return tensor.to(dtype).div_(self._mesh.replica_count)

    def _exchange_and_add(self, parts: list[Tensor]) -> None:
        """Reduce-scatter with one peer at a time, so that this rank's own part is never copied."""
        count, rank = self._mesh.shard_count, self._mesh.shard_rank
        step = _EXCHANGE_BYTES // parts[rank].element_size()
        scratch = parts[rank].new_empty(min(step, parts[rank].numel()))
        for shift in range(1, count):
            target, source = (rank + shift) % count, (rank - shift) % count
            for start in range(0, max(part.numel() for part in parts), step):
                outgoing, own = parts[target][start : start + step], parts[rank][start : start + step]
                self._exchange(outgoing, target, incoming := scratch[: own.numel()], source)
                own.add_(incoming)

    def _exchange(self, outgoing: Tensor, target: int, incoming: Tensor, source: int) -> None:
        group = self._mesh.shard_group
        if not outgoing.is_cpu:  # gloo cannot send device tensors.
            sent, received = [0] * group.size(), [0] * group.size()
            sent[target], received[source] = outgoing.numel(), incoming.numel()
            dist.all_to_all_single(incoming, outgoing, received, sent, group=group)
            return
        # A collective runs on a thread of gloo's, which may still hold the bucket when the next one is allocated.
        works = [dist.irecv(incoming, group=group, group_src=source, tag=_GRADIENTS)] if incoming.numel() else []
        works += [dist.isend(outgoing, group=group, group_dst=target, tag=_GRADIENTS)] if outgoing.numel() else []
        for work in filter(None, works):
            work.wait()
