"""Holds gradients and sums them over the replicas.

To *launch* a bucket is to start its reduction. Until then it is *open*, and gradients go into it. A gradient whose
bucket is not open is set *aside*; the replicas later agree on which buckets have such leftovers, and reduce them again.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.comm_stream import CommStream
from lightning_pp.utils.torch_compat import foreach_zero


class ReducerState(enum.Enum):
    # No batch has begun since the last optimizer step.
    IDLE = enum.auto()
    # The launch order is fixed, and gradients may arrive.
    ACCUMULATING = enum.auto()
    # ZeRO-2 only: all replicas are in the same backward pass, so this rank may start collectives.
    IN_PASS = enum.auto()


class Reducer(ABC):
    """The gradient storage of one rank.

    Attributes:
        scatters: Whole buckets are freed once they are reduced, as in ZeRO-2.
        in_flight: How many of those may be under way at a time.
        used: Parameters with a gradient since the last step: on this replica until `finish`, on any replica after it.
        filled: Parameters whose view of the bucket holds a gradient. The other views are uninitialised.
        shards: This rank's part of each bucket's sum, once a reduction has been launched.
    """

    scatters: bool
    in_flight = 2

    def __init__(self, buckets: list[Bucket], collectives: Collectives, mesh: Mesh, *, release: bool) -> None:
        self.buckets, self.device = buckets, mesh.device
        self.used: set[BucketParam] = set()
        self.filled: set[BucketParam] = set()
        self.shards: dict[Bucket, Tensor] = {}
        self._state = ReducerState.IDLE
        self._before_launch: Callable[[Bucket], None] | None = None
        self._collectives = collectives
        self._mesh = mesh
        self._release = release
        self._stream = CommStream(mesh.device, threaded=not collectives.native)
        self._storage: dict[Bucket, Tensor] = {}  # What is kept between steps, unless it is released.
        self._views: dict[BucketParam, Tensor] = {}
        self._aside: dict[BucketParam, Tensor] = {}
        self._aside_bytes = 0
        # Buckets in the launch order that all replicas share, and the parameters that each still waits for.
        self._queue: deque[Bucket] = deque()
        self._waiting: dict[Bucket, set[BucketParam]] = {}
        self._by_chunk: dict[int, list[Bucket]] = {}

    @abstractmethod
    def begin_batch(self) -> None: ...

    @abstractmethod
    def begin_pass(self, chunks: Sequence[int], last: bool, expected: set[int] | None) -> list[BucketParam]:
        """Let the buckets of `chunks` launch as their gradients arrive. Returns the parameters they wait for."""

    @abstractmethod
    def end_pass(self, chunks: Sequence[int], last: bool) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Complete every sum. Afterwards `used` is the same on all replicas, and each used parameter has a shard."""

    @abstractmethod
    def is_open(self, bucket: Bucket) -> bool: ...

    @abstractmethod
    def _full(self, bucket: Bucket) -> Tensor: ...

    @abstractmethod
    def _shard_storage(self, bucket: Bucket) -> Tensor: ...

    @abstractmethod
    def _launch(self, bucket: Bucket) -> None: ...

    def call_before_launch(self, callback: Callable[[Bucket], None] | None) -> None:
        """`callback` gets each bucket that is about to close, while gradients can still be put into it."""
        self._before_launch = callback

    def set_used(self, param: BucketParam, used: bool) -> None:
        (self.used.add if used else self.used.discard)(param)

    def mark_filled(self, param: BucketParam) -> None:
        """The caller has put a gradient into the parameter's `view`."""
        self.used.add(param)
        self.filled.add(param)

    def mark_empty(self, param: BucketParam) -> None:
        """The next gradient is to overwrite the parameter's `view`."""
        self.filled.discard(param)

    def used_buckets(self) -> list[Bucket]:
        return [bucket for bucket in self.buckets if not self.used.isdisjoint(bucket.params)]

    def view(self, param: BucketParam) -> Tensor:
        """The parameter's view of its bucket, with a version counter of its own."""
        view = self._views.get(param)
        if view is None:
            view = self._views[param] = param.within(self._full(param.bucket)).data
        return view

    def target(self, param: BucketParam) -> tuple[Tensor, bool]:
        """Where the parameter's next gradient belongs, and whether it is to overwrite what is there."""
        self.used.add(param)
        if self.is_open(param.bucket):
            fresh = param not in self.filled
            self.filled.add(param)
            return self.view(param), fresh
        fresh = param not in self._aside
        if fresh:
            dtype, device = param.bucket.grad_dtype, self._mesh.device
            self._aside[param] = torch.empty_strided(param.shape, param.strides, dtype=dtype, device=device)
            self._aside_bytes += self._aside[param].nbytes
        return self._aside[param], fresh

    def arrived(self, param: BucketParam) -> None:
        waiting = self._waiting.get(param.bucket)
        if waiting:
            waiting.discard(param)
            if not waiting:
                self._advance()

    def end_batch(self) -> None:
        self._waiting.clear()

    def abort_batch(self) -> None:
        self._waiting.clear()

    def ensure_shard(self, bucket: Bucket) -> Tensor:
        """After `finish`: the bucket's shard, which is zero if the bucket had no gradient."""
        if bucket not in self.shards:
            self.shards[bucket] = self._shard_storage(bucket).zero_()
        return self.shards[bucket]

    def discard(self, param: BucketParam | None) -> bool:
        """Between batches: forget a gradient. False if it is being reduced, since waiting for that could hang."""
        if param is None:
            return True
        if param.bucket in self.shards:
            if not self.scatters:
                return False
            if param.start < param.stop:
                param.within_shard(self.shards[param.bucket]).zero_()
        self.used.discard(param)
        self.filled.discard(param)
        self._take_aside(param)
        return True

    def reset(self, kept: Container[Bucket] = ()) -> None:
        """The `kept` buckets' memory is left to the user, who holds gradients in it."""
        self._stream.wait()
        self._forget()
        for bucket in self.buckets:
            if self._release or not bucket.trainable or bucket in kept:
                self._storage.pop(bucket, None)
                for param in bucket.params:
                    self._views.pop(param, None)

    def rest(self) -> None:
        self._stream.rest()

    def close(self) -> None:
        self._stream.close()
        self._forget()
        self._storage.clear()
        self._views.clear()

    def _forget(self) -> None:
        self.abort_batch()
        self._state = ReducerState.IDLE
        self.used.clear()
        self._queue.clear()
        self._by_chunk = {}
        self.filled.clear()
        self.shards.clear()
        self._aside.clear()
        self._aside_bytes = 0

    def _activate(self) -> list[Bucket]:
        """The buckets that are trained now. A pass completes only those that are not late."""
        active = [bucket for bucket in self.buckets if bucket.trainable]
        self._state, self._by_chunk = ReducerState.ACCUMULATING, {}
        for bucket in active:
            if not bucket.late:
                self._by_chunk.setdefault(bucket.chunk, []).append(bucket)
        return active

    def _buckets_of(self, chunks: Sequence[int]) -> list[Bucket]:
        return [bucket for chunk in chunks for bucket in self._by_chunk.get(chunk, ())]

    def _await(self, buckets: list[Bucket], expected: set[int] | None, skipped: set[BucketParam]) -> list[BucketParam]:
        for bucket in buckets:
            params = {param for param in bucket.params if param.trainable}
            self._waiting[bucket] = (
                params - skipped if expected is None else {s for s in params if id(s.tensor) in expected}
            )
        self._advance()
        return [param for bucket in buckets for param in self._waiting.get(bucket, ())]

    def _advance(self) -> None:
        queue = self._queue
        while queue and queue[0] in self._waiting and not self._waiting[queue[0]]:
            self._launch(queue.popleft())

    def _allocate(self, bucket: Bucket, size: int) -> Tensor:
        return torch.empty(size, dtype=bucket.grad_dtype, device=self._mesh.device)

    def _buffer(self, buffers: dict[Bucket, Tensor], bucket: Bucket, size: int) -> Tensor:
        if bucket not in buffers:
            buffers[bucket] = self._allocate(bucket, size)
        return buffers[bucket]

    def _take_aside(self, param: BucketParam) -> Tensor | None:
        if (aside := self._aside.pop(param, None)) is not None:
            self._aside_bytes -= aside.nbytes
        return aside

    def _leftovers(self) -> list[bool]:
        buckets = {param.bucket for param in self._aside}
        return [bucket in buckets for bucket in self.buckets]

    def _launch_flagged(self, flags: Sequence[bool]) -> None:
        for bucket in compress(self.buckets, flags):
            self._launch(bucket)

    def _agree_on_use(self) -> list[bool]:
        """Make `used` the union over the replicas. Returns, for each bucket, whether any replica has leftovers."""
        params = [param for bucket in self.buckets for param in bucket.params]
        flags = any_rank([param in self.used for param in params] + self._leftovers(), self._mesh.replicas_host)
        self.used.update(compress(params, flags))
        return flags[len(params) :]

    def _seal(self, bucket: Bucket, full: Tensor) -> None:
        """Close the bucket: bring in what was set aside, and zero whatever holds no gradient."""
        if self._before_launch is not None:
            self._before_launch(bucket)
        self._waiting.pop(bucket, None)
        empty = [full[gap] for gap in bucket.gaps]
        for param in bucket.params:
            aside = self._take_aside(param)
            if param in self.filled:
                self.filled.remove(param)
                if aside is not None:
                    param.within(full).add_(aside)
            elif aside is not None:
                param.within(full).copy_(aside)
            else:
                empty.append(param.within(full))
        if empty:
            foreach_zero(empty)

    def _submit(self, bucket: Bucket, full: Tensor, terms: Callable[[], Iterator[Tensor]], *, throttle: bool) -> None:
        """Add the `terms()` to the bucket's shard, on the stream. With `throttle`, wait until few are under way."""
        first = bucket not in self.shards
        if first:
            self.shards[bucket] = self._shard_storage(bucket)
        shard = self.shards[bucket]

        def reduce() -> None:
            for index, term in enumerate(terms()):
                if index or not first:
                    shard.add_(term)
                elif term.data_ptr() != shard.data_ptr():
                    shard.copy_(term)

        self._stream.submit(reduce, full)
        if throttle:
            self._stream.wait(keep=self.in_flight)


class Zero1Reducer(Reducer):
    """ZeRO-1 and plain data parallelism: a bucket launches once in a step, during the last backward pass if it can."""

    scatters = False

    def begin_batch(self) -> None:
        # The queue is fixed once in a step: replicas may be at different points in it when a bucket is added.
        if self._state is ReducerState.IDLE:
            self._queue = deque(self._activate())

    def begin_pass(self, chunks: Sequence[int], last: bool, expected: set[int] | None) -> list[BucketParam]:
        return self._await(self._launching(chunks, last), expected, set())

    def end_pass(self, chunks: Sequence[int], last: bool) -> None:
        self._await(self._launching(chunks, last), set(), set())

    def finish(self) -> None:
        self._waiting.clear()
        while self._queue and self._mesh.replica_count > 1:
            self._launch(self._queue.popleft())
        leftovers = self._agree_on_use()
        for bucket in filter(self.is_open, self.used_buckets()):
            self._launch(bucket)
        self._launch_flagged(leftovers)
        self._stream.wait()

    def is_open(self, bucket: Bucket) -> bool:
        return bucket not in self.shards

    def _launching(self, chunks: Sequence[int], last: bool) -> list[Bucket]:
        return list(filter(self.is_open, self._buckets_of(chunks))) if last and self._mesh.replica_count > 1 else []

    def _full(self, bucket: Bucket) -> Tensor:
        return self._buffer(self._storage, bucket, bucket.size)

    def _shard_storage(self, bucket: Bucket) -> Tensor:
        return self._full(bucket)[bucket.start : bucket.stop]

    def _launch(self, bucket: Bucket) -> None:
        in_place, collectives = self.is_open(bucket), self._collectives
        full = self._full(bucket) if in_place else self._allocate(bucket, bucket.size)
        self._seal(bucket, full)
        if in_place and self._mesh.replica_count == 1:
            self.shards[bucket] = self._shard_storage(bucket)
            return

        def summed() -> Iterator[Tensor]:
            yield collectives.all_reduce(bucket, collectives.reduce_scatter(bucket, full))

        # Waiting for the first launch could hang: a replica that had no last pass launches only in `finish`.
        self._submit(bucket, full, summed, throttle=not in_place)
