"""Trying a few rows whole and in parts, before any update, to decide whether batches may be cut.

1. The whole rows and then some of them are surveyed. Their shapes show where the rows are in each tensor.
2. The parts are traced, as real micro-batches will be.
3. Each call's results, the gradients, the reports and the state left behind are compared with the whole rows'.
4. A dry run with as many rows as the batch has must take the same path.
"""

from __future__ import annotations

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from lightning_pp.microbatch import comparison
from lightning_pp.microbatch.batch import CutBatch, Logged, Observed, Rules, loss_problem
from lightning_pp.microbatch.calls import Address
from lightning_pp.microbatch.cutter import Cutter, tensors
from lightning_pp.microbatch.dry_run import DryRun
from lightning_pp.microbatch.laboratory import Laboratory, Note
from lightning_pp.microbatch.metrics import MetricGuard
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.microbatch.survey import RowCost, Survey, drops_a_dimension, find_facts
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.utils import rng
from lightning_pp.utils.grad_hooks import is_hooked
from lightning_pp.utils.loss import loss_of
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.torch_compat import grad_hooks_of, version_of

_T = TypeVar("_T")
Notes = dict[Address, set[Note]]

GRADIENT_HOOK = "a parameter has a hook, which would see one micro-batch's gradient at a time"
HOST_DRAWS = "the step draws from Python's or NumPy's generator, which it would do for each micro-batch"

_SEED = 0x7121A1
# For full and for half precision: the relative differences that rounding explains, in a value and in the gradient.
_VALUE_TOLERANCE = {False: 2e-4, True: 4e-2}
_GRADIENT_TOLERANCE = {False: 1e-3, True: 6e-2}


class Host(Protocol):
    """Runs the user's step on this rank, alone or as part of a pipeline."""

    device: torch.device
    has_pipeline: bool
    leads: bool  # It is the first rank of its pipeline.

    def snapshot(self, *, thorough: bool) -> Snapshot: ...
    def parameters(self) -> list[Tensor]: ...
    def current(self) -> Watcher | None: ...
    def gather(self, value: _T) -> list[_T]: ...
    def take_logger_use(self) -> bool: ...
    def prepare(self) -> None: ...
    def rehearsing(self) -> contextlib.AbstractContextManager[None]: ...

    def forward(self, watcher: Watcher, step: Callable[[], Any]) -> tuple[Any, Callable[[float], None]]:
        """The output, and its backward pass, which takes the loss's factor."""


class Verdict(NamedTuple):
    """The trial's result, which is the same on all ranks.

    Attributes:
        reason: Why cutting changes the result, or may. None if it does not.
        rules: None if the step could not be tried.
        difference: By how much cutting changed the gradient of the trial's rows, relative to its norm.
        sets_up: The step made a list that was not there, which later steps may only add to.
        growing: The lists outside the module and its callbacks to which the step adds.
        cost: That of this rank's rows. It alone differs between ranks.
    """

    reason: str | None = None
    rules: Rules | None = None
    difference: float | None = None
    used_logger: bool = False
    sets_up: bool = False
    growing: Sequence[str] = ()
    cost: RowCost = RowCost(0.0, 0)


class _Reference(NamedTuple):
    """A run of the rows without cutting them."""

    survey: Survey
    observed: Observed
    gradients: comparison.Sketch
    samples: comparison.Sampled
    edits_batch: bool


class _Traits(NamedTuple):
    """One rank's findings about the whole rows."""

    half: bool
    edits_batch: bool
    sets_up: bool


class _Objections(NamedTuple):
    failure: str | None
    reasons: list[str]


class _Refuted(Exception):
    """Raised on all ranks together."""


class _TooFewRows(_Refuted):
    pass


@dataclass(eq=False)
class Trial:
    """With `insist`, batches will be cut whatever comes out, so the trial goes on to measure the difference.

    `step` is the user's step, which leaves the values of its log calls in its first argument.
    """

    host: Host
    step: Callable[[Logged, Any], Any]
    batch: Any
    cutter: Cutter
    earlier: Rules | None
    weight: Callable[[Any], Any] | None
    insist: bool
    traced: bool

    @phase(Phase.TRIAL)
    def decide(self, order: Sequence[int], rows: int, nudged: Collection[Address]) -> Verdict:
        """Try the first `rows` of the batch's rows in this `order`. `nudged` is as in `Laboratory`."""
        host, self._nudged = self.host, nudged
        self._reasons: list[str] = []
        host.prepare()
        self._snapshot = host.snapshot(thorough=True)
        host.take_logger_use()
        try:
            if name := self._snapshot.iterator:
                self._reasons.append(
                    f"{name} is an iterator or an open file, whose state a trial of the step could not restore"
                )
            self._agree(stop=True)
            if any(map(is_hooked, host.parameters())):
                self._reasons.append(GRADIENT_HOOK)
            self._agree(stop=not self.insist)
            with self._quietly():
                try:
                    verdict = self._compare([order[row % len(order)] for row in range(rows)], 1)
                except _TooFewRows:
                    if max(host.gather(len(order))) < 4:
                        raise
                    self._reasons = []
                    verdict = self._compare([order[row % len(order)] for row in range(5)], 2)
        except _Refuted as refuted:
            verdict = Verdict(str(refuted))
        return verdict._replace(used_logger=any(host.gather(host.take_logger_use())))

    def _agree(self, *, stop: bool, failure: str | None = None) -> str | None:
        """Give all ranks the same reasons, and with `stop` end the trial if there is one. Returns any `failure`."""
        found = self.host.gather(_Objections(failure, self._reasons))
        self._reasons = list(dict.fromkeys(reason for each in found for reason in each.reasons))
        if self._reasons and stop:
            raise _Refuted(self._reasons[0])
        return next((each.failure for each in found if each.failure), None)

    def _compare(self, rows: list[int], least: int) -> Verdict:
        """`least` is the number of rows of the second survey, and then the fewest that a micro-batch may have."""
        host, whole = self.host, self._survey(rows, None)
        changes, laboratory = whole.observed.changes, whole.survey.laboratory
        sets_up = any((c.old is MISSING or c.old is None) and isinstance(c.new, list) for c in changes if not c.grown)
        found = host.gather(_Traits(laboratory.half, whole.edits_batch, sets_up))
        traits = _Traits(*map(any, zip(*found, strict=True)))
        rules = Rules(
            facts=None,
            lenient=self.insist,
            assigned={change.identity: change.location.container for change in changes if change.key is not MISSING},
            edits_batch=traits.edits_batch,
            least_rows=least,
            tolerance=_VALUE_TOLERANCE[traits.half],
        )
        notes: Notes = {}
        probe = self._probe(rows[:least], whole.survey, notes) if self.traced else None

        def learned() -> Rules:
            return replace(rules, facts=None if probe is None else find_facts(whole.survey, probe, notes))

        gradients, straight = self._run_parts(rows, learned(), whole, notes, traits.half)
        rules = learned()
        if any(Note.PLAIN in each for each in notes.values()):  # The parts will not run as they just did.
            gradients, straight = self._run_parts(rows, rules, whole, {}, traits.half)
        difference = self._relative_distance(gradients, whole.gradients)
        self._agree(stop=False)
        if probe is not None and host.has_pipeline and not self._reasons:
            self._try_size(whole.survey, probe, rows)
        if not self._reasons and not difference <= _GRADIENT_TOLERANCE[traits.half]:
            self._reasons.append("the gradients of a few rows differ when they are cut")

        if self.earlier is not None:
            rules, straight = rules.including(self.earlier), straight and self.earlier.straight
        rules = replace(rules, straight=all(host.gather(straight)))
        rules.watched.update(*host.gather(list(rules.watched)))
        reason, growing = next(iter(self._reasons), None), [change.name for change in changes if change.grows_global]
        usable = rules if self.insist or reason is None else None
        return Verdict(
            reason, usable, difference, sets_up=traits.sets_up, growing=growing, cost=whole.survey.row_cost()
        )

    def _probe(self, rows: list[int], survey: Survey, notes: Notes) -> Survey:
        """The second survey, on fewer rows."""
        self._share(notes, survey.laboratory.notes)
        probe = self._survey(rows, survey).survey
        if len(rows) == 1 and any(self.host.gather(drops_a_dimension(survey, probe))):
            raise _TooFewRows("a tensor has fewer dimensions when there is one row, as after `squeeze()`")
        return probe

    def _relative_distance(self, gradients: comparison.Sketch, expected: comparison.Sketch) -> float:
        squares = self.host.gather(gradients.distance_from(expected))
        distance = math.sqrt(math.fsum(each.difference for each in squares))
        norm = math.sqrt(math.fsum(each.expected for each in squares))
        return distance / norm if norm else math.inf if distance else 0.0

    def _run_parts(
        self, rows: list[int], rules: Rules, reference: _Reference, notes: Notes, half: bool
    ) -> tuple[comparison.Sketch, bool]:
        """Adds what it finds to the reasons, `rules` and `notes`. Returns the gradients and `Rules.straight`."""
        host, whole, gradients = self.host, reference.observed, comparison.Sketch(self.host.parameters)
        with self._undone() as laboratory:
            batch = self.cutter.take(self.batch, rows)
            cut = CutBatch(batch, self.cutter, 2, rules, self.weight, laboratory=laboratory)
            logged: list[Logged] = [{} for _ in cut.parts]
            samples, outputs = [], []
            with self._metrics.intercepted():
                for index, tracer in enumerate(cut.tracers):
                    samples.append(laboratory.start_sampling())
                    step = partial(cut.run, index, partial(self.step, logged[index]))
                    outputs.append(self._pass(tracer, step, cut.weights[index], gradients, small=min(cut.sizes) == 1))
            problems = [cut.gradient_problem()]
            if self.traced:
                differing = comparison.differing(cut.tracers, samples, reference.samples, cut.weights, rules.tolerance)
                self._share(notes, comparison.blame(cut.tracers, set().union(*host.gather(list(differing))), half))
                losses = [(tracer, loss_of(output)) for tracer, output in zip(cut.tracers, outputs, strict=True)]
                nodes = [tracer.label(loss) for tracer, loss in losses if isinstance(loss, Tensor)]
                if self.insist:
                    self._share(notes, comparison.half_rewritten(cut.tracers, filter(None, nodes)))
                comparison.relabel(cut.tracers, notes, rules.watched)
                problems += map(loss_problem, nodes)
                self._metrics.take_back()
                problems += [cut.repeat_metric_calls(whole), cut.merger.wrong_branch()]
            problems.append(cut.merge_state(self._snapshot.changes(), whole, write=not self.insist))
            cut.merge_reports(outputs, logged, whole)
            plain = all(tracer.straight for tracer in cut.tracers) and not any(c.location.owned for c in whole.changes)
            cut.close()
        self._reasons += filter(None, problems)
        return gradients, self.traced and plain

    def _try_size(self, survey: Survey, probe: Survey, rows: list[int]) -> None:
        def deviation(chosen: list[int]) -> str | None:
            dry = DryRun(survey, probe, len(chosen))
            with self._undone(), self._metrics.intercepted():
                step = partial(self.step, {}, self.cutter.take(self.batch, chosen))
                self.host.forward(dry, partial(dry.run, step) if self.host.leads else lambda: None)
            return dry.deviation

        # The trial's own rows are repeated, so that nothing but their number differs.
        size = self.cutter.rows(self.batch)
        found = deviation([rows[row % len(rows)] for row in range(size)])
        if any(self.host.gather(found)):  # The fake values may be the cause, and then the trial's rows deviate too.
            if not deviation(rows) and found:
                self._reasons.append(f"with {size} rows, unlike with {len(rows)}, {found}")
            self._agree(stop=False)

    def _share(self, notes: Notes, own: Notes) -> None:
        """Add all ranks' `own` notes to `notes`."""
        for found in self.host.gather([(address, int(note)) for address, each in own.items() for note in each]):
            for address, note in found:
                notes.setdefault(address, set()).add(Note(note))

    def _survey(self, rows: list[int], leader: Survey | None) -> _Reference:
        """Only a run without a `leader` is sampled and has a backward pass."""
        logged: Logged = {}
        with self._undone() as laboratory:
            samples = {} if leader else laboratory.start_sampling()
            batch = self.cutter.take(self.batch, rows)
            leaves = partial(self.cutter.leaves, batch, self.batch, self.batch)
            with_rows = [leaf for leaf, whole in leaves() if whole is not None]
            survey = Survey(len(rows), with_rows, laboratory, leader, followed=self.traced)
            gradients = comparison.Sketch(self.host.parameters)
            with self._metrics.intercepted():
                step = partial(survey.run, partial(self.step, logged, batch))
                output = self._pass(survey, step, 0.0 if leader else 1.0, gradients, small=len(rows) == 1)
            observed = Observed(output, logged, survey.metric_calls, self._snapshot.changes())
            edits = any(version_of(leaf) for leaf, _ in leaves())
        return _Reference(survey, observed, gradients, samples, edits)

    def _pass(
        self, watcher: Watcher, step: Callable[[], Any], weight: float, gradients: comparison.Sketch, *, small: bool
    ) -> Any:
        host, laboratory = self.host, watcher.laboratory
        assert laboratory is not None
        torch.default_generator.manual_seed(_SEED)
        before = rng.host_state()
        output, backward = host.forward(watcher, step)
        if laboratory.written:
            self._reasons.append(laboratory.written)
        if rng.host_state() != before:
            self._reasons.append(HOST_DRAWS)
        if torch.initial_seed() != _SEED:
            self._reasons.append("the step seeds torch's generator, so each part would get the same draws")
        if failure := self._agree(stop=not self.insist, failure=watcher.failure):
            raise (_TooFewRows if small else _Refuted)(f"on a few rows, {failure}" if "raises" in failure else failure)
        if weight:
            # A checkpoint draws again in the backward pass.
            with gradients.taking(), laboratory if laboratory.drew else contextlib.nullcontext():
                backward(weight)
        return output

    @contextlib.contextmanager
    def _undone(self) -> Iterator[Laboratory]:
        host, snapshot = self.host, self._snapshot
        laboratory = Laboratory(snapshot.tensors, self._nudged, strict=not self.insist)
        self._metrics = MetricGuard(snapshot.metrics, host.current)
        states = rng.host_state(), rng.torch_states(host.device)

        def undo() -> None:
            self._metrics.take_back()
            laboratory.close()
            snapshot.restore()
            rng.set_host_state(states[0])
            rng.set_torch_states(states[1], host.device)

        try:
            yield laboratory
        except _Refuted:  # Any other exception ends the run, so the state is left as it is for debugging.
            undo()
            raise
        undo()

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """The trial prints nothing, and calls no parameter's hooks."""
        with contextlib.ExitStack() as stack:
            for parameter in self.host.parameters():
                for hooks in filter(None, grad_hooks_of(parameter)):
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.host.rehearsing())
            yield


def telling_rows(batch: Any, rows: int) -> list[int]:
    """The rows, with the one that has most padding first, and the one that has least next."""
    scores = torch.zeros(rows, device="cpu")
    for tensor in tensors(batch):
        if tensor.ndim and len(tensor) == rows and tensor.numel() and tensor.layout is torch.strided:
            lines = tensor.detach().reshape(rows, -1)
            padding = lines == 0 if lines.is_floating_point() or lines.is_complex() else lines == lines.min()
            scores += padding.float().mean(1).cpu()
    order = scores.argsort(descending=True, stable=True).tolist()
    return [order[0], *reversed(order[1:])]
