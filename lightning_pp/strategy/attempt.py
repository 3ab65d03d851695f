"""One run of some training batches, whole or in micro-batches."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_pp.engine.engine import BatchSettings, GradientPhase, Microbatch, SavePoint
from lightning_pp.microbatch.batch import CutBatch, Rules
from lightning_pp.microbatch.calls import Address
from lightning_pp.microbatch.cutter import Cutter, UncuttableError, tensors
from lightning_pp.microbatch.metrics import MetricCalls
from lightning_pp.microbatch.rewriting import is_additive
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.microbatch.tracer import Tracer
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.strategy.host import StepHost
from lightning_pp.strategy.logs import LogCall, logged_values, merge_logs
from lightning_pp.utils.loss import loss_of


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


class Undoable(Protocol):
    def run(self, sign: float = 1.0) -> None: ...
    def undo(self) -> str | None: ...
    def losses(self) -> list[str]: ...
    def close(self) -> None: ...


def take_back(
    done: Undoable, again: Callable[[], Undoable] | None, host: StepHost, before: SavePoint, reason: str
) -> None:
    """On all ranks together. `again` repeats what was `done`, and is None if no rank has made a backward pass."""
    lost = done.undo()
    host.engine.rewind(before)
    if before.phase is GradientPhase.EMPTY:
        host.engine.discard_gradients()
    elif again is not None:  # The gradients of earlier batches are in the same sums, so these are subtracted.
        with contextlib.closing(again()) as negative:
            negative.run(-1.0)
            lost = lost if negative.losses() == done.losses() else "the gradient"
            negative.undo()
        host.used_logger = False
        host.engine.rewind(before)
    if lost := next(filter(None, host.gather(lost)), None):
        rank_zero_warn(
            f"One batch was cut, or ran beside others, although {reason}, and what that did to {lost} could not be "
            "taken back. For stock Lightning's result, start again with `num_microbatches=1` and "
            "`overlap_accumulation=False`."
        )


def losses_of(outputs: Sequence[Any]) -> list[str]:
    return [f"{float(loss.detach()):.4g}" for loss in map(loss_of, outputs) if isinstance(loss, Tensor)]


class Attempt:
    """With `guarded`, it may be taken back, and `snapshot` is the state before it.

    Attributes:
        cuts: Those of the batches. Empty if this replica's batches have too few rows, or cannot be cut, and run whole.
    """

    def __init__(
        self,
        work: Sequence[Batch],
        count: int,
        rules: Rules,
        cutter: Cutter,
        host: StepHost,
        snapshot: Snapshot | None,
        settings: BatchSettings,
        *,
        guarded: bool,
    ) -> None:
        self._work, self._rules, self._host, self._snapshot, self._guarded = work, rules, host, snapshot, guarded
        self._settings, self._traced = settings, rules.facts is not None
        options = host.engine.model.options
        self.cuts: list[CutBatch] = []
        try:
            for batch in work:
                parts = max(min(count, cutter.rows(batch.value) // (1 if rules.lenient else rules.least_rows)), 1)
                cut = CutBatch(batch.value, cutter, parts, rules, options.microbatch_weight, tolerant=not rules.lenient)
                cut.forfeiting = guarded
                self.cuts.append(cut)
        except UncuttableError:
            if options.num_microbatches != "auto":
                raise
        if len(self.cuts) < len(work) or all(len(cut.parts) == 1 for cut in self.cuts):
            self.cuts = []
        self._logs: list[list[list[LogCall]]] = [[[] for _ in cut.parts] for cut in self.cuts]
        self._outputs: list[Any] = []
        self._metrics = MetricCalls(snapshot.metrics if snapshot and self._traced else [], host.current)

    def run(self, sign: float = 1.0) -> None:
        host, settings, microbatches = self._host, self._settings._replace(factor=self._settings.factor * sign), []
        for batch, cut, logs in zip(self._work, self.cuts, self._logs, strict=False):
            for index, part in enumerate(cut.parts):
                step = partial(cut.run, index, partial(host.logged_step, logs[index], batch.arguments))
                tracer = cut.tracers[index] if self._traced else None
                microbatches.append(Microbatch(step, tensors(part), cut.weights[index], tracer))
        with self._metrics.intercepted():
            if not microbatches:
                self._metrics.save_all()
                return train_whole(self._work, host, settings)
            with contextlib.nullcontext() if self._rules.lenient else self._host.watching_trainer(mute=True):
                self._outputs = host.train(microbatches, settings, metric_states=not self._traced)

    def finish(self) -> str | None:
        """Give the batches their outputs and logs. Returns why they are not the whole batches', if they may not be."""
        if not self.cuts:
            return None
        problem = next(filter(None, (cut.gradient_problem() for cut in self.cuts)), None)
        if problem and self._guarded and (not self._rules.lenient or self.has_forfeited()):
            return problem
        self._metrics.take_back()
        problems, outputs = [problem], iter(self._outputs)
        for batch, cut, logs in zip(self._work, self.cuts, self._logs, strict=True):
            if self._traced:
                with self._settings.context() if cut.tracers[0].metric_calls else contextlib.nullcontext():
                    problems += [cut.repeat_metric_calls(), cut.merger.wrong_branch()]
                for call in itertools.chain(*logs):
                    call.read_batch_value()
            batch.parts, parts = len(cut.parts), [next(outputs) for _ in cut.parts]
            batch.output, merged = cut.merge_reports(parts, [logged_values(calls) for calls in logs])
            batch.logs = merge_logs(logs, cut.weights, cut.sizes, merged)
        if self._guarded and self._snapshot is not None:
            problems.append(self.cuts[-1].merge_state(self._snapshot.changes(), write=not self._rules.lenient))
        return next(filter(None, problems), None)

    def undo(self) -> str | None:
        """All but the gradients. Returns the name of a tensor that could not be restored."""
        assert self._snapshot is not None
        self._metrics.take_back()
        for cut in reversed(self.cuts):
            cut.undo()
        return self._snapshot.restore()

    def close(self) -> None:
        for cut in self.cuts:
            cut.close()

    def _tracers(self) -> list[Tracer]:
        return [tracer for cut in self.cuts for tracer in cut.tracers]

    def has_forfeited(self) -> bool:
        return any(tracer.forfeits for tracer in self._tracers())

    def had_backward(self) -> bool:
        return not self.cuts or not all(tracer.forfeits for tracer in self._tracers())

    def is_novel(self) -> bool:
        return any(cut.novelty for cut in self.cuts)

    def losses(self) -> list[str]:
        return losses_of(self._outputs)

    def odd_rows(self) -> list[int]:
        """Those of a micro-batch that went another way than the others."""
        for cut in self.cuts[:1]:
            odd = [index for index, tracer in enumerate(cut.tracers) if tracer.forfeits]
            if 0 < len(odd) < len(cut.parts):
                return list(range(sum(cut.sizes[: odd[0]]), sum(cut.sizes[: odd[0] + 1])))
        return []

    def totals_read(self) -> set[Address]:
        """Where sums over rows went to Python, if a number that may have come from them did not combine."""
        surprised = [cut for cut in self.cuts if cut.merger.surprises]
        return {
            read.address
            for cut in surprised
            for read in cut.tracers[0].reads
            if is_additive(read.node) and type(read.value) is not bool
        }
