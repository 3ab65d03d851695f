"""Which sharded weights are whole on this rank at the moment, and how the replicas agree to gather others.

Weights are gathered by *units*: a block, or several small ones. A rank keeps the unit that it is using, the one that
followed it last time, and small ones that it has just used.

During a *pass*, which all replicas make, every all-gather and reduce-scatter is preceded by a **vote** on the host. In
it each rank names the unit that it needs, the one to prefetch, and buckets of gradients that are due. All ranks then
issue the collectives for all that was named, in one order. A rank whose pass has ended votes on until all have.
So replicas may take any routes, and no device ever waits for a collective that its peers will not issue. Replicas that
take the same route vote at the same calls, so that they may have collectives of their own in between.

Outside a pass, a rank asks its peers' `ShardServer`s.
"""

from __future__ import annotations

import contextlib
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import timedelta
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Work

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.sharding.shard_server import ShardServer
from lightning_pp.sharding.slab import Slab
from lightning_pp.tensors.swap import unobserved
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.streams import HomeStream

ROLL_CALL = timedelta(seconds=20)
"""While ranks are missing from a vote, they are asked this often what they do."""
_IDLE_ROLL_CALLS = 3  # If all are waiting in so many in a row, they are waiting for each other.
_MOST_BUCKETS = 13  # In one vote.
_NONE = -1
_SAME_ROUTE = (
    "With `sharding_stage=3`, replicas whose step has a collective of its own, such as SyncBatchNorm's or a "
    "`torch.distributed` call, must use the same blocks before it. Use `self.all_gather` or "
    "`self.trainer.strategy.reduce`, which need not, or `sharding_stage=1`."
)


class Reductions(Protocol):
    """Those that go with the votes. All replicas know a bucket by the same number."""

    def due(self, in_use: Collection[int]) -> list[int]:
        """The buckets to reduce now, given the units that this rank goes on using."""

    def launch(self, numbers: Iterable[int]) -> None: ...


class _Whole:
    """A slab with all ranks' shards, which may still be arriving."""

    def __init__(self, full: Tensor, works: list[Work]) -> None:
        self._full, self._works = full, works
        self._stream = torch.cuda.current_stream(full.device) if full.is_cuda else None

    @phase(Phase.ALL_GATHER_WEIGHTS)
    def wait(self) -> None:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            while self._works:
                self._works.pop(0).wait()

    def get(self) -> Tensor:
        if self._works:
            self.wait()
        if self._stream is not None and (stream := torch.cuda.current_stream(self._full.device)) != self._stream:
            stream.wait_stream(self._stream)
            self._full.record_stream(stream)
        return self._full


class Unsharder:
    """
    Args:
        units: The slabs of each unit.
        is_anyone_busy: If not, all other ranks are waiting.

    Attributes:
        overlaps: Collectives run behind the computation, at the price of two more units in memory. On the host they
            need the same cores, so there `release_grads` takes the memory instead.
    """

    def __init__(
        self,
        units: dict[int, list[Slab]],
        mesh: Mesh,
        config: ShardingConfig,
        is_anyone_busy: Callable[[], bool],
    ) -> None:
        self.reductions: Reductions | None = None
        self.overlaps = not (config.release_grads and mesh.device.type == "cpu")
        self._units, self._mesh, self._collectives = units, mesh, Collectives(mesh, config)
        self._spare_bytes = config.unit_bytes / 2  # For units that were used before the current one.
        self._server, self._is_anyone_busy = ShardServer.of(mesh), is_anyone_busy
        self._wholes: dict[Slab, _Whole] = {}
        self._in_use: list[int] = []  # The current one last.
        self._way = _NONE, _NONE  # The last two units that were not in use when they were needed.
        self._following: dict[tuple[int, int], int] = {}
        self._passes = 0  # One may be inside another.
        self._stream = HomeStream(mesh.device)
        self._is_changing = False
        self._lock = threading.RLock()

    def carry(self, reductions: Reductions | None) -> None:
        self.reductions = reductions

    @property
    def is_in_pass(self) -> bool:
        return self._passes > 0

    def read(self, slab: Slab) -> Tensor:
        """All of the slab."""
        with self._lock:
            if not self._in_use or self._in_use[-1] != slab.unit:
                self._turn_to(slab.unit)
            if (whole := self._wholes.get(slab)) is None:
                with unobserved():
                    whole = _Whole(self._server.fetch(slab), [])
                if not self._is_changing:
                    self._wholes[slab] = whole
            return whole.get()

    def held(self, slab: Slab) -> Tensor | None:
        return whole.get() if (whole := self._wholes.get(slab)) else None

    def drop(self, kept: Collection[int] = ()) -> None:
        """Free the whole weights of all units but the `kept` ones."""
        with self._lock:
            for slab in [slab for slab in self._wholes if slab.unit not in kept]:
                self._wholes.pop(slab).wait()
            self._in_use = [unit for unit in self._in_use if unit in kept]

    def make_room(self, unit: int, size: int) -> None:
        """Before the gradient of a weight of `size` bytes is kept. If that is most of its unit, the unit has served."""
        with self._lock:
            if 2 * size > self._bytes_of(unit) > self._spare_bytes:
                self.drop({*self._in_use, *(slab.unit for slab in self._wholes)} - {unit})

    def _bytes_of(self, unit: int) -> int:
        return sum(slab.bucket.size * slab.shard.itemsize for slab in self._units.get(unit, ()))

    def begin_pass(self) -> None:
        if self._passes:
            self.meet("the start of a pass", _SAME_ROUTE)
        else:
            self._in_use, self._way, self._stream = [], (_NONE, _NONE), HomeStream(self._mesh.device)
        self._passes += 1
        # A rank that waited in the user's collective would be missing from the votes of those that are behind.
        self._mesh.call_while_waiting(partial(self.meet, "a collective", _SAME_ROUTE))

    def end_pass(self) -> None:
        self.drop(self._in_use[-1:])  # The backward pass begins where the forward pass has ended.
        self.meet("the end of a pass", _SAME_ROUTE, kept=())
        self._passes -= 1
        if not self._passes:
            self._mesh.call_while_waiting(None)

    def abort_pass(self) -> None:
        """Without waiting for other ranks."""
        self._passes, self._in_use = 0, []
        self._mesh.call_while_waiting(None)
        self._wholes.clear()

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        self.begin_pass()
        try:
            yield
            self.end_pass()
        except BaseException:
            self.abort_pass()
            raise

    @contextlib.contextmanager
    def changing(self, what: str, detail: str, remedy: str) -> Iterator[None]:
        """Around a change to the shards, which all ranks make together, and with the same `detail`."""
        with self._lock:
            self._is_changing = True
        try:
            self.meet(what + detail, remedy)
            yield
            self._server.note_writes()
            self.meet(what, remedy)
        finally:
            self._is_changing = False

    def meet(self, what: str, remedy: str, kept: Collection[int] | None = None) -> None:
        """Take part in the other ranks' collectives until all have come to `what`.

        Args:
            kept: The gradients of all other units are reduced. None: no gradients are.
        """
        place = zlib.crc32(what.encode()) + 1
        # In a hook, another thread may have to read a weight for a pipeline rank that the others are waiting for.
        with self._lock if self._passes else contextlib.nullcontext():
            while not all(places := self._vote(what, remedy, kept, place=place)):
                pass
        if len(set(places)) > 1:
            raise PipelineError(f"Rank {self._mesh.rank} came to {what}, and another rank to something else. {remedy}")

    def reduce_all_but(self, kept: Collection[int]) -> None:
        """For gradients that come without a use of the weights."""
        with self._lock:
            self._vote("a reduction of gradients", _SAME_ROUTE, kept)

    def _turn_to(self, unit: int) -> None:
        if unit in self._in_use:
            self._in_use.append(self._in_use.pop(self._in_use.index(unit)))
            return
        kept: list[int] = []
        room = self._spare_bytes
        for other in reversed(self._in_use):
            if (size := self._bytes_of(other)) <= room:
                kept.insert(0, other)
                room -= size
        ahead = _NONE
        if self._passes and self.overlaps:
            self._following[self._way], self._way = unit, (self._way[1], unit)
            ahead = self._following.get(self._way, _NONE)
        self.drop([*kept, unit, ahead])
        self._in_use = [*kept, unit]
        if self._passes:
            name = self._units[unit][0].bucket.params[0].name
            self._vote(f"a use of `{name}`", _SAME_ROUTE, self._in_use, *map(self._if_missing, (unit, ahead)))

    def _if_missing(self, unit: int) -> int:
        return _NONE if all(slab in self._wholes for slab in self._units.get(unit, ())) else unit

    def _vote(
        self,
        what: str,
        remedy: str,
        kept: Collection[int] | None,
        need: int = _NONE,
        ahead: int = _NONE,
        *,
        place: int = 0,
    ) -> list[int]:
        """Returns each rank's place, which is 0 if it has more to do."""
        due = self.reductions.due(kept) if self.reductions and kept is not None else []
        ballot = [place if len(due) <= _MOST_BUCKETS else 0, need, ahead, *(due + [_NONE] * _MOST_BUCKETS)]
        with unobserved():
            places, needs, aheads, *buckets = zip(
                *self._exchange(ballot[: 3 + _MOST_BUCKETS], what, remedy), strict=True
            )
            with self._stream.entered(None):
                early = set(needs) if self.overlaps else set()  # The computation waits for these, and not for the rest.
                self._gather(early, (need, ahead))
                if numbers := sorted(set().union(*buckets) - {_NONE}):
                    assert self.reductions is not None
                    self.reductions.launch(numbers)
                self._gather({*needs, *aheads} - early, (need, ahead))
        return list(places)

    def _gather(self, units: set[int], own: tuple[int, int]) -> None:
        for unit in sorted(units - {_NONE}):
            for slab in self._units[unit]:
                whole = _Whole(*self.start_gather(slab))
                if unit in own and slab not in self._wholes:
                    self._wholes[slab] = whole
                else:
                    whole.wait()

    def start_gather(self, slab: Slab, *, masters: bool = False) -> tuple[Tensor, list[Work]]:
        """Collective."""
        bucket, own = slab.bucket, slab.values(masters=masters)
        full = torch.empty(bucket.size, dtype=own.dtype, device=self._mesh.device)
        full[bucket.start : bucket.stop].copy_(own)
        return full, self._collectives.gather(bucket, full)

    @phase(Phase.ALL_GATHER_WEIGHTS)
    def _exchange(self, ballot: list[int], what: str, remedy: str) -> list[list[int]]:
        ballots = torch.empty(self._mesh.shard_count, len(ballot), dtype=torch.int64, device="cpu")
        own = torch.tensor(ballot, device="cpu")
        work = dist.all_gather(list(ballots), own, self._mesh.shard_host, async_op=True)
        started, idle = time.monotonic(), 0
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # An error of the collective itself is raised again below.
                work.wait(ROLL_CALL)
            if not work.is_completed() and (idle := 0 if self._is_anyone_busy() else idle + 1) == _IDLE_ROLL_CALLS:
                raise PipelineError(
                    f"Rank {self._mesh.rank} came to {what}, which needs all replicas, and the others have been "
                    f"waiting somewhere else for {time.monotonic() - started:.0f} s. {remedy}"
                )
        work.wait()
        return ballots.tolist()
