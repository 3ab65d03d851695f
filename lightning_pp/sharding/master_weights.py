"""The working weights, kept in flat buckets, and the master shards that the optimizer updates."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from lightning_pp.errors import PipelineError
from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.utils.dtypes import HALF, widened
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.torch_compat import storage_use_count


class MasterWeights:
    """The parameters are the truth: a master only adds the low bits of elements that still round to their weight.

    Attributes:
        flat: Each bucket's working weights, of which the parameters are views.
        masters: What the optimizer updates for each local slot. A view of the weight unless that is half or offloaded.
    """

    def __init__(self, device: torch.device, *, offload: bool) -> None:
        self.flat: dict[Bucket, Tensor] = {}
        self.masters: dict[BucketParam, nn.Parameter] = {}
        self._device = device
        self._offload = offload

    def add(self, bucket: Bucket, given: dict[str, Tensor]) -> None:
        self._flatten(bucket)
        for slot in bucket.local:
            value = weight = self._weight(slot)
            if self.has_copies(bucket):
                device = torch.device("cpu") if self._offload else self._device
                pinned = self._offload and self._device.type == "cuda"
                value = torch.empty_like(weight, dtype=widened(bucket.dtype), device=device, pin_memory=pinned)
                source = given.get(slot.name)
                value.copy_(weight if source is None or source.shape != slot.shape else slot.part_of(source.detach()))
            self.masters[slot] = nn.Parameter(value)
            # Some optimizers read marks that the user has put on a parameter.
            vars(self.masters[slot]).update(vars(slot.param))
        for slot in bucket.slots:
            given.pop(slot.name, None)
        self._reconcile(bucket)

    def has_copies(self, bucket: Bucket) -> bool:
        return self._offload or bucket.dtype in HALF

    def has_views(self, bucket: Bucket) -> bool:
        """Whether a tensor other than the parameters and their masters has the bucket's memory."""
        storage = self.flat[bucket].untyped_storage()
        ours = [storage, self.flat[bucket], *bucket.slots, *([] if self.has_copies(bucket) else bucket.local)]
        return storage_use_count(storage) > len(ours)

    def take_edits(self, bucket: Bucket) -> None:
        """Make the masters agree with whatever the user has done to the parameters."""
        if not all(self._is_in_place(slot) for slot in bucket.slots):
            # New storage, because the user may have kept a view of the old in order to swap it back.
            self._flatten(bucket)
            if not self.has_copies(bucket):
                for slot in bucket.local:
                    self.masters[slot].data = self._weight(slot)
        self._reconcile(bucket)

    def publish(self, bucket: Bucket) -> None:
        """Round the updated masters into this rank's shard of the working weights."""
        for slot in bucket.local:
            master, weight = self.masters[slot], self._weight(slot)
            if self.has_copies(bucket):
                weight.copy_(master)
            elif master.data_ptr() != weight.data_ptr():
                # The optimizer has rebound `.data` instead of updating in place.
                master.data = weight.copy_(master)

    @phase(Phase.ALL_GATHER_WEIGHTS)
    def full_masters(self, buckets: list[Bucket], collectives: Collectives) -> dict[str, Tensor]:
        masters = {}
        for bucket in buckets:
            if bucket.dtype not in HALF:
                continue
            self._reconcile(bucket)
            full = torch.empty(bucket.size, dtype=torch.float32, device=self._device)
            for slot in bucket.local:
                slot.within_shard(full[bucket.start : bucket.stop]).copy_(self.masters[slot])
            for work in collectives.gather(bucket, full):
                work.wait()
            for slot in bucket.slots:
                masters[slot.name] = slot.within(full).to("cpu", copy=True, memory_format=torch.contiguous_format)
        return masters

    def close(self) -> None:
        self.masters.clear()
        while self.flat:
            bucket, flat = self.flat.popitem()
            for slot in bucket.slots:
                if slot.param.untyped_storage().data_ptr() == flat.untyped_storage().data_ptr():
                    slot.param.data = slot.param.detach().clone()

    def _weight(self, slot: BucketParam) -> Tensor:
        bucket = slot.bucket
        return slot.within_shard(self.flat[bucket][bucket.start : bucket.stop])

    def _is_in_place(self, slot: BucketParam) -> bool:
        param, flat = slot.param, self.flat[slot.bucket]
        address = flat.data_ptr() + slot.offset * flat.element_size()
        return param.data_ptr() == address and param.stride() == slot.strides and param.shape == slot.shape

    def _flatten(self, bucket: Bucket) -> None:
        for slot in bucket.slots:
            if slot.param.shape != slot.shape or slot.param.dtype != bucket.dtype:
                raise PipelineError(
                    f"`{slot.name}` changed from {bucket.dtype} {tuple(slot.shape)} to {slot.param.dtype} "
                    f"{tuple(slot.param.shape)} during training. Resize or cast parameters before `fit`."
                )
        flat = self.flat[bucket] = torch.zeros(bucket.size, dtype=bucket.dtype, device=self._device)
        for slot in bucket.slots:
            slot.param.data = slot.within(flat).copy_(slot.param.detach())

    def _reconcile(self, bucket: Bucket) -> None:
        if not self.has_copies(bucket):
            return
        for slot in bucket.local:
            master, weight = self.masters[slot].detach(), slot.part_of(slot.param.detach())
            if bucket.dtype not in HALF:
                master.copy_(weight)
                continue
            weight, rounded = weight.to(master.device), master.to(bucket.dtype)
            # On an accelerator the comparison would synchronise, and costs more than it saves.
            if master.device.type != "cpu" or not torch.equal(rounded, weight):
                torch.where(rounded == weight, master, weight, out=master)
