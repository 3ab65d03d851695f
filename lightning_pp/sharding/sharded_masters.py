"""Master weights under ZeRO-3, where a bucket's working weights are this rank's shard of them and no more."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.distributed import Work

from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.master_weights import MasterWeights, check_unchanged
from lightning_pp.sharding.slab import Slab
from lightning_pp.sharding.weight_shards import WeightShards
from lightning_pp.utils.dtypes import HALF


class ShardedMasters(MasterWeights):
    """The buckets without a unit have weights that stay whole, such as those that several pipeline ranks hold."""

    def __init__(self, shards: WeightShards, device: torch.device, *, offload: bool) -> None:
        super().__init__(device, offload=offload)
        self._shards = shards
        self._slabs: dict[Bucket, Slab] = {}

    def unit_of(self, tensor: Tensor) -> int | None:
        return self._shards.unit_of(tensor)

    def add(self, buckets: list[Bucket], given: dict[str, Tensor]) -> None:
        super().add([bucket for bucket in buckets if bucket.unit is None], given)
        self._adopt([bucket for bucket in buckets if bucket.unit is not None])

    def _adopt(self, buckets: list[Bucket]) -> None:
        for slab in self._shards.adopt(buckets):
            bucket = slab.bucket
            self._slabs[bucket] = slab
            if self.has_copies(bucket):
                values = slab.values(masters=slab.masters is not None)
                copies = self._copies[bucket] = self._like_masters(bucket).copy_(values)
                slab.keep_masters(copies if bucket.dtype in HALF else None)
            for param in bucket.local:
                self.masters.setdefault(param, torch.empty(0)).data = self._home(param)

    def take_edits(self, bucket: Bucket) -> None:
        if bucket.unit is None:
            super().take_edits(bucket)
            return
        if not self._slabs[bucket].is_packed:  # A weight was converted, and perhaps back.
            check_unchanged(bucket)
            self._adopt([bucket])
        self._reconcile(bucket)

    def updating(self) -> AbstractContextManager[None]:
        for bucket in [bucket for bucket, slab in self._slabs.items() if not slab.is_packed]:
            self.take_edits(bucket)
        return self._shards.updating()

    def gather(self, bucket: Bucket, collectives: Collectives) -> list[Work]:
        return super().gather(bucket, collectives) if bucket.unit is None else []

    def full_masters(self, buckets: list[Bucket], collectives: Collectives) -> dict[str, Tensor]:
        """Those of sharded weights stay in their slabs."""
        return super().full_masters([bucket for bucket in buckets if bucket.unit is None], collectives)

    def close(self) -> None:
        super().close()
        while self._slabs:
            self._slabs.popitem()[1].leave_optimizer()

    def _shard(self, bucket: Bucket) -> Tensor:
        return super()._shard(bucket) if bucket.unit is None else self._slabs[bucket].shard

    def _is_in_place(self, param: BucketParam) -> bool:
        return param.bucket.unit is not None or super()._is_in_place(param)
