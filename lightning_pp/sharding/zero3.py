"""ZeRO-3's gradients. They are sharded as under ZeRO-2, and their reduce-scatters go with the votes in `unsharding`.

A bucket opens with its first gradient, and is due once this rank has turned from its unit to another. One that gets
more gradient afterwards is reduced again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from torch import Tensor

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.reducers import ReducerState
from lightning_pp.sharding.unsharding import Unsharder
from lightning_pp.sharding.zero2 import Zero2Reducer


class Zero3Reducer(Zero2Reducer):
    def __init__(
        self, buckets: list[Bucket], collectives: Collectives, mesh: Mesh, unsharder: Unsharder, *, release: bool
    ) -> None:
        super().__init__(buckets, collectives, mesh, release=release)
        self._unsharder = unsharder
        unsharder.carry(self)
        self.in_flight = 1 if unsharder.overlaps else 0

    def begin_pass(self, chunks: Sequence[int], last: bool, expected: set[int] | None) -> list[BucketParam]:
        self._unsharder.begin_pass()
        self._state = ReducerState.IN_PASS
        return []

    def target(self, param: BucketParam) -> tuple[Tensor, bool]:
        if param.unit is not None and self._state is ReducerState.IN_PASS:
            self._unsharder.make_room(param.unit, param.numel * param.bucket.dtype.itemsize)
        if param.bucket not in self._open and not param.late and self._state is ReducerState.IN_PASS:
            # An embedding's gradient, or the first layer's, comes without a read of its weights, and so without a vote.
            others = {bucket.unit for bucket in self._open if not bucket.late} - {param.unit}
            if len(others) > self.in_flight:
                self._unsharder.reduce_all_but([] if param.unit is None else [param.unit])
        return super().target(param)

    def arrived(self, param: BucketParam) -> None:
        pass

    def end_pass(self, chunks: Sequence[int], last: bool) -> None:
        self._unsharder.end_pass()
        self._state = ReducerState.ACCUMULATING

    def abort_batch(self) -> None:
        if self._state is ReducerState.IN_PASS:
            self._unsharder.abort_pass()
        super().abort_batch()

    def close(self) -> None:
        super().close()
        self._unsharder.carry(None)

    def is_open(self, bucket: Bucket) -> bool:
        return True

    def due(self, in_use: Collection[int]) -> list[int]:
        if self._state is not ReducerState.IN_PASS:
            return []
        return [self.buckets.index(bucket) for bucket in self._open if not bucket.late and bucket.unit not in in_use]

    def launch(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._launch(self.buckets[number])

    def _leftovers(self) -> list[bool]:
        return [bucket in self._open for bucket in self.buckets]
