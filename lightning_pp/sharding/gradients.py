"""The reduced gradients between `finish` and the update: unscaling, norms and clipping."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.reducers import Reducer
from lightning_pp.utils.dtypes import HALF, widened
from lightning_pp.utils.torch_compat import foreach_norm

Edit = Callable[[Tensor], object]
"""An in-place, elementwise change to a gradient."""

ORDERS = (1.0, 2.0, math.inf)


class ReducedGrads:
    """This rank's shards of one step's averaged, unscaled gradients.

    Half-precision storage is never edited, because the unscaled values could underflow. Its edits are kept, and
    applied to an fp32 copy whenever it is read.

    Attributes:
        complete: Every rank has every whole gradient, as its parameter's `.grad` could hold it.
    """

    def __init__(self, reducer: Reducer, collectives: Collectives, mesh: Mesh) -> None:
        self.reducer = reducer
        self.device = mesh.device
        self.complete = False
        self._collectives = collectives
        self._mesh = mesh
        self._cached_norms: dict[float, Tensor] = {}
        self._deferred: dict[BucketParam, list[Edit]] = {}

    def begin_step(self, scale: float) -> None:
        """Take over the reducer's finished sums: average them, and divide them by the loss scale."""
        mesh = self._mesh
        self.complete = mesh.pipeline_size == mesh.shard_count == 1 and all(
            bucket.dtype == bucket.grad_dtype != torch.float16 for bucket in self.reducer.buckets
        )
        self.forget_norms()
        self._deferred.clear()
        for bucket in self.reducer.shards:
            divisor = scale if self._collectives.divides_first(bucket) else scale * mesh.replica_count
            if divisor != 1:
                self._edit_bucket(bucket, multiply(1 / divisor))

    def forget_norms(self) -> None:
        """Call this on all ranks alike, since a cached norm saves a collective."""
        self._cached_norms.clear()

    def discard(self, param: BucketParam | None) -> bool:
        """Like `Reducer.discard`, but it never fails."""
        self.forget_norms()
        if param is not None:
            self.reducer.set_used(param, False)
        return True

    def value(self, param: BucketParam) -> Tensor:
        """This rank's part of a used parameter's gradient, in at least fp32."""
        value = param.within_shard(self.reducer.shards[param.bucket])
        value = value.to(widened(value.dtype))
        for edit in self._deferred.get(param, ()):
            edit(value)
        return value

    def shard(self, bucket: Bucket) -> Tensor:
        """Like `value`, for this rank's whole shard of a bucket."""
        shard = self.reducer.shards[bucket].to(widened(bucket.grad_dtype))
        for param in bucket.local:
            for edit in self._deferred.get(param, ()):
                edit(param.within_shard(shard))
        return shard

    def non_finite(self) -> list[str]:
        """The parameters of which this rank's part is not finite."""
        shards = [shard for shard in self.reducer.shards.values() if shard.numel()]
        extremes = [extreme.double() for shard in shards for extreme in torch.aminmax(shard)]
        if not extremes or torch.stack(extremes).isfinite().all():
            return []
        return [param.name for params in self._used() for param in params if not self.value(param).isfinite().all()]

    def edit(self, param: BucketParam | None, edit: Edit) -> None:
        """Edit one parameter's gradient. None stands for a parameter that is not trained on this rank."""
        self.forget_norms()
        if param is None or param not in self.reducer.used or param.start == param.stop:
            return
        if self._defers(param.bucket):
            self._deferred.setdefault(param, []).append(edit)
        else:
            edit(param.within_shard(self.reducer.shards[param.bucket]))

    def edit_all(self, edit: Edit) -> None:
        self.forget_norms()
        for bucket in self.reducer.shards:
            self._edit_bucket(bucket, edit)

    def norm(self, order: float) -> Tensor:
        """The norm over the whole model. Collective unless it is cached."""
        if order not in self._cached_norms:
            norms = [norm for params in self._used() for norm in self._norms(params, order)]
            local = torch.linalg.vector_norm(torch.stack(norms), order) if norms else torch.zeros(())
            # The ranks' parameters may differ in dtype, and the collective needs one.
            ranks = self._collectives.stack_shards(local.to(self.device, torch.float64))
            self._cached_norms[order] = torch.linalg.vector_norm(ranks, order).to(self._norm_dtype())
        return self._cached_norms[order]

    def table(self, params: list[BucketParam | None]) -> list[Tensor | None]:
        """For each parameter of the model, its global norms in `ORDERS`, or None if it has no gradient. Collective."""
        # Indexing a device's tensor by a list would make the host wait, and so would reading which are used from it.
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        found: list[dict[BucketParam | None, Tensor]] = [{} for _ in ORDERS]
        for used in self._used():
            for column, order in zip(found, ORDERS, strict=True):
                column.update(zip(used, self._norms(used, order), strict=True))
        local = torch.stack([zero, *(column.get(param, zero) for column in found for param in params)])[1:]
        ranks = self._collectives.stack_shards(local.view(len(ORDERS), len(params)))
        columns = [torch.linalg.vector_norm(ranks[:, column], order, dim=0) for column, order in enumerate(ORDERS)]
        norms = torch.stack(columns, dim=1).to(self._norm_dtype())
        flags = any_rank([param in self.reducer.used for param in params], self._mesh.pipeline_host)
        return [row if flag else None for row, flag in zip(norms, flags, strict=True)]

    def _norm_dtype(self) -> torch.dtype:
        dtypes = {bucket.grad_dtype for bucket in self.reducer.buckets}
        return torch.float64 if dtypes == {torch.float64} else torch.float32

    def _norms(self, params: list[BucketParam], order: float) -> list[Tensor]:
        return list(foreach_norm([self.value(param) for param in params], order))

    def _used(self) -> Iterator[list[BucketParam]]:
        """The local parameters that have a gradient. A bucket at a time, so that few fp32 copies exist at once."""
        for bucket in self.reducer.buckets:
            if params := [param for param in bucket.local if param in self.reducer.used]:
                yield params

    def _defers(self, bucket: Bucket) -> bool:
        return bucket.grad_dtype in HALF and not self.complete

    def _edit_bucket(self, bucket: Bucket, edit: Edit) -> None:
        if self._defers(bucket):
            for param in bucket.local:
                self.edit(param, edit)
        else:
            edit(self.reducer.shards[bucket])


def multiply(factor: float | Tensor) -> Edit:
    return lambda gradient: gradient.mul_(factor)


def clamp(low: float | None, high: float | None) -> Edit:
    return lambda gradient: gradient.clamp_(low, high)
