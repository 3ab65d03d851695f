"""Whether the batches of an accumulation window go through the pipeline together."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_pp.engine.engine import BatchSettings
from lightning_pp.microbatch.bystander import Bystander
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.attempt import Attempt, Batch, train_whole
from lightning_pp.strategy.host import RESULTS, StepHost
from lightning_pp.utils import rng
from lightning_pp.utils.profiling import logger

# These move on from one batch of a window to the next.
_PROGRESS = {"fit_loop", "is_last_batch", "callbacks", *RESULTS}
_OBSERVATIONS = 2  # A first step may fill a cache.


class OverlapPhase(enum.Enum):
    OFF = enum.auto()
    OBSERVING = enum.auto()  # Under "auto", batches run alone until one shows that overlap would change nothing.
    GUARDED = enum.auto()  # They overlap, and a window that would change something is taken back.
    FORCED = enum.auto()  # The option is True, so they overlap without checks.


class Overlap:
    """`obstacle` is what would notice that batches overlap, and so keeps them from it."""

    def __init__(self, trainer: Any, host: StepHost) -> None:
        option = host.has_pipeline and host.engine.model.options.overlap_accumulation
        self.obstacle: str | None = None
        self._phase = {True: OverlapPhase.FORCED, "auto": OverlapPhase.OBSERVING}.get(option, OverlapPhase.OFF)
        self._trainer, self._engine, self._host = trainer, host.engine, host
        self._observations = 0
        self._snapshot: Snapshot | None = None  # While it is guarded.
        self._written: set[str] = set()  # The tensors that the observed batch changed in place.

    @property
    def on(self) -> bool:
        return self._phase in (OverlapPhase.GUARDED, OverlapPhase.FORCED)

    def train(self, work: Sequence[Batch], settings: BatchSettings) -> bool:
        """Run whole batches. Returns False, with nothing done, if they cannot run together after all."""
        if len(work) > 1 and self._phase is OverlapPhase.GUARDED:
            return self._train_guarded(work, settings)
        if self._phase is OverlapPhase.OBSERVING and self._trainer.accumulate_grad_batches > 1:
            self._observe(work, settings)
        elif not self._host.has_pipeline:
            with self._host.logs.at_once():
                train_whole(work, self._host, settings)
        else:
            with self._host.watching_trainer(mute=False, logs_at_once=len(work) == 1):
                train_whole(work, self._host, settings)
        self._engine.runtime.keep_batch()
        return True

    def _observe(self, work: Sequence[Batch], settings: BatchSettings) -> None:
        host = self._host
        host.prepare()
        snapshot = host.snapshot(thorough=False)
        window = _Window(work, settings, host, snapshot, None)
        window.run()
        plan = self._engine.plan
        assert plan is not None
        found = [f"`{hook}` runs between them" for hook in lightning_compat.hooks_between_batches(self._trainer)]
        found += [plan.serial] if plan.serial else []
        # Each stage takes the batches in order, so what happens at one place in the step keeps its order.
        chunks = [chunk for chunk in plan.route.chunks if chunk is not None]
        if len(set(chunks)) == len(chunks):
            self._written = {c.name for c in snapshot.changes() if c.of_tensor}
            self._written.update(*host.gather(list(self._written | window.watchers[0].written)))
        self.obstacle = next(filter(None, host.gather(next(iter(found + window.obstacles(self._written)), None))), None)
        self._observations += 1
        if self.obstacle is None:
            self._snapshot = snapshot
            self._enter(OverlapPhase.GUARDED)
        else:
            self._enter(OverlapPhase.OBSERVING if self._observations < _OBSERVATIONS else OverlapPhase.OFF)

    def _enter(self, phase: OverlapPhase) -> None:
        self._phase, reason = phase, self.obstacle or "nothing in the observed batch would notice it"
        logger.debug("Overlap of accumulated batches is %s, because %s.", "on" if self.on else "off", reason)

    def _train_guarded(self, work: Sequence[Batch], settings: BatchSettings) -> bool:
        snapshot = self._snapshot
        assert snapshot is not None
        snapshot.refresh()
        window = _Window(work, settings, self._host, snapshot, self._written)
        window.run()
        found = window.obstacles(self._written)
        found += filter(None, [self._engine.runtime.note_disorder()])
        if not self._host.any_rank(bool(found)):
            self._engine.runtime.keep_batch()
            return True
        self.obstacle = next(reason for each in self._host.gather(found) for reason in each)
        self._snapshot = None
        self._enter(OverlapPhase.OFF)
        window.take_back(self.obstacle)
        rank_zero_warn(
            "From here on the batches of an `accumulate_grad_batches` window go through the pipeline one at a time, "
            f"because {self.obstacle}. If that does not matter, `overlap_accumulation=True` fills it with them."
        )
        return False


@dataclass(eq=False)
class _Window(Attempt):
    """One run of whole batches. It is guarded if it is given the tensors that it is `allowed` to change in place."""

    snapshot: Snapshot
    allowed: set[str] | None

    def _run(self, settings: BatchSettings) -> list[Any]:
        state, guarded, replicas = rng.host_state(), self.allowed is not None, self.host.engine.mesh.replica_count
        self.watchers = [Bystander(self.snapshot.tensors, self.allowed, replicas) for _ in self.work]
        self.host.asked.clear()
        with (
            self._metrics.watched() if guarded else contextlib.nullcontext(),
            self.host.watching_trainer(mute=False, logs_at_once=not guarded),
        ):
            train_whole(self.work, self.host, settings, self.watchers)
        self._drew = rng.host_state() != state
        return [batch.output for batch in self.work]

    def obstacles(self, written: set[str]) -> list[str]:
        found = [reason for watcher in self.watchers if (reason := watcher.failure or watcher.collective)]
        found += [f"the step reads `trainer.{name}`" for name in sorted(self.host.asked & _PROGRESS)]
        found += ["a backward hook logs"] * bool(self.host.logs.from_backward)
        found += ["the step draws from Python's or NumPy's generator"] * self._drew
        found += [f"the step changes {name}" for watcher in self.watchers for name in sorted(watcher.written - written)]
        for change in self.snapshot.changes():
            in_order = change.grows_global or (change.grown and len(change.new) <= len(self.work))
            if not in_order and not (change.name in written and change.of_tensor):
                found.append(f"the step changes {change.name}")
        return found
