"""The gradients as hooks and the update get them: unscaling, norms, clipping and other changes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.divided import Edit, assemble
from lightning_pp.sharding.grad_writes import GradWrites
from lightning_pp.sharding.reducers import Reducer
from lightning_pp.utils.dtypes import HALF, widened
from lightning_pp.utils.torch_compat import foreach_norm

ORDERS = (1.0, 2.0, math.inf)


class Gradients(ABC):
    """This rank's part of the gradients. Where a `param` may be None, that is one which is not trained here.

    Attributes:
        complete: This rank has every whole gradient, as its parameter's `.grad` could hold it.
        spans_replicas: The other parts are not only on the ranks of this pipeline.
    """

    complete = spans_replicas = False

    def __init__(self, reducer: Reducer, mesh: Mesh) -> None:
        self.reducer = reducer
        self.device = mesh.device
        self.writes = GradWrites(mesh)
        self._mesh = mesh
        self._cached_norms: dict[float, Tensor] = {}

    @abstractmethod
    def stored(self, param: BucketParam) -> Tensor:
        """Where this rank's part lies."""

    @abstractmethod
    def set_has(self, param: BucketParam, has: bool) -> None:
        """A gradient that is new has to be stored next."""

    @abstractmethod
    def edit_all(self, edit: Edit) -> None: ...

    @abstractmethod
    def _holds(self, param: BucketParam) -> bool: ...

    @abstractmethod
    def _part_of(self, param: BucketParam, whole: Tensor) -> Tensor: ...

    @abstractmethod
    def _stack(self, value: Tensor) -> Tensor:
        """The `value` of every rank that has a part."""

    def has(self, param: BucketParam | None) -> bool:
        return param in self.reducer.used

    def forget_norms(self) -> None:
        """Call this on all ranks alike, since a cached norm saves a collective."""
        self._cached_norms.clear()

    def value(self, param: BucketParam) -> Tensor:
        """This rank's part of a used parameter's gradient, in at least fp32."""
        return self.stored(param).to(widened(param.bucket.grad_dtype))

    def copy(self, param: BucketParam) -> Tensor | None:
        """A copy of `value`, if this rank has a part of that gradient."""
        self.writes.use(lambda written: written is param)
        return self.value(param).clone() if self.has(param) and self._holds(param) else None

    def edit(self, param: BucketParam | None, edit: Edit) -> None:
        self.forget_norms()
        if param is not None and edit is Tensor.zero_:
            self.writes.discard(param)
        if param is not None and self.has(param) and self._holds(param):
            self._edit(param, edit)

    def gather(self, param: BucketParam | None, like: Tensor) -> Tensor:
        """A copy of a whole gradient, or zeros if there is none. Collective."""
        self.writes.use(lambda written: written is param)
        whole = torch.zeros(like.shape, dtype=like.dtype, device="cpu")
        if param is not None and self.has(param) and self._holds(param):
            self._part_of(param, whole).copy_(self.value(param))
        groups = [self._mesh.shard_host] * self.spans_replicas + [self._mesh.pipeline_host]
        return assemble(whole, groups).to(self.device)

    def store(self, param: BucketParam, whole: Tensor) -> None:
        """Overwrite a gradient. An element that only rounds to the new one keeps its precision."""
        if self.spans_replicas:
            self.writes.note(param, whole)
        new = self._part_of(param, whole).to(self.device, copy=True)
        self.edit(param, lambda part: part.copy_(torch.where(part.to(new.dtype) == new, part, new)))

    def add(self, param: BucketParam, whole: Tensor) -> None:
        new, had = self._part_of(param, whole).to(self.device, copy=True), self.has(param)
        self.set_has(param, True)
        self.edit(param, lambda part: part.add_(new) if had else part.copy_(new))

    def norm(self, order: float) -> Tensor:
        """The norm over the whole model. Collective unless it is cached."""
        if order not in self._cached_norms:
            self._cached_norms[order] = self.norm_of(None, order)
        return self._cached_norms[order]

    def norm_of(self, only: Container[BucketParam] | None, order: float) -> Tensor:
        """The norm over some parameters, or all. Collective."""
        self.writes.use(lambda written: only is None or written in only)
        chosen = ([param for param in params if only is None or param in only] for params in self._used())
        norms = [norm for params in chosen if params for norm in self._norms(params, order)]
        zero = torch.zeros((), device=self.device)
        local = torch.linalg.vector_norm(torch.stack(norms), order) if norms else zero
        # The ranks' parameters may differ in dtype, and the collective needs one.
        return torch.linalg.vector_norm(self._stack(local.double()), order).to(self._norm_dtype())

    def table(self, params: list[BucketParam | None]) -> list[Tensor | None]:
        """For each parameter, its global norms in `ORDERS`, or None if it has no gradient. Collective."""
        # Indexing a device's tensor by a list would make the host wait, and so would reading which are used from it.
        zero, wanted = torch.zeros((), dtype=torch.float64, device=self.device), set(params)
        self.writes.use(wanted.__contains__)
        found: list[dict[BucketParam | None, Tensor]] = [{} for _ in ORDERS]
        for used in self._used():
            if used := [param for param in used if param in wanted]:
                for column, order in zip(found, ORDERS, strict=True):
                    column.update(zip(used, self._norms(used, order), strict=True))
        local = torch.stack([zero, *(column.get(param, zero) for column in found for param in params)])[1:]
        ranks = self._stack(local.view(len(ORDERS), len(params)))
        columns = [torch.linalg.vector_norm(ranks[:, column], order, dim=0) for column, order in enumerate(ORDERS)]
        norms = torch.stack(columns, dim=1).to(self._norm_dtype())
        flags = any_rank(list(map(self.has, params)), self._mesh.pipeline_host)
        return [row if flag else None for row, flag in zip(norms, flags, strict=True)]

    def _edit(self, param: BucketParam, edit: Edit) -> None:
        edit(self.stored(param))

    def _fit_parameters(self) -> bool:
        return all(bucket.dtype == bucket.grad_dtype != torch.float16 for bucket in self.reducer.buckets)

    def _norm_dtype(self) -> torch.dtype:
        dtypes = {bucket.grad_dtype for bucket in self.reducer.buckets}
        return torch.float64 if dtypes == {torch.float64} else torch.float32

    def _norms(self, params: list[BucketParam], order: float) -> list[Tensor]:
        return list(foreach_norm([self.value(param) for param in params], order))

    def _used(self) -> Iterator[list[BucketParam]]:
        """The parameters with a part of a gradient here. A bucket at a time, so that few fp32 copies exist at once."""
        for bucket in self.reducer.buckets:
            if params := [param for param in bucket.params if self.has(param) and self._holds(param)]:
                yield params


class ReplicaGrads(Gradients):
    """Between two batches of a window under ZeRO-1: this replica's sums so far, as DDP has them there."""

    def __init__(self, reducer: Reducer, mesh: Mesh) -> None:
        super().__init__(reducer, mesh)
        self.complete = mesh.pipeline_size == 1 and self._fit_parameters()

    def stored(self, param: BucketParam) -> Tensor:
        return self.reducer.view(param)

    def set_has(self, param: BucketParam, has: bool) -> None:
        if has:
            self.reducer.mark_filled(param)
        else:
            self.reducer.discard(param)

    def edit_all(self, edit: Edit) -> None:
        self.forget_norms()
        for params in self._used():
            for param in params:
                self._edit(param, edit)

    def _holds(self, param: BucketParam) -> bool:
        return True

    def _part_of(self, param: BucketParam, whole: Tensor) -> Tensor:
        return whole

    def _stack(self, value: Tensor) -> Tensor:
        parts = [torch.empty_like(value) for _ in range(self._mesh.pipeline_size)]
        if len(parts) == 1:
            return value.unsqueeze(0)
        self._mesh.meet_on_host(self._mesh.pipeline)
        dist.all_gather(parts, value, group=self._mesh.pipeline)
        return torch.stack(parts)


class ReducedGrads(Gradients):
    """This rank's shards of one step's averaged, unscaled gradients.

    Half-precision storage is never edited, because the unscaled values could underflow. Its edits are kept, and
    applied to an fp32 copy whenever it is read.
    """

    def __init__(self, reducer: Reducer, collectives: Collectives, mesh: Mesh) -> None:
        super().__init__(reducer, mesh)
        self.spans_replicas = mesh.shard_count > 1
        self._collectives = collectives
        self._deferred: dict[BucketParam, list[Edit]] = {}

    def begin_step(self, scale: float) -> None:
        """Take over the reducer's finished sums: average them, and divide them by the loss scale."""
        mesh = self._mesh
        self.complete = mesh.pipeline_size == mesh.shard_count == 1 and self._fit_parameters()
        self.end_step()
        for bucket in self.reducer.shards:
            divisor = scale if self._collectives.divides_first(bucket) else scale * mesh.replica_count
            if divisor != 1:
                self._edit_bucket(bucket, multiply(1 / divisor))

    def end_step(self) -> None:
        self.forget_norms()
        self._deferred.clear()
        self.writes.discard()

    def stored(self, param: BucketParam) -> Tensor:
        return param.within_shard(self.reducer.ensure_shard(param.bucket))

    def set_has(self, param: BucketParam, has: bool) -> None:
        self.reducer.set_used(param, has)
        if has:
            self.reducer.ensure_shard(param.bucket)
        else:
            self.writes.discard(param)

    def value(self, param: BucketParam) -> Tensor:
        value = super().value(param)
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

    def edit_all(self, edit: Edit) -> None:
        self.forget_norms()
        for bucket in self.reducer.shards:
            self._edit_bucket(bucket, edit)

    def _holds(self, param: BucketParam) -> bool:
        return param.start < param.stop

    def _part_of(self, param: BucketParam, whole: Tensor) -> Tensor:
        return param.part_of(whole)

    def _stack(self, value: Tensor) -> Tensor:
        return self._collectives.stack_shards(value)

    def _defers(self, bucket: Bucket) -> bool:
        return bucket.grad_dtype in HALF and not self.complete

    def _edit(self, param: BucketParam, edit: Edit) -> None:
        if self._defers(param.bucket):
            self._deferred.setdefault(param, []).append(edit)
        else:
            super()._edit(param, edit)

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
