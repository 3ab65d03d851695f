"""Where each trained parameter lies in a flat bucket, and which rank of the sharding group updates which part.

    bucket     | a a a a a . | b b b b b b b b b . | c c c . |      "." pads a parameter to its alignment
    flat       |        rank 0        |        rank 1        |      equal shards, which cut through parameters
    parameter  |   rank 0    |            rank 1             |      whole parameters, sorted by owner

Weights and gradients share one layout, which is the same on every replica. Parameters that start training later get
new buckets, so gradients and state never have to change rank. In this package `param` is a `BucketParam`, `tensor` is
the user's `nn.Parameter`, and a *chunk* is a run of blocks on one pipeline rank (Megatron's model chunk).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.utils.dtypes import widened

# In elements. Vectorised and tensor-core kernels need 16 bytes.
_ALIGNMENT = 8


class BucketParam:
    """One trained parameter. This rank updates its elements ``start:stop``, which may be none."""

    bucket: Bucket

    def __init__(
        self, name: str, tensor: nn.Parameter, *, chunk: int, position: int, late: bool, unit: int | None = None
    ) -> None:
        self.name = name
        self.tensor = tensor
        self.chunk = chunk
        self.position = position  # In forward order.
        self.late = late  # It gets more gradient after the last backward pass, as a tied weight does.
        self.unit = unit  # Under ZeRO-3, the weights with which it is gathered. None if it stays whole.
        self.shape = tensor.shape
        self.numel = tensor.numel()
        self.strides = torch.empty_like(tensor, device="meta").stride()
        self.owner = self.offset = self.start = self.stop = 0
        self.listed = True  # It is in one of the optimizer's groups.
        self.trainable = True  # It is listed, and required a gradient at the last refresh.

    def refresh(self, *, listed: bool) -> None:
        self.listed, self.trainable = listed, listed and self.tensor.requires_grad

    def within(self, flat: Tensor) -> Tensor:
        """The whole parameter's view of a tensor laid out as the bucket is."""
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.offset)

    def within_shard(self, shard: Tensor) -> Tensor:
        """This rank's part, as a view of a tensor laid out as this rank's shard of the bucket is."""
        offset = self.offset + self.start - self.bucket.start
        if self.bucket.whole:
            return shard.as_strided(self.shape, self.strides, int(shard.storage_offset()) + offset)
        return shard[offset : offset + self.stop - self.start]

    def part_of(self, tensor: Tensor) -> Tensor:
        """This rank's part of a tensor with the parameter's shape."""
        return tensor if self.bucket.whole else tensor.reshape(-1)[self.start : self.stop]


@dataclass(eq=False)
class Bucket:
    """Parameters that are reduced and gathered together. Rank ``r`` updates ``bounds[r]:bounds[r + 1]``."""

    chunk: int
    late: bool
    dtype: torch.dtype
    whole: bool  # Each parameter is updated by one rank: the "parameter" layout.
    unit: int | None
    grad_dtype: torch.dtype
    params: list[BucketParam] = field(default_factory=list)
    bounds: list[int] = field(default_factory=list)
    start: int = 0
    stop: int = 0
    gaps: list[slice] = field(default_factory=list)  # The padding.
    local: list[BucketParam] = field(default_factory=list)  # Those of which this rank updates a part.

    @property
    def size(self) -> int:
        return self.bounds[-1]

    @property
    def trainable(self) -> bool:
        return any(param.trainable for param in self.params)

    def order(self) -> tuple[bool, int]:
        """Sorts buckets as a backward pass completes them."""
        return self.late, -min(param.position for param in self.params)


def plan(
    params: list[BucketParam], loads: list[int], *, flat: bool, mesh: Mesh, config: ShardingConfig
) -> list[Bucket]:
    """Put new parameters into new buckets. `loads` counts the elements of the whole tensors that each rank owns."""
    buckets = list(_fill(params, flat, config))
    whole = [param for bucket in buckets if bucket.whole for param in bucket.params]
    for param, owner in zip(whole, assign_to_least_loaded([param.numel for param in whole], loads), strict=True):
        param.owner = owner
    for bucket in buckets:
        _lay_out(bucket, mesh.shard_count, mesh.shard_rank)
    return buckets


def assign_to_least_loaded(sizes: Sequence[int], loads: list[int]) -> list[int]:
    """The rank of each size, when the largest go first, each to the least loaded rank. Adds the sizes to `loads`."""
    ranks = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        ranks[index] = loads.index(min(loads))
        loads[ranks[index]] += sizes[index]
    return ranks


def _fill(params: list[BucketParam], flat: bool, config: ShardingConfig) -> Iterator[Bucket]:
    filling: dict[tuple[int, bool, torch.dtype, bool, int | None], Bucket] = {}
    sizes: dict[Bucket, int] = {}
    for param in sorted(params, key=lambda param: -param.position):
        dtype = param.tensor.dtype
        # A slice counts in row-major order, so a parameter can keep another memory format only by staying whole.
        whole = not flat or not param.tensor.is_contiguous()
        key = (param.chunk, param.late, dtype, whole, param.unit)
        if key not in filling:
            filling[key] = Bucket(*key, grad_dtype=config.grad_dtype or widened(dtype))
        bucket = param.bucket = filling[key]
        bucket.params.append(param)
        sizes[bucket] = sizes.get(bucket, 0) + param.numel * bucket.grad_dtype.itemsize
        if sizes[bucket] >= config.bucket_bytes:
            yield filling.pop(key)
    yield from filling.values()


def _lay_out(bucket: Bucket, count: int, rank: int) -> None:
    bucket.params.sort(key=lambda param: param.owner)
    end, ends = 0, [0] * count
    for param in bucket.params:
        param.offset = end
        end += _round_up(param.numel, _ALIGNMENT)
        ends[param.owner] = end
    if bucket.whole:
        bucket.bounds = [max(ends[:r], default=0) for r in range(count + 1)]
    else:
        share = _round_up(end, _ALIGNMENT * count) // count
        bucket.bounds = [share * r for r in range(count + 1)]
    bucket.start, bucket.stop = bucket.bounds[rank : rank + 2]
    following = [param.offset for param in bucket.params[1:]] + [bucket.size]
    for param, limit in zip(bucket.params, following, strict=True):
        if param.offset + param.numel < limit:
            bucket.gaps.append(slice(param.offset + param.numel, limit))
        param.start = min(max(bucket.start - param.offset, 0), param.numel)
        param.stop = min(max(bucket.stop - param.offset, 0), param.numel)
        if param.start < param.stop:
            bucket.local.append(param)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
