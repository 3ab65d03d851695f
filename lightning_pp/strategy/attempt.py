"""One run of some training batches, whole or in micro-batches."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_pp.engine.engine import BatchSettings, GradientPhase, Microbatch
from lightning_pp.microbatch.batch import CutBatch, Rules
from lightning_pp.microbatch.calls import Address
from lightning_pp.microbatch.cutter import Cutter, UncuttableError, tensors
from lightning_pp.microbatch.metrics import MetricGuard
from lightning_pp.microbatch.rewriting import is_additive
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.strategy.host import StepHost
from lightning_pp.strategy.logs import LogCall, logged_values, merge_logs
from lightning_pp.utils.loss import loss_of
from lightning_pp.utils.profiling import logger


@dataclass
class Batch:
    """One training batch and the step's other arguments, and in the end its output and log calls."""

    value: Any
    arguments: tuple[Any, ...]
    parts: int = 1
    output: Any = None
    logs: list[LogCall] = field(default_factory=list)


def train_whole(
    work: Sequence[Batch], host: StepHost, settings: BatchSettings, watchers: Sequence[Watcher] = ()
) -> None:
    microbatches = []
    for batch, watcher in itertools.zip_longest(work, watchers):
        batch.parts, batch.logs = 1, []
        step = partial(host.logged_step, batch.logs, batch.arguments, batch.value)
        microbatches.append(Microbatch(step, tensors(batch.value), 1.0, watcher))
    for batch, output in zip(work, host.train(microbatches, settings), strict=True):
        batch.output = output


@dataclass(eq=False)
class Attempt:
    """A run of some batches that can be taken back, if there is a `snapshot` of the state before it."""

    work: Sequence[Batch]
    settings: BatchSettings
    host: StepHost
    snapshot: Snapshot | None

    def __post_init__(self) -> None:
        self.before = self.host.engine.save_point()
        self._metrics = MetricGuard(self.snapshot.metrics if self.snapshot else [], self.host.current)
        self._outputs: list[Any] = []

    def run(self, sign: float = 1.0) -> None:
        self._outputs = self._run(self.settings._replace(factor=self.settings.factor * sign))

    def take_back(self, reason: str, *, had_backward: bool = True) -> None:
        """On all ranks together."""
        logger.debug("%d batch(es) are taken back, because %s.", len(self.work), reason)
        host, before, lost = self.host, self.before, self._undo()
        host.engine.rewind(before)
        if before.phase is GradientPhase.EMPTY:
            host.engine.discard_gradients()
        elif had_backward:  # The gradients of earlier batches are in the same sums, so these are subtracted.
            with contextlib.closing(replace(self)) as negative:
                negative.run(-1.0)
                lost = lost if negative._losses() == self._losses() else "the gradient"
                negative._undo()
            host.take_logger_use()
            host.engine.rewind(before)
        if lost := next(filter(None, host.gather(lost)), None):
            rank_zero_warn(
                f"One batch was cut, or ran beside others, although {reason}, and what that did to {lost} could not be "
                "taken back. For stock Lightning's result, start again with `num_microbatches=1` and "
                "`overlap_accumulation=False`."
            )

    def close(self) -> None:
        """Free what the run has kept."""

    def _run(self, settings: BatchSettings) -> list[Any]:
        raise NotImplementedError

    def _undo(self) -> str | None:
        """All but the gradients. Returns the name of a tensor that could not be restored."""
        assert self.snapshot is not None
        self._metrics.take_back()
        self._undo_writes()
        return self.snapshot.restore()

    def _undo_writes(self) -> None:
        """Those that the snapshot does not know about."""

    def _losses(self) -> list[str]:
        return [f"{float(loss.detach()):.4g}" for loss in map(loss_of, self._outputs) if isinstance(loss, Tensor)]


@dataclass(eq=False)
class CutAttempt(Attempt):
    """Each batch in up to `count` micro-batches. Only a `guarded` one may be taken back.

    Attributes:
        cuts: Those of the batches. Empty if this replica's batches have too few rows, or cannot be cut, and run whole.
    """

    count: int
    rules: Rules
    cutter: Cutter
    guarded: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        rules, cutter, options = self.rules, self.cutter, self.host.engine.model.options
        self._traced, weight = rules.facts is not None, options.microbatch_weight
        self.cuts: list[CutBatch] = []
        try:
            for batch in self.work:
                parts = max(min(self.count, cutter.rows(batch.value) // (1 if rules.lenient else rules.least_rows)), 1)
                self.cuts.append(CutBatch(batch.value, cutter, parts, rules, weight, guarded=self.guarded))
        except UncuttableError:
            if options.num_microbatches != "auto":
                raise
        if len(self.cuts) < len(self.work) or all(len(cut.parts) == 1 for cut in self.cuts):
            self.cuts = []
        self._logs: list[list[list[LogCall]]] = [[[] for _ in cut.parts] for cut in self.cuts]
        self._tracers = [tracer for cut in self.cuts for tracer in cut.tracers]

    def _run(self, settings: BatchSettings) -> list[Any]:
        host, microbatches = self.host, []
        for batch, cut, logs in zip(self.work, self.cuts, self._logs, strict=False):
            for index, part in enumerate(cut.parts):
                step = partial(cut.run, index, partial(host.logged_step, logs[index], batch.arguments))
                tracer = cut.tracers[index] if self._traced else None
                microbatches.append(Microbatch(step, tensors(part), cut.weights[index], tracer))
        with self._metrics.intercepted():
            if not microbatches:
                self._metrics.save_all()
                train_whole(self.work, host, settings)
                return []
            with contextlib.nullcontext() if self.rules.lenient else self.host.watching_trainer(mute=True):
                return host.train(microbatches, settings, metric_states=not self._traced)

    def finish(self) -> str | None:
        """Give the batches their outputs and logs. Returns why they are not the whole batches', if they may not be."""
        if not self.cuts:
            return None
        problem = next(filter(None, (cut.gradient_problem() for cut in self.cuts)), None)
        if self.guarded and (self.has_forfeited() or (problem and not self.rules.lenient)):
            return problem  # None if a step was stopped by another rank, which then has the reason.
        self._metrics.take_back()
        problems, outputs = [problem], iter(self._outputs)
        for batch, cut, logs in zip(self.work, self.cuts, self._logs, strict=True):
            if self._traced:
                with self.settings.context() if cut.tracers[0].metric_calls else contextlib.nullcontext():
                    problems += [cut.repeat_metric_calls(), cut.merger.wrong_branch()]
                for call in itertools.chain(*logs):
                    call.read_batch_value()
            batch.parts, parts = len(cut.parts), [next(outputs) for _ in cut.parts]
            batch.output, merged = cut.merge_reports(parts, [logged_values(calls) for calls in logs])
            batch.logs = merge_logs(logs, cut.weights, cut.sizes, merged)
        if self.guarded and self.snapshot is not None:
            problems.append(self.cuts[-1].merge_state(self.snapshot.changes(), write=not self.rules.lenient))
        return next(filter(None, problems), None)

    def _undo_writes(self) -> None:
        for cut in reversed(self.cuts):
            cut.undo()

    def close(self) -> None:
        for cut in self.cuts:
            cut.close()

    def has_forfeited(self) -> bool:
        return any(tracer.forfeits for tracer in self._tracers)

    def had_backward(self) -> bool:
        return not self.cuts or not all(tracer.forfeits for tracer in self._tracers)

    def is_novel(self) -> bool:
        return any(cut.novelty for cut in self.cuts)

    def odd_rows(self) -> list[int]:
        """The rows of a micro-batch that left the trial's path while others did not."""
        for cut in self.cuts[:1]:
            odd = [index for index, tracer in enumerate(cut.tracers) if tracer.forfeits]
            if 0 < len(odd) < len(cut.parts):
                return list(range(sum(cut.sizes[: odd[0]]), sum(cut.sizes[: odd[0] + 1])))
        return []

    def totals_read(self) -> set[Address]:
        """If a reported number did not combine, the calls that handed sums over rows to Python."""
        surprised = [cut for cut in self.cuts if cut.merger.surprises]
        return {
            read.address
            for cut in surprised
            for read in cut.tracers[0].reads
            if is_additive(read.node) and type(read.value) is not bool
        }
