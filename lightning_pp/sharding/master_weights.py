"""The working weights, kept in flat buckets, and the master shards that the optimizer updates."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor
from torch.distributed import Work

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.tensors.views import find_views
from lightning_pp.utils.dtypes import HALF, widened
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.torch_compat import storage_use_count


class MasterWeights:
    """The user may edit a weight at any time, so a master's element is kept only while it rounds to the weight's.

    Attributes:
        flat: Each bucket's working weights, of which the parameters are views.
        masters: What the optimizer updates on this rank. A view of the weight, unless that is half or offloaded.
    """

    def __init__(self, device: torch.device, *, offload: bool) -> None:
        self.flat: dict[Bucket, Tensor] = {}
        self.masters: dict[BucketParam, Tensor] = {}
        self._copies: dict[Bucket, Tensor] = {}  # This rank's shard of each bucket whose masters are no such views.
        self._device = device
        self._offload = offload

    def add(self, buckets: list[Bucket], given: dict[str, Tensor]) -> None:
        views = find_views([param.tensor for bucket in buckets for param in bucket.params])
        for bucket in buckets:
            self._flatten(bucket)
            if self.has_copies(bucket):
                self._copies[bucket] = self._like_masters(bucket).copy_(self._shard(bucket))
            for param in bucket.local:
                master = self.masters[param] = self._home(param).data
                source = given.get(param.name)
                if self.has_copies(bucket) and source is not None and source.shape == param.shape:
                    master.copy_(param.part_of(source.detach()))
            for param in bucket.params:
                given.pop(param.name, None)
            self._reconcile(bucket)
        for view in views:
            view.follow()

    def unit_of(self, tensor: Tensor) -> int | None:
        """None for a weight that is whole."""
        return None

    def updating(self) -> contextlib.AbstractContextManager[None]:
        """Around an update. Collective over the sharding group."""
        return contextlib.nullcontext()

    def has_copies(self, bucket: Bucket) -> bool:
        return self._offload or bucket.dtype in HALF

    def take_edits(self, bucket: Bucket) -> None:
        """Make the masters agree with whatever the user has done to the parameters."""
        if not all(self._is_in_place(param) for param in bucket.params):
            # New storage, because the user may have kept a view of the old in order to swap it back.
            self._flatten(bucket)
            if not self.has_copies(bucket):
                for param in bucket.local:
                    self.masters[param].data = self._home(param)
        self._reconcile(bucket)

    def beside_masters(self, bucket: Bucket, shard: Tensor) -> Tensor:
        """A shard of the bucket's gradient, with the masters' dtype and device."""
        return self._like_masters(bucket).copy_(shard) if self._offload else shard

    def publish(self, bucket: Bucket) -> None:
        """Round the updated masters into this rank's shard of the working weights."""
        for param in bucket.local:
            master, home = self.masters[param], self._home(param)
            if master.data_ptr() != home.data_ptr():
                # The optimizer has rebound `.data` instead of updating in place.
                master.data = home.copy_(master)
        if self.has_copies(bucket):
            # The host next writes these masters in `take_edits`, after a blocking copy on the same stream.
            self._shard(bucket).copy_(self._copies[bucket], non_blocking=True)

    def gather(self, bucket: Bucket, collectives: Collectives) -> list[Work]:
        """After `publish`: start to complete the working weights."""
        return collectives.gather(bucket, self.flat[bucket])

    @phase(Phase.ALL_GATHER_WEIGHTS)
    def full_masters(self, buckets: list[Bucket], collectives: Collectives) -> dict[str, Tensor]:
        masters = {}
        for bucket in buckets:
            if bucket.dtype not in HALF:
                continue
            self._reconcile(bucket)
            full = torch.empty(bucket.size, dtype=torch.float32, device=self._device)
            full[bucket.start : bucket.stop].copy_(self._copies[bucket])
            for work in collectives.gather(bucket, full):
                work.wait()
            for param in bucket.params:
                masters[param.name] = param.within(full).to("cpu", copy=True, memory_format=torch.contiguous_format)
        return masters

    def close(self) -> None:
        self.masters.clear()
        self._copies.clear()
        parameters = [param.tensor for bucket in self.flat for param in bucket.params]
        views = find_views(parameters) if any(map(self._has_other_views, self.flat)) else []
        while self.flat:
            bucket, flat = self.flat.popitem()
            for param in bucket.params:
                if param.tensor.untyped_storage().data_ptr() == flat.untyped_storage().data_ptr():
                    param.tensor.data = param.tensor.detach().clone()
        for view in views:
            view.follow()

    def _has_other_views(self, bucket: Bucket) -> bool:
        """Once the masters are gone: whether a tensor other than the parameters has the bucket's memory."""
        return storage_use_count(self.flat[bucket].untyped_storage()) > 2 + len(bucket.params)

    def _shard(self, bucket: Bucket) -> Tensor:
        return self.flat[bucket][bucket.start : bucket.stop]

    def _home(self, param: BucketParam) -> Tensor:
        """Where the parameter's master belongs."""
        bucket = param.bucket
        return param.within_shard(self._copies[bucket] if self.has_copies(bucket) else self._shard(bucket))

    def _like_masters(self, bucket: Bucket, dtype: torch.dtype | None = None) -> Tensor:
        device = torch.device("cpu") if self._offload else self._device
        dtype, pinned = dtype or widened(bucket.dtype), device != self._device
        return torch.empty(bucket.stop - bucket.start, dtype=dtype, device=device, pin_memory=pinned)

    def _is_in_place(self, param: BucketParam) -> bool:
        tensor, flat = param.tensor, self.flat[param.bucket]
        address = flat.data_ptr() + param.offset * flat.element_size()
        return tensor.data_ptr() == address and tensor.stride() == param.strides and tensor.shape == param.shape

    def _flatten(self, bucket: Bucket) -> None:
        check_unchanged(bucket)
        flat = self.flat[bucket] = torch.zeros(bucket.size, dtype=bucket.dtype, device=self._device)
        for param in bucket.params:
            param.tensor.data = param.within(flat).copy_(param.tensor.detach())

    def _reconcile(self, bucket: Bucket) -> None:
        if not self.has_copies(bucket):
            return
        masters, weights = self._copies[bucket], self._shard(bucket)
        if rebound := [param for param in bucket.local if not self._is_in_place(param)]:
            weights = weights.clone()
            for param in (param for param in rebound if param.tensor.shape == param.shape):
                param.within_shard(weights).copy_(param.part_of(param.tensor.detach()))
        if bucket.dtype not in HALF:
            masters.copy_(weights)
            return
        if weights.device != masters.device:
            weights = self._like_masters(bucket, bucket.dtype).copy_(weights)
        rounded = masters.to(bucket.dtype)
        # On an accelerator the comparison would synchronise, and costs more than it saves.
        if masters.device.type != "cpu" or not torch.equal(rounded, weights):
            torch.where(rounded == weights, masters, weights, out=masters)


def check_unchanged(bucket: Bucket) -> None:
    for param in bucket.params:
        if param.tensor.shape != param.shape or param.tensor.dtype != bucket.dtype:
            raise PipelineError(
                f"`{param.name}` changed from {bucket.dtype} {tuple(param.shape)} to {param.tensor.dtype} "
                f"{tuple(param.tensor.shape)} during training. Resize or cast parameters before `fit`."
            )
