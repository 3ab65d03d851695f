"""Holds gradients and sums them over the replicas, in an order on which the replicas agree without talking.

A gradient goes into its bucket while that is open. Under stage 1 a bucket is open until its one launch in a step.
Under stage 2 it is open only within a round, from `arm` to its launch. At other times the gradient is set aside,
and the replicas later agree on which buckets have such leftovers and reduce those again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_pp.mesh import Mesh
from lightning_pp.sharding.buckets import Bucket, Slot
from lightning_pp.sharding.collectives import Collectives, any_rank
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.sharding.lane import Lane

_BUCKETS_IN_FLIGHT = 2
# Under stage 2, the share of a chunk that may be complete and held up by an earlier bucket.
_BACKLOG = 0.25


class Reduction:
    """The gradient storage of one rank.

    Attributes:
        scatters: Stage 2. With a sharding group of one it would only add traffic, so that runs as stage 1.
        filled: Slots whose place in the bucket holds a gradient. The other places hold anything.
        shards: This rank's part of each bucket's sum, once a reduction has been launched.
        before_launch: Called with a bucket that is about to close, while gradients can still be put into it.
    """

    def __init__(self, buckets: list[Bucket], collectives: Collectives, mesh: Mesh, config: ShardingConfig) -> None:
        self.buckets = buckets
        self.scatters = config.stage == 2 and mesh.shard_count > 1
        self.filled: set[Slot] = set()
        self.shards: dict[Bucket, Tensor] = {}
        self.before_launch: Callable[[Bucket], None] | None = None
        self._collectives = collectives
        self._mesh = mesh
        self._release = config.release_grads
        self._lane = Lane(mesh.device, threaded=not collectives.native)
        # Whole buckets under stage 1 and shards under stage 2, kept between steps unless released.
        self._storage: dict[Bucket, Tensor] = {}
        self._round_storage: dict[Bucket, Tensor] = {}
        self._views: dict[Slot, Tensor] = {}
        self._aside: dict[Slot, Tensor] = {}
        # The buckets still to launch: those of the step under stage 1, and of the armed rounds under stage 2.
        self._queue: deque[Bucket] = deque()
        self._started = False
        self._rounds: set[int] = set()
        self._active: dict[int, list[Bucket]] = {}
        self._waiting: dict[Bucket, set[Slot]] = {}
        self._missed: set[Slot] = set()

    def begin_batch(self) -> None:
        # Stage 1 fixes its queue once in a step: replicas may be at different points in it when a bucket is added.
        if self.scatters or not self._started:
            self._started = True
            active = [bucket for bucket in self.buckets if any(slot.trainable for slot in bucket.slots)]
            self._queue = deque(() if self.scatters else active)
            self._active = {}
            for bucket in active:
                if not bucket.late:
                    self._active.setdefault(bucket.chunk, []).append(bucket)

    def is_open(self, bucket: Bucket) -> bool:
        return bucket in self._waiting if self.scatters else bucket not in self.shards

    def view(self, slot: Slot) -> Tensor:
        """The slot's place in its bucket, with a version counter of its own."""
        view = self._views.get(slot)
        if view is None:
            view = self._views[slot] = slot.within(self._full(slot.bucket)).data
        return view

    def target(self, slot: Slot) -> tuple[Tensor, bool]:
        """Where the slot's next gradient belongs, and whether it is to overwrite what is there."""
        slot.used = True
        if self.is_open(slot.bucket):
            fresh = slot not in self.filled
            self.filled.add(slot)
            return self.view(slot), fresh
        fresh = slot not in self._aside
        if fresh:
            dtype, device = slot.bucket.grad_dtype, self._mesh.device
            self._aside[slot] = torch.empty_strided(slot.shape, slot.strides, dtype=dtype, device=device)
        return self._aside[slot], fresh

    def arm(self, chunk: int, expected: set[int] | None) -> list[Slot]:
        """Let the chunk's buckets launch as their gradients arrive. Returns the slots that they wait for."""
        if chunk in self._rounds:
            self._flush_rounds()
        buckets = [bucket for bucket in self._active.get(chunk, ()) if self.scatters or self.is_open(bucket)]
        for bucket in buckets:
            slots = {slot for slot in bucket.slots if slot.trainable}
            if expected is None:
                # Waiting for a parameter that is never used would hold every later bucket until the round ends.
                self._waiting[bucket] = slots - self._missed
            else:
                self._waiting[bucket] = {slot for slot in slots if id(slot.param) in expected}
        if self.scatters:
            self._rounds.add(chunk)
            self._queue.extend(buckets)
        self._advance()
        return [slot for bucket in buckets for slot in self._waiting.get(bucket, ())]

    def arrived(self, slot: Slot) -> None:
        if slot.chunk in self._rounds:
            self._missed.discard(slot)
        waiting = self._waiting.get(slot.bucket)
        if waiting:
            waiting.discard(slot)
            if not waiting:
                self._advance()

    def flush(self, chunk: int) -> None:
        for bucket in self._active.get(chunk, ()):
            if self.is_open(bucket):
                if self.scatters:
                    self._missed |= self._waiting[bucket]
                self._waiting[bucket] = set()
        self._advance()
        if not self._queue:
            self._rounds.clear()

    def end_batch(self) -> None:
        if self.scatters:
            self._flush_rounds()
            self._reduce_leftovers(any_rank(self._leftovers(), self._mesh.replicas_host))
            self._lane.wait()
        self._waiting.clear()

    def abort_batch(self) -> None:
        self._waiting.clear()
        self._rounds.clear()
        if self.scatters:
            self._queue.clear()

    def finish(self) -> None:
        """Complete every sum. Afterwards `slot.used` is the same on all replicas, and each used slot has a shard."""
        self._waiting.clear()
        if not self.scatters and self._mesh.replica_count > 1:
            while self._queue:
                self._launch(self._queue.popleft())
        slots = [slot for bucket in self.buckets for slot in bucket.slots]
        flags = any_rank([slot.used for slot in slots] + self._leftovers(), self._mesh.replicas_host)
        for slot, used in zip(slots, flags, strict=False):
            slot.used = used
        used_buckets = [bucket for bucket in self.buckets if any(slot.used for slot in bucket.slots)]
        if not self.scatters:
            for bucket in used_buckets:
                if self.is_open(bucket):
                    self._launch(bucket)
        self._reduce_leftovers(flags[len(slots) :])
        if self.scatters and self._collectives.has_across:
            for bucket in used_buckets:
                self._launch_across(bucket)
        self._lane.wait()

    def ensure_shard(self, bucket: Bucket) -> Tensor:
        """After `finish`: the bucket's shard, which is zero if the bucket had no gradient."""
        if bucket not in self.shards:
            self.shards[bucket] = self._shard_storage(bucket).zero_()
        return self.shards[bucket]

    def discard(self, slot: Slot) -> bool:
        """Between batches: forget the slot's gradient. Fails if it is being reduced, as the peers may not be there."""
        if slot.bucket in self.shards:
            if not self.scatters:
                return False
            if slot.start < slot.stop:
                slot.within_shard(self.shards[slot.bucket]).zero_()
        slot.used = False
        self.filled.discard(slot)
        self._aside.pop(slot, None)
        return True

    def reset(self) -> None:
        self._lane.wait()
        self._forget()
        for bucket in self.buckets:
            for slot in bucket.slots:
                slot.used = False
            if self._release or not any(slot.trainable for slot in bucket.slots):
                self._storage.pop(bucket, None)
                for slot in bucket.slots:
                    self._views.pop(slot, None)

    def held(self) -> list[Tensor]:
        return [*self._storage.values(), *self._round_storage.values(), *self._aside.values(), *self._lane.held()]

    def rest(self) -> None:
        self._lane.rest()

    def close(self) -> None:
        self._lane.close()
        self._forget()
        self._storage.clear()
        self._views.clear()

    def _forget(self) -> None:
        self.abort_batch()
        self._queue.clear()
        self._started = False
        self._active = {}
        self.filled.clear()
        self.shards.clear()
        self._aside.clear()
        self._round_storage.clear()
        if self.scatters:
            self._views.clear()

    def _allocate(self, bucket: Bucket, size: int) -> Tensor:
        return torch.empty(size, dtype=bucket.grad_dtype, device=self._mesh.device)

    def _full(self, bucket: Bucket) -> Tensor:
        storage = self._round_storage if self.scatters else self._storage
        if bucket not in storage:
            storage[bucket] = self._allocate(bucket, bucket.size)
        return storage[bucket]

    def _shard_storage(self, bucket: Bucket) -> Tensor:
        if not self.scatters:
            return self._full(bucket)[bucket.start : bucket.stop]
        if bucket not in self._storage:
            self._storage[bucket] = self._allocate(bucket, bucket.stop - bucket.start)
        return self._storage[bucket]

    def _flush_rounds(self) -> None:
        for chunk in list(self._rounds):
            self.flush(chunk)

    def _advance(self) -> None:
        queue = self._queue
        while queue and queue[0] in self._waiting and (not self._waiting[queue[0]] or self._is_backed_up()):
            self._launch(queue.popleft())

    def _is_backed_up(self) -> bool:
        """Whether to launch the next bucket incomplete: reducing it again is better than holding a full gradient."""
        if not self.scatters:
            return False
        complete = [bucket.size for bucket in self._round_storage if not self._waiting.get(bucket)]
        total = sum(bucket.size for bucket in self._active[self._queue[0].chunk])
        return len(complete) > 1 and sum(complete) > _BACKLOG * total

    def _leftovers(self) -> list[bool]:
        buckets = {slot.bucket for slot in self._aside}
        return [bucket in buckets for bucket in self.buckets]

    def _reduce_leftovers(self, flags: list[bool]) -> None:
        for bucket, flag in zip(self.buckets, flags, strict=True):
            if flag:
                self._launch(bucket)

    def _launch(self, bucket: Bucket) -> None:
        if self.before_launch is not None:
            self.before_launch(bucket)
        absent = self._waiting.pop(bucket, ())
        if self.scatters:
            self._missed.update(absent)
        first = bucket not in self.shards
        in_place = first and not self.scatters
        full = self._full(bucket) if first or self.scatters else self._allocate(bucket, bucket.size)
        self._seal(bucket, full)
        if self.scatters:
            del self._round_storage[bucket]
            for slot in bucket.slots:
                self._views.pop(slot, None)
        if first:
            self.shards[bucket] = self._shard_storage(bucket)
        if self._mesh.replica_count == 1 and in_place:
            return
        shard, collectives, scatters = self.shards[bucket], self._collectives, self.scatters

        def reduce() -> None:
            total = collectives.sum_inside(bucket, full)
            if not scatters:
                total = collectives.sum_across(bucket, total)
            if not first:
                shard.add_(total)
            elif total.data_ptr() != shard.data_ptr():
                shard.copy_(total)

        self._lane.submit(reduce, full)
        # A stage 1 launch must not wait: a peer that was never armed launches only in `finish`.
        if not in_place:
            self._lane.wait(keep=_BUCKETS_IN_FLIGHT)

    def _launch_across(self, bucket: Bucket) -> None:
        shard, collectives = self.shards[bucket], self._collectives

        def reduce() -> None:
            shard.copy_(collectives.sum_across(bucket, shard))

        self._lane.submit(reduce, shard)

    def _seal(self, bucket: Bucket, full: Tensor) -> None:
        """Bring in what was set aside, and zero whatever holds no gradient."""
        empty = [full[gap] for gap in bucket.gaps]
        for slot in bucket.slots:
            aside = self._aside.pop(slot, None)
            if slot in self.filled:
                self.filled.remove(slot)
                if aside is not None:
                    slot.within(full).add_(aside)
            elif aside is not None:
                slot.within(full).copy_(aside)
            else:
                empty.append(slot.within(full))
        if empty:
            torch._foreach_zero_(empty)
