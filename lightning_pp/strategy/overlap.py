"""Whether the batches of an accumulation window go through the pipeline together."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_pp.engine.engine import BatchSettings
from lightning_pp.microbatch.bystander import Bystander
from lightning_pp.microbatch.metrics import MetricCalls
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.attempt import Batch, losses_of, take_back, train_whole
from lightning_pp.strategy.host import RESULTS, StepHost
from lightning_pp.utils import rng

# These move on from one batch of a window to the next.
_PROGRESS = {"fit_loop", "is_last_batch", "callbacks", *RESULTS}
_OBSERVATIONS = 2  # A first step may fill a cache.


class Overlap:
    """With "auto", batches run alone until one has shown that nobody could tell, and each window is checked for that.

    Attributes:
        on: Whether they do.
        obstacle: Who could tell.
    """

    def __init__(self, trainer: Any, host: StepHost) -> None:
        option = host.has_pipeline and host.engine.model.options.overlap_accumulation
        self.on = option is True
        self.obstacle: str | None = None
        self._trainer, self._engine, self._host = trainer, host.engine, host
        self._observations = _OBSERVATIONS if option == "auto" else 0
        self._snapshot: Snapshot | None = None
        self._written: set[str] = set()  # In place, by the batch that was observed.

    def train(self, work: Sequence[Batch], settings: BatchSettings) -> bool:
        """Run whole batches. Returns False, with nothing done, if they cannot run together after all."""
        if len(work) > 1 and self._snapshot is not None:
            return self._train_guarded(work, settings, self._snapshot)
        if self._observations and self._trainer.accumulate_grad_batches > 1:
            self._observe(work, settings)
        elif not self._host.has_pipeline:
            with self._host.logs.at_once():
                train_whole(work, self._host, settings)
        else:
            with self._host.watching_trainer(mute=False, logs_at_once=len(work) == 1):
                train_whole(work, self._host, settings)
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
            self._written = {c.name for c in snapshot.changes() if isinstance(c.location.container, Tensor)}
            self._written.update(*host.gather(list(self._written | window.watchers[0].written)))
        self.obstacle = next(filter(None, host.gather(next(iter(found + window.obstacles(self._written)), None))), None)
        self.on = self.obstacle is None
        self._observations, self._snapshot = (0, snapshot) if self.on else (self._observations - 1, None)

    def _train_guarded(self, work: Sequence[Batch], settings: BatchSettings, snapshot: Snapshot) -> bool:
        snapshot.refresh()
        before, start = self._engine.save_point(), partial(_Window, work, settings, self._host, snapshot, self._written)
        (window := start()).run()
        found = window.obstacles(self._written)
        if not self._host.any_rank(bool(found)):
            return True
        self.obstacle = next(reason for each in self._host.gather(found) for reason in each)
        self.on, self._snapshot = False, None
        take_back(window, start, self._host, before, self.obstacle)
        rank_zero_warn(
            "From here on the batches of an `accumulate_grad_batches` window go through the pipeline one at a time, "
            f"because {self.obstacle}. If that does not matter, `overlap_accumulation=True` fills it with them."
        )
        return False


class _Window:
    """One run of whole batches. With `allowed`, it can be taken back."""

    def __init__(
        self,
        work: Sequence[Batch],
        settings: BatchSettings,
        host: StepHost,
        snapshot: Snapshot,
        allowed: set[str] | None,
    ) -> None:
        replicas = host.engine.mesh.replica_count
        self.watchers = [Bystander(snapshot.tensors, allowed, replicas) for _ in work]
        self._work, self._settings, self._host, self._snapshot = work, settings, host, snapshot
        self._guarded, self._drew = allowed is not None, False
        self._metrics = MetricCalls(snapshot.metrics, host.current)
        self._outputs: list[Any] = []

    def run(self, sign: float = 1.0) -> None:
        state, guarded = rng.host_state(), self._guarded
        self._host.asked.clear()
        with (
            self._metrics.intercepted() if guarded else contextlib.nullcontext(),
            self._host.watching_trainer(mute=False, logs_at_once=not guarded),
        ):
            settings = self._settings._replace(factor=self._settings.factor * sign)
            train_whole(self._work, self._host, settings, self.watchers)
        self._drew, self._outputs = rng.host_state() != state, [batch.output for batch in self._work]

    def obstacles(self, written: set[str]) -> list[str]:
        found = [reason for watcher in self.watchers if (reason := watcher.failure or watcher.collective)]
        found += [f"the step reads `trainer.{name}`" for name in sorted(self._host.asked & _PROGRESS)]
        found += ["the step draws from Python's or NumPy's generator"] * self._drew
        found += [f"the step changes {name}" for watcher in self.watchers for name in sorted(watcher.written - written)]
        for change in self._snapshot.changes():
            in_order = not change.location.owned or len(change.new) <= len(self._work) if change.grown else False
            if not in_order and not (change.name in written and isinstance(change.location.container, Tensor)):
                found.append(f"the step changes {change.name}")
        return found

    def undo(self) -> str | None:
        self._metrics.take_back()
        return self._snapshot.restore()

    def losses(self) -> list[str]:
        return losses_of(self._outputs)

    def close(self) -> None:
        pass
