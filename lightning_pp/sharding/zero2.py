"""ZeRO-2: gradients are reduce-scattered during every backward pass, and only this rank's shard of them is kept.

The replicas make the same passes, and in each of them the same collectives:

    the round     The buckets of the chunks that the pass completes are open, and launch in order as they fill.
    votes         Host all-reduces that name more buckets to reduce. They repeat until no replica names one.

Most passes end with one empty vote. The others are for gradients that no round takes: those of a pipeline stage that
the step visits twice, of an unforeseen route, or of layers that run out of order. A rank that has set too much aside
pauses its backward pass, ends its round and votes. So its unsharded gradients are bounded, whatever the graphs are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.reducers import Reducer, ReducerState
from lightning_pp.utils.profiling import Phase, phase

# The open buckets, and the gradients set aside, may each be this many buckets or this share of all, whichever is more.
_SPARE_BUCKETS = 2
_SPARE_SHARE = 1 / 16


class Zero2Reducer(Reducer):
    scatters = True

    def __init__(self, buckets: list[Bucket], collectives: Collectives, mesh: Mesh, *, release: bool) -> None:
        super().__init__(buckets, collectives, mesh, release=release)
        self._open: dict[Bucket, Tensor] = {}
        self._budget: float | None = None  # None if all the gradients fit into it.
        # Parameters that got no gradient last time are not waited for, as they would hold up all later buckets.
        self._missed: set[BucketParam] = set()
        self._saw_gradient = False

    def begin_batch(self) -> None:
        sizes = [bucket.size * bucket.grad_dtype.itemsize for bucket in self._activate()]
        budget = max(_SPARE_BUCKETS * max(sizes, default=0), _SPARE_SHARE * sum(sizes))
        self._budget = budget if budget < sum(sizes) else None

    @phase(Phase.REDUCE_GRADIENTS)
    def end_batch(self) -> None:
        self._launch_flagged(any_rank(self._leftovers(), self._mesh.replicas_host))
        self._stream.wait()

    def abort_batch(self) -> None:
        super().abort_batch()
        self._queue.clear()
        self._state = ReducerState.ACCUMULATING

    def begin_pass(self, chunks: Sequence[int], last: bool, expected: set[int] | None) -> list[BucketParam]:
        self._state, self._saw_gradient = ReducerState.IN_PASS, False
        self._queue.extend(buckets := self._buckets_of(chunks))
        return self._await(buckets, expected, self._missed)

    def arrived(self, param: BucketParam) -> None:
        self._saw_gradient = True
        self._missed.discard(param)
        super().arrived(param)
        if self._budget is None or self._state is not ReducerState.IN_PASS:
            return
        # Reducing a bucket incomplete, and later again, is better than letting whole gradients pile up behind it.
        while sum(full.nbytes for full in self._open.values()) > self._budget:
            self._launch(self._queue.popleft())
            self._advance()
        if self._aside_bytes > self._budget:
            self._end_round()
        if self._aside_bytes > self._budget:
            self._vote(self._heaviest(self._aside_bytes - self._budget / 2))

    def end_pass(self, chunks: Sequence[int], last: bool) -> None:
        self._end_round()
        self._state = ReducerState.ACCUMULATING
        while self._budget is not None and self._vote(set()):
            pass

    def take_sums(self, sums: dict[BucketParam, Tensor]) -> None:
        """Before a batch's first pass: add gradients that are reduced already, each held by one replica."""
        for bucket in self.buckets:
            for param in bucket.params:
                if param in sums:
                    self.mark_filled(param)
                    self.view(param).copy_(sums.pop(param))
            self._launch(bucket, divided=True)

    @phase(Phase.REDUCE_GRADIENTS)
    def pop_sums(self) -> dict[BucketParam, Tensor]:
        """After `end_batch`: give up this rank's shards as one tensor for each used parameter, one by one."""
        self._agree_on_use()
        sums: dict[BucketParam, Tensor] = {}
        while self.shards:
            bucket, shard = self.shards.popitem()
            del self._storage[bucket]
            sums.update({param: param.within_shard(shard).clone() for param in bucket.local if param in self.used})
        return sums

    def finish(self) -> None:
        self._launch_flagged(self._agree_on_use())
        for bucket in self.used_buckets() if self._collectives.has_replicate_group else ():
            shard = self.ensure_shard(bucket)
            self._stream.submit(partial(self._all_reduce, bucket, shard), shard)
        self._stream.wait()

    def is_open(self, bucket: Bucket) -> bool:
        return bucket in self._waiting

    def _end_round(self) -> None:
        while self._queue:
            self._launch(self._queue.popleft())

    def _heaviest(self, excess: float) -> set[Bucket]:
        """The fewest buckets that have `excess` bytes set aside."""
        sizes: Counter[Bucket] = Counter()
        for param, aside in self._aside.items():
            sizes[param.bucket] += aside.nbytes
        chosen = set()
        for bucket, size in sizes.most_common():
            if excess > 0:
                chosen.add(bucket)
                excess -= size
        return chosen

    @phase(Phase.REDUCE_GRADIENTS)
    def _vote(self, wanted: set[Bucket]) -> bool:
        """Reduce the buckets that any replica wants. True if there were any: that replica will vote again."""
        flags = any_rank([bucket in wanted for bucket in self.buckets], self._mesh.shard_host)
        self._launch_flagged(flags)
        return any(flags)

    def _forget(self) -> None:
        super()._forget()
        self._open.clear()
        self._views.clear()

    def _full(self, bucket: Bucket) -> Tensor:
        return self._buffer(self._open, bucket, bucket.size)

    def _shard_storage(self, bucket: Bucket) -> Tensor:
        return self._buffer(self._storage, bucket, bucket.stop - bucket.start)

    def _launch(self, bucket: Bucket, *, divided: bool = False) -> None:
        if self._saw_gradient:  # A pass without any gradient says nothing about the next.
            self._missed.update(self._waiting.get(bucket, ()))
        self._seal(bucket, full := self._full(bucket))
        del self._open[bucket]
        for param in bucket.params:
            self._views.pop(param, None)
        self._submit(bucket, full, partial(self._collectives.terms, bucket, full, divided=divided), throttle=True)

    def _all_reduce(self, bucket: Bucket, shard: Tensor) -> None:
        shard.copy_(self._collectives.all_reduce(bucket, shard))
