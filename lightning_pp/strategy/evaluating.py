"""Validation, test and prediction steps under a pipeline.

Batches stay whole, so results are those of one device. The pipeline is filled with the batches that follow, wherever
the user's code cannot tell: no hook of theirs runs between batches, and the steps' effects keep their order
(`multibatch/window.py`). A window of batches that breaks that rule is taken back, and runs again one batch at a time.
Loading cannot be taken back, so a loader that draws from this process's generators is not read ahead.
"""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning_pp.engine.batch_sharing import DataPosition
from lightning_pp.engine.engine import Context, Microbatch
from lightning_pp.errors import UnsupportedError
from lightning_pp.microbatch.metrics import MetricGuard
from lightning_pp.microbatch.side_effects import Change, Snapshot
from lightning_pp.multibatch.guarded_step import GuardedStep
from lightning_pp.multibatch.rounds import Job
from lightning_pp.multibatch.window import Turn, Window
from lightning_pp.pipeline.broadcast import copy_of, tensors_of
from lightning_pp.strategy import lightning_compat, prefetch
from lightning_pp.strategy.host import RESULTS, StepHost
from lightning_pp.strategy.logs import LogCall
from lightning_pp.strategy.per_rank import PerRank
from lightning_pp.utils import rng
from lightning_pp.utils.profiling import logger

# These move on from one batch to the next.
_PROGRESS = {"fit_loop", "validate_loop", "test_loop", "predict_loop", "callbacks", "progress_bar_callback", *RESULTS}
_BATCHES_PER_RANK = 8
_WINDOW_BYTES = 1 << 28  # Of the batches in a window. A rank holds them twice.
_MOST_SETBACKS = 3


@dataclass
class _Step:
    """`arguments` begin with the batch."""

    arguments: tuple[Any, ...]
    done: bool = False
    output: Any = None
    logs: list[LogCall] = field(default_factory=list)


class Evaluating:
    """One evaluation loop, whose steps are the module's method `name`. Making it is collective over the pipeline."""

    def __init__(
        self,
        trainer: Any,
        host: StepHost,
        per_rank: PerRank | None,
        name: str,
        context: Context,
        to_device: Callable[[Any], Any],
    ) -> None:
        self._trainer, self._host, self._engine, self._per_rank = trainer, host, host.engine, per_rank
        self._name, self._context, self._to_device = name, context, to_device
        self._mesh, self._transport = host.engine.mesh, host.engine.runtime.transport
        self._learned = host.engine.model.evaluation.of_loop(name)
        self._ahead: deque[_Step] = deque()
        self._loader, self._counts = 0, Counter[int]()
        self._own_snapshot: Snapshot | None = None
        self._draws: object = None  # The generators' states after the last step.
        self._drew_ahead = False  # In loading the batches that are waiting.
        hooks = lightning_compat.hooks_between_evaluation_batches(trainer, name)
        self._hook = next((hook for found in self._transport.all_gather(hooks) for hook in found), None)
        if self._hook is not None:
            logger.debug("`%s` takes one batch at a time, because `%s` runs between them.", name, self._hook)

    @property
    def _method(self) -> Callable[..., Any]:
        method: Callable[..., Any] = getattr(self._engine.model.module, self._name)
        return method

    @property
    def _may_read_ahead(self) -> bool:
        return self._hook is None and self._learned.setbacks < _MOST_SETBACKS

    def take_batch(self, loader: int) -> tuple[Any] | None:
        """The batch that Lightning has come to, if it was read ahead."""
        self._loader = loader
        self._counts[loader] += 1
        return (self._ahead[0].arguments[0],) if self._ahead else None

    def step(self, arguments: tuple[Any, ...]) -> Any:
        if self._engine.runtime.has_full_weights and not self._ahead:
            return self._engine.eval_batches([Microbatch(partial(self._method, *arguments))], [None], self._context)[0]
        before = self._generators()
        if not self._ahead:
            # A loader draws a seed before its first batch, and before one that follows its last.
            self._learned.note_loading(drew=self._counts[self._loader] > 1 and before != self._draws)
            self._ahead.extend(map(_Step, self._read_ahead(arguments)))
            self._drew_ahead, before = self._generators() != before, self._generators()
            self._run(list(self._ahead))
        while not self._ahead[0].done:
            self._run([self._ahead[0]])
        step, self._draws = self._ahead.popleft(), self._generators()
        if self._ahead and self._drew_ahead and self._draws != before:
            raise UnsupportedError(
                f"`{self._name}` and its loader have both begun to draw random numbers, as they did not for earlier "
                "batches, and the loader has drawn first for the batches that follow. Define a hook such as "
                "`on_validation_batch_end`, so that batches run one at a time."
            )
        for call in step.logs:
            call.issue()
        return step.output

    def _generators(self) -> object:
        return rng.host_state(), rng.torch_states(self._mesh.device)

    def finish(self) -> None:
        """Other ranks may have more batches. Then all let go of the last one's tensors."""
        while self._per_rank is not None and not self._engine.runtime.has_full_weights and self._run([]):
            pass
        self._transport.all_gather(None)
        self._engine.runtime.forget_batch()

    def _read_ahead(self, arguments: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        """The arguments of this step, and of those that may run with it."""
        loader, index = self._loader, self._counts[self._loader] - 1
        learned, device = self._learned, self._mesh.device
        if not self._may_read_ahead or learned.volatile is None or not self._knows(arguments):
            return [arguments]
        if learned.setbacks and not index:  # Steps often do more with the first batch, such as logging its pictures.
            return [arguments]
        if learned.loading_draws if self._per_rank else any(self._transport.all_gather(learned.loading_draws)):
            return [arguments]
        ranks = 1 if self._per_rank is None else self._mesh.pipeline_size
        size = ranks * sum(tensor.numel() * tensor.element_size() for tensor in tensors_of(arguments))
        most = min(_BATCHES_PER_RANK * self._mesh.pipeline_size // ranks, max(_WINDOW_BYTES // max(size, 1), 2))
        steps = [copy_of(arguments, device)]  # A dataset may fill the same tensors again.
        for batch in prefetch.following_evaluation_batches(self._trainer, loader, index, most - 1):
            batch = self._to_device(lightning_compat.prepare_batch(self._trainer, batch, loader))
            steps.append((copy_of(batch, device), *(first + len(steps) for first in arguments[1:2]), *arguments[2:]))
        if self._per_rank is None:
            count = len(steps)
            self._engine.share_batch(
                None, DataPosition(f"a window of {count} batches of loader {loader}", index, False)
            )
            for offset, (batch, *others) in enumerate(steps[1:], 1):
                steps[offset] = self._engine.share_batch(batch, DataPosition("that window", offset, False)), *others
        return steps

    def _knows(self, arguments: tuple[Any, ...]) -> bool:
        return self._kind(arguments) in self._engine.model.evaluation.profiles

    def _kind(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._name, *arguments[2:]

    def _run(self, steps: list[_Step]) -> bool:
        """The steps are `done` afterwards, unless they were taken back. Returns whether any rank had some."""
        if self._per_rank is not None:
            return self._run_round(self._per_rank, steps)
        if not self._may_read_ahead:
            with self._host.logs.collecting(states=False):
                self._evaluate([Job(self._mesh.pipeline_rank, steps[0].arguments, [], None)], steps, ahead=False)
            steps[0].done = True
            return True
        ahead, device, serials = len(steps) > 1, self._mesh.device, set[int]()
        snapshot = self._own_snapshot = self._own_snapshot or self._host.snapshot(thorough=False)
        snapshot.refresh()
        window, jobs, turn = Window(snapshot, self._learned.volatile if ahead else None, device), [], None
        for step in steps:
            arguments = copy_of(step.arguments, device) if ahead else step.arguments
            tensors, turn = tensors_of(arguments), Turn(window, turn)
            jobs.append(
                Job(self._mesh.pipeline_rank, arguments, tensors, GuardedStep([turn], tensors, serials, tolerant=ahead))
            )
        metrics, before = MetricGuard(snapshot.metrics if ahead else [], self._host.current), self._engine.save_point()
        with metrics.watched(), self._host.logs.collecting(states=False), self._watching(window, ahead):
            self._evaluate(jobs, steps, ahead)
        if (session := self._engine.runtime.session) is not None and (name := session.forget_order()):
            window.note(f"steps change {name} out of order")
        if self._judge(window, jobs, snapshot.changes(), steps):
            return True
        metrics.take_back()
        _restore(snapshot)
        self._engine.rewind(before)
        return True

    def _run_round(self, per_rank: PerRank, steps: list[_Step]) -> bool:
        current = per_rank.begin(self._name, [step.arguments for step in steps])
        most = max(map(len, current.offers))
        if not all(self._knows(offer[0]) for offer in current.offers if offer) or not self._may_read_ahead:
            most = min(most, 1)
        ahead, window, steps = most > 1, None, steps[:most]
        if most and self._may_read_ahead:
            window = Window(per_rank.snapshot, self._learned.volatile if ahead else None, self._mesh.device)
        jobs = current.jobs(most, window)
        with current.running(), self._watching(window, ahead):
            self._evaluate(jobs, steps, ahead)
        if window is None or self._judge(window, jobs, current.changes(), steps):
            per_rank.rounds.keep(current, self._context, updates=False)
            for step in steps:
                step.done = True
        else:
            _restore(per_rank.snapshot)
            per_rank.rounds.drop()
        return bool(most)

    def _evaluate(self, jobs: list[Job], steps: list[_Step], ahead: bool) -> None:
        method, own = self._method, iter(steps)
        # Only a hook could see the output of a validation or a test, and then no batch is read ahead.
        call = partial(_without_output, method) if ahead and self._name != "predict_step" else method
        owners = [next(own) if job.rank == self._mesh.pipeline_rank else _Step(()) for job in jobs]
        microbatches = []
        for job, step in zip(jobs, owners, strict=True):
            step.logs = []
            tensors = job.tensors or tensors_of(job.arguments)
            microbatches.append(
                Microbatch(partial(self._host.logs.into, step.logs, call, *job.arguments), tensors, watcher=job.watcher)
            )
        outputs = self._engine.eval_batches(microbatches, [self._kind(job.arguments) for job in jobs], self._context)
        for step, output in zip(owners, outputs, strict=True):
            step.output = output

    @contextlib.contextmanager
    def _watching(self, window: Window | None, ahead: bool) -> Iterator[None]:
        """Steps that may be taken back must not write to loggers or files."""
        if window is None or not ahead:
            yield
            return
        host = self._host
        host.asked.clear()
        host.take_logger_use()
        with host.watching_trainer(mute=True) if self._per_rank is None else self._per_rank.muted():
            yield
        for name in sorted(host.asked & _PROGRESS):
            window.note(f"the step reads `trainer.{name}`")
        if host.take_logger_use():
            window.note("the step writes to a logger or a file")

    def _judge(self, window: Window, jobs: list[Job], changes: list[Change], steps: list[_Step]) -> bool:
        """On all ranks together: learn what steps change, and whether these may stand."""
        learned, ahead, changed = self._learned, window.volatile is not None, window.changed(changes)
        for failure in (job.watcher.failure for job in jobs if job.watcher and job.watcher.failure):
            window.note(failure)
        if ahead:
            window.check(changed)
        own = window.problem, window.irreversible, sorted(changed)
        problems, irreversible, names = zip(*self._transport.all_gather(own), strict=True)
        problem = next(filter(None, problems), None)
        stands = problem is None or not ahead
        learned.learn(set().union(*names), _MOST_SETBACKS if any(irreversible) else not stands)
        if problem is not None:
            logger.debug("`%s` cannot run ahead of Lightning's loop, because %s.", self._name, problem)
        for step in steps:
            step.done = stands
        return stands


def _restore(snapshot: Snapshot) -> None:
    if lost := snapshot.restore():
        raise UnsupportedError(
            f"An evaluation step changes {lost} in place, as earlier ones did not, and batches that ran ahead cannot "
            "be taken back. Define a hook such as `on_validation_batch_end`, so that batches run one at a time."
        )


def _without_output(method: Callable[..., Any], *arguments: Any) -> None:
    method(*arguments)
