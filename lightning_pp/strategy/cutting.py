"""Whether training batches are cut, and keeping that decision true from batch to batch.

A trial decides. Each batch that is cut is then checked against what the trial saw. One that went another way is taken
back on all ranks, and after a new trial it runs again, cut or whole.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_pp.engine.engine import BatchSettings
from lightning_pp.microbatch.batch import Rules, report_name
from lightning_pp.microbatch.calls import Address
from lightning_pp.microbatch.cutter import Cutter, UncuttableError
from lightning_pp.microbatch.reports import Way
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.microbatch.trial import GRADIENT_HOOK, HOST_DRAWS, Trial, Verdict, telling_rows
from lightning_pp.partition.blocks import ModelBlocks, is_compiled
from lightning_pp.strategy import summary
from lightning_pp.strategy.attempt import Attempt, Batch, take_back
from lightning_pp.strategy.host import StepHost
from lightning_pp.utils import rng
from lightning_pp.utils.grad_hooks import is_hooked
from lightning_pp.utils.profiling import logger
from lightning_pp.utils.torch_compat import DisableTorchFunctionSubclass

# A batch that is taken back costs a few steps. That may happen this often, and once more in every so many batches.
_FREE_SETBACKS, _BATCHES_PER_SETBACK = 8, 50
_LOGGER = "the step itself writes to a logger or a file"
_MOST_MISSES = 1  # Batches in a row that may end up whole.


class _Setback(NamedTuple):
    reason: str
    rows: list[int]  # Those that a new trial should have.
    needs_trial: bool


class Cutting:
    """
    Attributes:
        verdict: The last trial's. None until a batch has had two rows.
        whole: Why batches stay whole from here on.
        inexact: Why the cut that the options ask for may change the result.
        most_parts: That a batch has had.
    """

    def __init__(self, host: StepHost) -> None:
        self.verdict: Verdict | None = None
        self.whole: str | None = None
        self.inexact: str | None = None
        self.most_parts = 1
        self.host = host
        self._engine, self._model, self._options = host.engine, host.engine.model, host.engine.model.options
        self.asked_for = self._options.num_microbatches != "auto" or self._options.microbatch_weight is not None
        self._cutter = Cutter()
        self._snapshot: Snapshot | None = None
        self._block_settings = _settings_of_blocks(self._model.model_blocks)
        self._batches = self._setbacks = self._misses = 0
        self._nudged: set[Address] = set()
        self._warned: set[Any] = set()

    @property
    def growing(self) -> list[str]:
        """The names of global lists that get an item from each micro-batch."""
        return self.verdict.growing if self.verdict is not None and self.whole is None else []

    @property
    def undecided(self) -> bool:
        """The last batch was whole, and the next one may be cut."""
        return self._misses > 0 and self.whole is None

    @property
    def exact(self) -> bool:
        return self.inexact is None

    def train(self, work: Sequence[Batch], count: int, settings: BatchSettings) -> bool:
        """Run `work`, with each batch in up to `count` parts. Returns False, with nothing done, if it stays whole."""
        if count == 1 or self.whole:
            return False
        self._batches += 1
        if self.verdict is None and not self._try(work[0], count):
            return False
        setback = None
        for last_chance in (False, True):
            if self.whole or self.verdict is None or (self.verdict.used_logger and not self.asked_for):
                break
            if (setback := self._train_cut(work, count, settings, last_chance)) is None:
                self._misses, self.most_parts = 0, max(self.most_parts, *(batch.parts for batch in work))
                return True
            self._setbacks += not last_chance
            if last_chance or not setback.needs_trial:
                break
            self._try(work[0], count, setback.rows)
        if self.verdict is not None:
            self.verdict.used_logger = False
        self._misses += 1
        if not self.whole and (self._misses > _MOST_MISSES or not self._can_afford_setbacks()):
            self._stay_whole(setback.reason if setback else _LOGGER)
        return False

    def _can_afford_setbacks(self) -> bool:
        return self._setbacks < _FREE_SETBACKS + self._batches // _BATCHES_PER_SETBACK

    def _stay_whole(self, reason: str) -> None:
        self.whole, self._snapshot = reason, None
        logger.debug("Batches stay whole, because %s.", reason)
        if self._engine.watched_blocks:
            self._engine.watch_blocks(frozenset())

    def _try(self, batch: Batch, count: int, first_rows: Sequence[int] = ()) -> bool:
        """Hold a trial on all ranks. Returns False if no replica's batch has two rows."""
        problem = None
        try:
            sizes = self._cutter.cut(batch.value, count)[1]
        except UncuttableError as error:
            if self._options.num_microbatches != "auto":
                raise
            sizes, problem = [2], f"the batch cannot be cut: {error.reason}"
        found = self.host.gather((problem, sum(sizes), max(sizes)))
        if problem := next((each[0] for each in found if each[0]), None):
            self.verdict = Verdict(problem)
            self._stay_whole(problem)
            return True
        if max(each[1] for each in found) < 2:
            return False

        self.host.arguments, options = batch.arguments, self._options
        compiled = not self.host.has_pipeline and any(is_compiled(m) for _, m in self._model.model_blocks.shells)
        earlier = self.verdict.rules if self.verdict else None
        traced = options.microbatch_weight is None and not compiled
        trial = Trial(
            self.host,
            batch.value,
            self._cutter,
            earlier,
            options.microbatch_weight,
            insist=self.asked_for,
            traced=traced,
        )
        # The trial must not hold more activations than a real step, which has at least two micro-batches under way.
        size = 2 if max(each[2] for each in found) == 1 else 3
        order = list(dict.fromkeys([*first_rows[: size - 1], *telling_rows(batch.value, sum(sizes))]))
        self.verdict = verdict = trial.decide(order, size, self._nudged)
        self._snapshot = None
        if verdict.reason and not self.asked_for:
            if verdict.sets_up and not self._misses:
                self.verdict = None  # The next batch will find it done.
            else:
                self._stay_whole(verdict.reason)
            return True
        if verdict.reason:
            self._note_difference(verdict.reason, verdict.difference)
        self._engine.watch_blocks(frozenset(verdict.rules.watched if verdict.rules else ()))
        return True

    def _note_difference(self, reason: str, difference: float | None) -> None:
        self.inexact = self.inexact or reason
        self._warn_once("difference", summary.cutting_warning(self._options, reason, difference))

    def _warn_once(self, key: Any, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            rank_zero_warn(message)

    def _train_cut(
        self, work: Sequence[Batch], count: int, settings: BatchSettings, last_chance: bool
    ) -> _Setback | None:
        """If this returns a setback, nothing of the batches is left."""
        assert self.verdict is not None
        rules = self.verdict.rules or Rules(None, lenient=True)
        traced = rules.facts is not None
        guarded = traced and self.exact and not (self.asked_for and (last_chance or not self._can_afford_setbacks()))
        switched = self._refresh(guarded) if traced else None
        before = self._engine.save_point()
        start = partial(Attempt, work, count, rules, self._cutter, self.host, self._snapshot, settings, guarded=guarded)
        with contextlib.closing(start()) as attempt:
            attempt.run()
            problem = attempt.finish() or switched
            if attempt.cuts and guarded and rng.host_state() != before.host_state:
                problem = HOST_DRAWS
            used_logger, self.host.used_logger = self.host.used_logger, False
            problem = _LOGGER if used_logger else problem
            surprises = [path for cut in attempt.cuts for path in cut.merger.surprises]
            surprised = bool(surprises) and guarded and not last_chance and self._can_afford_setbacks()
            problem = problem or (f"{report_name(surprises[0])} was not seen in the trial" if surprised else None)

            if traced and self.host.any_rank(problem is not None):
                # What the user has asked to cut is only run again to weigh it properly.
                unweighed = attempt.is_novel() or attempt.has_forfeited() or surprised or bool(switched)
                found = self.host.gather((problem, attempt.odd_rows(), attempt.had_backward(), used_logger, unweighed))
                reason = next(each[0] for each in found if each[0])
                rows: list[int] = next((found[r][1] for r in self._model.mesh.pipeline_ranks if found[r][1]), [])
                backward, used_logger, unweighed = (any(each[at] for each in found) for at in (2, 3, 4))
                if guarded and (unweighed or not self.asked_for):
                    take_back(attempt, start if backward else None, self.host, before, reason)
                    self._nudged |= attempt.totals_read()
                    return _Setback(reason, rows, not used_logger)
                if self.exact:
                    self._note_difference(reason, None)
                elif unweighed and self._can_afford_setbacks():
                    self._setbacks += 1
                    self._try(work[0], count, rows)
            for path in (path for cut in attempt.cuts for path in cut.merger.failures):
                rules.ways[path] = Way.NONE
                if self.exact:
                    self._warn_once(path[:2], summary.report_warning(report_name(path)))
        return None

    def _refresh(self, guarded: bool) -> str | None:
        """Note the state before a batch. Returns what has changed inside the blocks, where the tracer does not look."""
        if self._snapshot is None:
            self._snapshot = self.host.snapshot(thorough=False)
            return None
        if not guarded:
            return None
        assert self.verdict is not None and self.verdict.rules is not None
        watched, switched = self.verdict.rules.watched, None
        for change in self._snapshot.refresh():
            blocks = self._block_settings.get(id(change.location.container), (None, set()))[1] - watched
            replaced = isinstance(change.new, Tensor) and isinstance(change.old, Tensor)
            if replaced or change.identity in self.verdict.rules.assigned:  # The step itself sets those.
                continue
            if blocks and type(change.new) in (int, float):  # A branch on it could come at any value.
                watched |= blocks
            if (blocks and not change.grown) or (not change.location.owned and type(change.new) in (bool, str)):
                switched = f"{change.name} is changed between batches"
        if switched:
            return switched
        with DisableTorchFunctionSubclass():  # Or it would wait for weights that are still being gathered.
            hooked = any(map(is_hooked, self.host.parameters()))
        return GRADIENT_HOOK if hooked else None


def _settings_of_blocks(model_blocks: ModelBlocks) -> dict[int, tuple[dict[str, Any], set[int]]]:
    """By `id`, the attributes of the modules in blocks and of the objects that these hold, with the blocks."""
    found: dict[int, tuple[dict[str, Any], set[int]]] = {}
    for index, (_, block) in enumerate(model_blocks.blocks):
        for fields in map(vars, block.modules()):
            held = (getattr(value, "__dict__", value) for value in fields.values() if not callable(value))
            for settings in (fields, *(value for value in held if type(value) is dict)):
                found.setdefault(id(settings), (settings, set()))[1].add(index)
    return found
