"""A batch from each rank. In a *round*, every rank runs the steps of all, and keeps only the effects of its own."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from lightning_pp.distributed.p2p import Transport
from lightning_pp.errors import PipelineError, add_context
from lightning_pp.microbatch.metrics import MetricGuard
from lightning_pp.microbatch.side_effects import Change, Snapshot
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.multibatch.buffers import BlockBuffers
from lightning_pp.multibatch.guarded_step import Guard, GuardedStep
from lightning_pp.multibatch.hook_writes import HookWrites
from lightning_pp.multibatch.lane import REMEDY, Draws, Lane, OlderTensors, Setting, refuse, refuse_weight_change
from lightning_pp.multibatch.mirror import Mirror
from lightning_pp.multibatch.tripwire import Tripwire
from lightning_pp.multibatch.unsent import Unsent
from lightning_pp.multibatch.window import Turn, Window
from lightning_pp.pipeline.broadcast import all_gather, copy_of, tensors_of
from lightning_pp.replay.refs import is_here
from lightning_pp.replay.session import ReplaySession
from lightning_pp.utils import rng
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.python_state import FOLLOWED, SMALL, put
from lightning_pp.utils.torch_compat import DisableTorchFunction, version_of

ActingAs = Callable[[int], contextlib.AbstractContextManager[object]]
_ADVICE = (
    "With `batch_per_rank`, `num_microbatches` does not help: every rank runs each rank's step. Put what differs "
    "between the ranks into the batch, or into an attribute of the module: a number, a tensor, a list of numbers or a "
    f"dict of up to {FOLLOWED}. Or use {REMEDY}."
)


class Job(NamedTuple):
    """One step: the arguments that `rank` has given, and the tensors in them."""

    rank: int
    arguments: Any
    tensors: list[Tensor]
    watcher: GuardedStep | None


class Rounds:
    """What lasts from one round to the next.

    Attributes:
        syncs_buffers: Whether DDP would broadcast the buffers now. It does unless its last step had no update.
    """

    def __init__(self, session: ReplaySession, transport: Transport, acting_as: ActingAs) -> None:
        self.syncs_buffers = True
        self._session, self._transport, self._acting_as = session, transport, acting_as
        self._mirror, self._older = Mirror(session.local), OlderTensors()
        self._buffers = BlockBuffers(session.local.model_blocks)
        self.unsent = Unsent(session.local, self._older)
        self.hook_writes = HookWrites(self._buffers, transport, session.local.device, lambda: self.syncs_buffers)
        self._snapshot: Snapshot | None = None
        self._by_steps: set[tuple[int, Any]] = set()  # The attributes that this rank's last steps have set.
        self._stand_ins: dict[int, tuple[dict[Any, Any], list[Callable[[], object]]]] = {}

    @phase(Phase.SHARE_BATCH)
    def begin(self, snapshot: Snapshot, steps: Sequence[Any], *, is_step: bool = True) -> Round:
        """Collective. `steps` has the arguments of each step that this rank wants run."""
        local, mirror = self._session.local, self._mirror
        changes, update = self._refresh(snapshot), mirror.changes(snapshot)
        report = self.unsent.report(mirror.unsent(changes), snapshot, mirror.sent_tensors())
        own = list(steps), report, update, rng.host_state(), rng.torch_states(local.device)
        offers, reports, updates, *draws = zip(*all_gather(self._transport, own, local.device), strict=True)
        self.unsent.take(reports)
        mirror.take(updates)
        if self.syncs_buffers and is_step and any(offers):
            mirror.broadcast_buffers()
        if self.syncs_buffers:
            self._buffers.forget()
        else:
            self._buffers.resume()
        setting, lanes = Setting(local, snapshot, self._buffers, self._older, self._acting_as, set()), []
        stand_ins = self._find_stand_ins(snapshot)
        for rank, states in enumerate(zip(*draws, strict=True)):
            overlay = [] if rank == local.rank else [*stand_ins, *mirror.overlay(rank)]
            lanes.append(Lane(rank, setting, overlay, mirror.mirrored(rank), Draws(*states)))
        return Round(list(offers), lanes, setting, self._session, list(self.unsent.names))

    def _refresh(self, snapshot: Snapshot) -> list[Change]:
        """A new snapshot does not know what has changed since the last round. The old one does."""
        old, self._snapshot = self._snapshot or snapshot, snapshot
        changes = [change for change in old.refresh() if change.identity not in self._by_steps]
        if old is not snapshot:
            snapshot.refresh()
            self.unsent.forget()
        return changes

    def keep(self, current: Round, context: Callable[[], Any], *, updates: bool) -> None:
        """Make this rank's steps count. `updates` says that an optimizer step follows."""
        changes = (change for change in current.commit(context) if change.key is not MISSING)
        self._by_steps = {change.identity for change in changes if len(change.location.container) <= FOLLOWED}
        self._mirror.settle()
        self.syncs_buffers = updates or (self.syncs_buffers and not any(current.offers))
        if not self.syncs_buffers:
            self._buffers.pause()

    def drop(self) -> None:
        """The round is taken back."""
        self._mirror.distrust()
        self._buffers.take_back()

    def _find_stand_ins(self, snapshot: Snapshot) -> list[Callable[[], object]]:
        """For what another rank's step could use up or change, and a snapshot cannot put back."""
        before, self._stand_ins = self._stand_ins, {}
        for location, items in snapshot.mappings():
            known, puts = before.get(id(location.container), (None, []))
            if known is not items:
                found = ((key, _stand_in(value, Change(location, key))) for key, value in items.items())
                puts = [partial(put, location.container, key, value) for key, value in found if value is not None]
            self._stand_ins[id(location.container)] = items, puts
        return [each for _, puts in self._stand_ins.values() for each in puts]


class _Discarded(io.TextIOBase):
    name = os.devnull

    def write(self, data: Any) -> int:
        return len(data)

    def close(self) -> None:
        pass


def _stand_in(value: object, slot: Change) -> object:
    if isinstance(value, io.IOBase) and not str(slot.key).startswith("__"):
        with contextlib.suppress(ValueError):  # It is closed.
            if value.writable():
                return _Discarded()
    if isinstance(value, Iterator) and not str(slot.key).startswith("__"):
        return Tripwire(
            partial(refuse, f"the step reads from {slot.name}, which only its own rank can do", "Read it in a hook")
        )
    if type(value) is np.ndarray and value.size > SMALL and value.flags.writeable:
        (view := value.view()).setflags(write=False)
        return view
    return None


class Round:
    """`offers` has, for each rank, the arguments of its steps. `unsent` names what may differ between the ranks."""

    def __init__(
        self, offers: list[list[Any]], lanes: list[Lane], setting: Setting, session: ReplaySession, unsent: list[str]
    ) -> None:
        self._unsent = unsent
        self.offers, self._lanes, self._setting, self._session = offers, lanes, setting, session
        self._own, self._own_draws = lanes[setting.local.rank], lanes[setting.local.rank].draws
        self._watchers: list[GuardedStep] = []

    def jobs(self, most: int = 1, window: Window | None = None) -> list[Job]:
        """Up to `most` of each rank's steps, in the order in which to run them. The first rank's come last."""
        jobs, serials, tolerant = [], set[int](), window is not None and window.volatile is not None
        turns: dict[int, Turn] = {}
        for index, lane in itertools.product(range(most), [*self._lanes[1:], self._lanes[0]]):
            if index >= len(self.offers[lane.rank]):
                continue
            arguments, guards = self.offers[lane.rank][index], list[Guard]([lane])
            if window is not None:
                turns[lane.rank] = Turn(window, turns.get(lane.rank), () if lane is self._own else lane.mirrored)
                guards.append(turns[lane.rank])
            if tolerant and lane is self._own:
                arguments = copy_of(arguments, self._setting.local.device)
            tensors = tensors_of(arguments)
            jobs.append(Job(lane.rank, arguments, tensors, GuardedStep(guards, tensors, serials, tolerant=tolerant)))
        self._watchers = [job.watcher for job in jobs if job.watcher and job.rank == self._own.rank]
        return jobs

    def allow_weight_changes(self, before: Callable[[Tensor, str], None]) -> None:
        """Those outside the blocks, which are all seen. The caller must undo them before `running` ends."""
        session = self._session

        def note(weight: Tensor, name: str) -> None:
            if session.current is None or session.current.cursor.block is not None:
                refuse_weight_change(name)
            before(weight, name)

        for lane in self._lanes:
            lane.allow_weight_changes(note)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the steps. Afterwards, nothing of them shows until `Rounds.keep`."""
        local, session = self._setting.local, self._session
        metrics = MetricGuard(
            self._setting.snapshot.metrics, lambda: cast(Watcher | None, session.current and session.current.watcher)
        )
        placement, versions = local.placement, self._versions()
        try:
            with metrics.watched():
                yield
        except Exception as error:
            if type(error) is PipelineError or "read-only" in str(error):
                unsent = f" The other ranks do not have this one's {', '.join(self._unsent[-5:])}." * bool(self._unsent)
                add_context(error, _ADVICE + unsent)
            raise
        finally:
            session.forget_order()  # Lanes share nothing.
            metrics.take_back()
            rng.set_host_state(self._own_draws.host)
            rng.set_torch_states(self._own_draws.torch, local.device)
        for name, version in self._versions().items() if local.placement is placement else ():
            if version != versions.get(name, version):
                refuse_weight_change(f"`{name}`")

    def _versions(self) -> dict[str, int]:
        with DisableTorchFunction():  # Or it would wait for weights that are still being gathered.
            weights = self._setting.local.model_blocks.weights
            return {w.name: version_of(w.tensor) for w in weights if w.is_parameter and is_here(w.tensor)}

    def changes(self) -> list[Change]:
        """Those that this rank's steps have made."""
        return [*self._own.changes, *self._setting.snapshot.changes()]

    def commit(self, context: Callable[[], Any]) -> list[Change]:
        """Returns what this rank's steps have set."""
        changes = self._own.changes
        self._own.check_reads()
        self._own.install()
        for lane in self._lanes:
            lane.close()
        for method, (args, kwargs) in (call for watcher in self._watchers for call in watcher.metric_calls):
            with context():
                method(*args, **kwargs)
        return changes
