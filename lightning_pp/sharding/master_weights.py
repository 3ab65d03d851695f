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
    """The user may edit a weight at any time, so a master's element is kept only while it rounds to the weight's.

    Attributes:
        flat: Each bucket's working weights, of which the parameters are views.
        masters: What the optimizer updates on this rank. A view of the weight, unless that is half or offloaded.
    """

    def __init__(self, device: torch.device, *, offload: bool) -> None:
        self.flat: dict[Bucket, Tensor] = {}
        self.masters: dict[BucketParam, nn.Parameter] = {}
        self._device = device
        self._offload = offload

    def add(self, bucket: Bucket, given: dict[str, Tensor]) -> None:
        self._flatten(bucket)
        for param in bucket.local:
            value = weight = self._weight(param)
            if self.has_copies(bucket):
                device = torch.device("cpu") if self._offload else self._device
                pinned = self._offload and self._device.type == "cuda"
                value = torch.empty_like(weight, dtype=widened(bucket.dtype), device=device, pin_memory=pinned)
                source = given.get(param.name)
                value.copy_(weight if source is None or source.shape != param.shape else param.part_of(source.detach()))
            self.masters[param] = nn.Parameter(value)
            # Some optimizers read marks that the user has put on a parameter.
            vars(self.masters[param]).update(vars(param.tensor))
        for param in bucket.params:
            given.pop(param.name, None)
        self._reconcile(bucket)

    def has_copies(self, bucket: Bucket) -> bool:
        return self._offload or bucket.dtype in HALF

    def has_views(self, bucket: Bucket) -> bool:
        """Whether a tensor other than the parameters and their masters has the bucket's memory."""
        storage = self.flat[bucket].untyped_storage()
        ours = [storage, self.flat[bucket], *bucket.params, *([] if self.has_copies(bucket) else bucket.local)]
        return storage_use_count(storage) > len(ours)

    def take_edits(self, bucket: Bucket) -> None:
        """Make the masters agree with whatever the user has done to the parameters."""
        if not all(self._is_in_place(param) for param in bucket.params):
            # New storage, because the user may have kept a view of the old in order to swap it back.
            self._flatten(bucket)
            if not self.has_copies(bucket):
                for param in bucket.local:
                    self.masters[param].data = self._weight(param)
        self._reconcile(bucket)

    def publish(self, bucket: Bucket) -> None:
        """Round the updated masters into this rank's shard of the working weights."""
        for param in bucket.local:
            master, weight = self.masters[param], self._weight(param)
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
            for param in bucket.local:
                param.within_shard(full[bucket.start : bucket.stop]).copy_(self.masters[param])
            for work in collectives.gather(bucket, full):
                work.wait()
            for param in bucket.params:
                masters[param.name] = param.within(full).to("cpu", copy=True, memory_format=torch.contiguous_format)
        return masters

    def close(self) -> None:
        self.masters.clear()
        while self.flat:
            bucket, flat = self.flat.popitem()
            for param in bucket.params:
                if param.tensor.untyped_storage().data_ptr() == flat.untyped_storage().data_ptr():
                    param.tensor.data = param.tensor.detach().clone()

    def _weight(self, param: BucketParam) -> Tensor:
        bucket = param.bucket
        return param.within_shard(self.flat[bucket][bucket.start : bucket.stop])

    def _is_in_place(self, param: BucketParam) -> bool:
        tensor, flat = param.tensor, self.flat[param.bucket]
        address = flat.data_ptr() + param.offset * flat.element_size()
        return tensor.data_ptr() == address and tensor.stride() == param.strides and tensor.shape == param.shape

    def _flatten(self, bucket: Bucket) -> None:
        for param in bucket.params:
            if param.tensor.shape != param.shape or param.tensor.dtype != bucket.dtype:
                raise PipelineError(
                    f"`{param.name}` changed from {bucket.dtype} {tuple(param.shape)} to {param.tensor.dtype} "
                    f"{tuple(param.tensor.shape)} during training. Resize or cast parameters before `fit`."
                )
        flat = self.flat[bucket] = torch.zeros(bucket.size, dtype=bucket.dtype, device=self._device)
        for param in bucket.params:
            param.tensor.data = param.within(flat).copy_(param.tensor.detach())

    def _reconcile(self, bucket: Bucket) -> None:
        if not self.has_copies(bucket):
            return
        for param in bucket.local:
            master, weight = self.masters[param].detach(), param.part_of(param.tensor.detach())
            if bucket.dtype not in HALF:
                master.copy_(weight)
                continue
            weight, rounded = weight.to(master.device), master.to(bucket.dtype)
            # On an accelerator the comparison would synchronise, and costs more than it saves.
            if master.device.type != "cpu" or not torch.equal(rounded, weight):
                torch.where(rounded == weight, master, weight, out=master)
