"""Whether training batches are cut, and keeping that decision true from batch to batch.

A trial decides. Each batch that is cut is then checked against what the trial saw. One that went another way is taken
back on all ranks, and after a new trial it runs again, cut or whole.
"""

from __future__ import annotations

import contextlib
import copy
import enum
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_pp.engine.engine import BatchSettings
from lightning_pp.errors import UnsupportedError
from lightning_pp.microbatch.batch import Rules, report_name
from lightning_pp.microbatch.calls import Address
from lightning_pp.microbatch.cutter import Cutter, UncuttableError
from lightning_pp.microbatch.reports import Way
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.microbatch.trial import GRADIENT_HOOK, HOST_DRAWS, Trial, Verdict, telling_rows
from lightning_pp.partition.blocks import ModelBlocks, is_compiled
from lightning_pp.strategy import summary
from lightning_pp.strategy.attempt import Batch, CutAttempt
from lightning_pp.strategy.batch_parts import BatchParts
from lightning_pp.strategy.host import StepHost
from lightning_pp.utils import rng
from lightning_pp.utils.grad_hooks import is_hooked
from lightning_pp.utils.profiling import logger
from lightning_pp.utils.torch_compat import DisableTorchFunctionSubclass

_T = TypeVar("_T")

# A batch that is taken back costs a few steps. That may happen this often, and once more in every so many batches.
_FREE_SETBACKS, _BATCHES_PER_SETBACK = 8, 50
_LOGGER = "the step itself writes to a logger or a file"
_MOST_MISSES = 1  # Batches in a row that may end up whole.


class CuttingPhase(enum.Enum):
    UNTRIED = enum.auto()  # The next batch with two rows has a trial.
    CUTTING = enum.auto()  # A batch may still be taken back and run whole.
    WHOLE = enum.auto()  # For the rest of the run.


class _Rows(NamedTuple):
    """One rank's batch before a trial."""

    uncuttable: str | None  # The reason.
    total: int
    largest_part: int


class _Vote(NamedTuple):
    """One rank's view of a batch that some rank has a problem with, or all of them combined."""

    problem: str | None
    odd_rows: list[int]  # Those that a new trial should have.
    had_backward: bool
    used_logger: bool
    unweighed: bool  # The rules did not cover it. Only then is a cut that the user has asked for run again.


class Patience:
    """How often batches may be taken back, or end up whole, before all stay whole."""

    def __init__(self) -> None:
        self.misses = self._batches = self._setbacks = 0

    @property
    def allows_setback(self) -> bool:
        return self._setbacks < _FREE_SETBACKS + self._batches // _BATCHES_PER_SETBACK

    def count_batch(self) -> None:
        self._batches += 1

    def count_setback(self) -> None:
        self._setbacks += 1

    def note_success(self) -> None:
        self.misses = 0

    def gives_up(self) -> bool:
        """After a batch that ends up whole."""
        self.misses += 1
        return self.misses > _MOST_MISSES or not self.allows_setback


class Cutting:
    """Runs training batches in micro-batches for as long as it may.

    Attributes:
        verdict: The last trial's.
        whole: Why batches stay whole from here on.
        inexact: Why the cut that the options ask for may change the result.
        most_parts: The most micro-batches that a batch has had.
    """

    def __init__(self, host: StepHost) -> None:
        self.verdict, self._phase = Verdict(), CuttingPhase.UNTRIED
        self.whole: str | None = None
        self.inexact: str | None = None
        self.most_parts = 1
        self._host = host
        self._engine, self._model, self._options = host.engine, host.engine.model, host.engine.model.options
        self.asked_for = self._options.num_microbatches != "auto" or self._options.microbatch_weight is not None
        self._cutter = Cutter()
        self._parts = BatchParts(self._model, self._cutter)
        self._snapshot: Snapshot | None = None
        self._block_settings = _settings_of_blocks(self._model.model_blocks)
        self._patience = Patience()
        self._objection: str | None = None  # A manual step's, to this batch.
        self._nudged: set[Address] = set()
        self._warned: set[object] = set()

    @property
    def growing(self) -> list[str]:
        """The names of global lists that get an item from each micro-batch."""
        return list(self.verdict.growing) if self._phase is CuttingPhase.CUTTING else []

    @property
    def undecided(self) -> bool:
        """The last batch was whole, and the next one may be cut."""
        return self._patience.misses > 0 and self._phase is not CuttingPhase.WHOLE

    @property
    def exact(self) -> bool:
        return self.inexact is None

    def train(self, work: Sequence[Batch], count: int, settings: BatchSettings) -> bool:
        """Run `work`, with each batch in up to `count` parts. Returns False, with nothing done, if it stays whole."""
        if count == 1 or self._phase is CuttingPhase.WHOLE:
            return False
        self._patience.count_batch()
        self._objection = None
        if self._phase is CuttingPhase.UNTRIED and not self._hold_trial(work[0], count):
            return False
        setback = None
        for last_chance in (False, True):
            if self._phase is not CuttingPhase.CUTTING or (self.verdict.used_logger and not self.asked_for):
                break
            if self._objection:  # The trial's.
                break
            if (setback := self._train_cut(work, count, settings, last_chance)) is None:
                self._patience.note_success()
                self.most_parts = max(self.most_parts, *(batch.parts for batch in work))
                return True
            if not last_chance:
                self._patience.count_setback()
            if last_chance or setback.used_logger or self._objection:
                break
            self._hold_trial(work[0], count, setback.odd_rows)
        self.verdict = self.verdict._replace(used_logger=False)
        if self._patience.gives_up() and self._phase is not CuttingPhase.WHOLE:
            self._stay_whole(self._objection or (setback and setback.problem) or _LOGGER)
        return False

    def _stay_whole(self, reason: str) -> None:
        self._phase, self.whole, self._snapshot = CuttingPhase.WHOLE, reason, None
        logger.debug("Batches stay whole, because %s.", reason)
        if self._engine.watched_blocks:
            self._engine.watch_blocks(frozenset())

    def _hold_trial(self, batch: Batch, count: int, first_rows: Sequence[int] = ()) -> bool:
        """On all ranks together. Returns False if no replica's batch has two rows."""
        own = self._count_rows(batch, count)
        found = self._host.gather(own)
        if problem := next((each.uncuttable for each in found if each.uncuttable), None):
            self.verdict = Verdict(problem)
            self._stay_whole(problem)
            return True
        if max(each.total for each in found) < 2:
            return False
        # The trial must not hold more activations than a real step, which has at least two micro-batches under way.
        size = 2 if max(each.largest_part for each in found) == 1 else 3
        order = list(dict.fromkeys([*first_rows[: size - 1], *telling_rows(batch.value, own.total)]))
        self._try(batch, order, size)
        if self._phase is CuttingPhase.CUTTING and not self.asked_for and not self._objection:
            self._parts.learn(batch.value, self._of_this_pipeline(self._host.gather(self.verdict.cost))[0])
            if size == 2 and self._host.any_rank(self._count_rows(batch, count).largest_part > 1):
                self._try(batch, order, 3)
        return True

    def _try(self, batch: Batch, order: list[int], rows: int) -> None:
        verdict = self._new_trial(batch).decide(order, rows, self._nudged)
        self._objection = next(filter(None, self._host.gather(self._host.objection())), None)
        if not self._objection:
            self._adopt(verdict)

    def _of_this_pipeline(self, gathered: list[_T]) -> list[_T]:
        mesh = self._model.mesh
        return gathered[mesh.replica * mesh.pipeline_size :][: mesh.pipeline_size]

    def _paying(self, batch: Batch, most: int) -> int:
        return most if self.asked_for else self._parts.count(batch.value, most)

    def _count_rows(self, batch: Batch, count: int) -> _Rows:
        try:
            sizes = self._cutter.cut(batch.value, self._paying(batch, count))[1]
        except UncuttableError as error:
            if self._options.num_microbatches != "auto":
                raise
            return _Rows(f"the batch cannot be cut: {error.reason}", 0, 0)
        return _Rows(None, sum(sizes), max(sizes))

    def _new_trial(self, batch: Batch) -> Trial:
        host, weight, earlier = self._host, self._options.microbatch_weight, self.verdict.rules
        compiled = not host.has_pipeline and any(is_compiled(m) for _, m in self._model.model_blocks.shells)
        step, traced = partial(host.trial_step, batch.arguments), weight is None and not compiled
        cutter = copy.deepcopy(self._cutter)  # So that it does not learn about the batch's lists from the trial's rows.
        return Trial(host, step, batch.value, cutter, earlier, weight, insist=self.asked_for, traced=traced)

    def _adopt(self, verdict: Verdict) -> None:
        logger.debug("The trial finds that %s.", verdict.reason or "cutting batches does not change the result")
        self.verdict, self._phase, self._snapshot = verdict, CuttingPhase.CUTTING, None
        if not verdict.reason or self.asked_for:
            if verdict.reason:
                self._note_difference(verdict.reason, verdict.difference)
            self._engine.watch_blocks(frozenset(verdict.rules.watched if verdict.rules else ()))
        elif (
            verdict.sets_up and not self._patience.misses
        ):  # The next batch will find the set-up done, so it is tried too.
            self.verdict, self._phase = Verdict(), CuttingPhase.UNTRIED
        else:
            self._stay_whole(verdict.reason)

    def _note_difference(self, reason: str, difference: float | None) -> None:
        self.inexact = self.inexact or reason
        self._warn_once("difference", summary.cutting_warning(self._options, reason, difference))

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            rank_zero_warn(message)

    def _train_cut(self, work: Sequence[Batch], count: int, settings: BatchSettings, last_chance: bool) -> _Vote | None:
        """Returns the ranks' vote if the batches were taken back."""
        host, rules = self._host, self.verdict.rules or Rules(None, lenient=True)
        if not self.exact and (session := self._engine.runtime.session) and not session.local.may_carry_numbers:
            session.local.distrust_numbers()
            self._engine.watch_blocks(self._engine.watched_blocks)  # So that the step is profiled again.
        traced, may_retry = rules.facts is not None, not last_chance and self._patience.allows_setback
        guarded = traced and self.exact and (may_retry or not self.asked_for)
        switched = self._refresh(rules, guarded) if traced else None
        snapshot = self._snapshot if traced else None
        attempt = CutAttempt(work, settings, host, snapshot, self._paying(work[0], count), rules, self._cutter, guarded)
        with contextlib.closing(attempt):
            attempt.run()
            switched = self._engine.runtime.note_disorder() or switched
            if (objection := host.objection()) and not guarded:
                raise UnsupportedError(
                    f"This batch has to stay whole, because {objection}. That did not show in the first step, and the "
                    "cut could not be taken back. Leave out `microbatch_weight`, and `num_microbatches` or set it to 1."
                )
            problem = objection or attempt.finish() or switched
            if used_logger := host.take_logger_use():
                problem = _LOGGER
            elif attempt.cuts and guarded and rng.host_state() != attempt.before.host_state:
                problem = HOST_DRAWS
            surprises = [path for cut in attempt.cuts for path in cut.merger.surprises] if guarded and may_retry else []
            problem = problem or (f"{report_name(surprises[0])} was not seen in the trial" if surprises else None)
            if traced and host.any_rank(problem is not None):
                vote = self._vote(attempt, problem, used_logger, unweighed=bool(surprises or switched or objection))
                self._objection = next(filter(None, host.gather(objection)), None)
                assert vote.problem is not None
                if guarded and (vote.unweighed or not self.asked_for):
                    attempt.take_back(vote.problem, had_backward=vote.had_backward)
                    self._nudged |= attempt.totals_read()
                    return vote
                self._engine.runtime.keep_batch()
                if self.exact:
                    self._note_difference(vote.problem, None)
                elif vote.unweighed and self._patience.allows_setback:
                    self._patience.count_setback()
                    self._hold_trial(work[0], count, vote.odd_rows)
            else:
                self._engine.runtime.keep_batch()
            self._note_unmerged_reports(attempt, rules)
        return None

    def _vote(self, attempt: CutAttempt, problem: str | None, used_logger: bool, *, unweighed: bool) -> _Vote:
        unweighed = unweighed or attempt.is_novel() or attempt.has_forfeited()
        votes = self._host.gather(_Vote(problem, attempt.odd_rows(), attempt.had_backward(), used_logger, unweighed))
        return _Vote(
            problem=next(vote.problem for vote in votes if vote.problem),
            odd_rows=next(filter(None, (vote.odd_rows for vote in self._of_this_pipeline(votes))), []),
            had_backward=any(vote.had_backward for vote in votes),
            used_logger=any(vote.used_logger for vote in votes),
            unweighed=any(vote.unweighed for vote in votes),
        )

    def _note_unmerged_reports(self, attempt: CutAttempt, rules: Rules) -> None:
        for path in (path for cut in attempt.cuts for path in cut.merger.failures):
            rules.ways[path] = Way.NONE
            if self.exact:
                self._warn_once(path[:2], summary.report_warning(report_name(path)))

    def _refresh(self, rules: Rules, guarded: bool) -> str | None:
        """Note the state before a batch. Returns what has changed inside the blocks, where the tracer does not look."""
        if self._snapshot is None:
            self._snapshot = self._host.snapshot(thorough=False)
            return None
        if not guarded:
            return None
        watched, switched = rules.watched, None
        for change in self._snapshot.refresh():
            blocks = self._block_settings.get(id(change.location.container), (None, frozenset()))[1] - watched
            replaced = isinstance(change.new, Tensor) and isinstance(change.old, Tensor)
            if replaced or change.identity in rules.assigned:  # The step itself sets those.
                continue
            if blocks and type(change.new) in (int, float):  # A branch on it could come at any value.
                watched |= blocks
            if (blocks and not change.grown) or (not change.location.owned and type(change.new) in (bool, str)):
                switched = f"{change.name} is changed between batches"
        if switched:
            return switched
        with DisableTorchFunctionSubclass():  # Or it would wait for weights that are still being gathered.
            hooked = any(map(is_hooked, self._host.parameters()))
        return GRADIENT_HOOK if hooked else None


def _settings_of_blocks(model_blocks: ModelBlocks) -> dict[int, tuple[dict[str, Any], frozenset[int]]]:
    """By `id`, the attributes of the modules in blocks and of the objects that these hold, with the blocks."""
    found: dict[int, tuple[dict[str, Any], frozenset[int]]] = {}
    for index, (_, block) in enumerate(model_blocks.blocks):
        own = frozenset({index})
        for fields in map(vars, block.modules()):
            # Asking a module's many tables of hooks for their attributes would give each a dict.
            values = (value for value in fields.values() if not callable(value) and type(value) is not OrderedDict)
            held = (getattr(value, "__dict__", value) for value in values)
            for settings in (fields, *(value for value in held if type(value) is dict)):
                found[id(settings)] = settings, own | found[id(settings)][1] if id(settings) in found else own
    return found
