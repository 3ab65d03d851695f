"""One batch in micro-batches: a tracer for each, and in the end what the whole batch would have given."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.microbatch.cutter import Cutter, children, tensors, weigh
from lightning_pp.microbatch.graph import Role, Totals
from lightning_pp.microbatch.laboratory import Laboratory
from lightning_pp.microbatch.reports import Merger, Way
from lightning_pp.microbatch.side_effects import Change, put
from lightning_pp.microbatch.survey import Facts
from lightning_pp.microbatch.tracer import BatchTrace, Tracer
from lightning_pp.utils.loss import loss_of
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.trees import Path


@dataclass
class Rules:
    """What a trial has found out.

    Attributes:
        facts: None if steps are not traced, and micro-batches only have their weights.
        lenient: The user has asked for the cut, so rows count as rows even after something has mixed them.
        assigned: The attributes and entries that a step may set, by `Change.identity`, with their containers.
        least_rows: In a micro-batch.
        straight: Nothing in the step is rewritten or reads a value, so parts of one size all take the same path.
    """

    facts: Facts | None
    lenient: bool
    watched: set[int] = field(default_factory=set)
    ways: dict[Path, Way] = field(default_factory=dict)
    assigned: dict[tuple[int, Any], Any] = field(default_factory=dict)
    edits_batch: bool = False
    straight: bool = False
    least_rows: int = 1
    tolerance: float = 1e-4


class Observed(NamedTuple):
    """All that a step gave. `logged` has the values of its log calls, by name and count."""

    output: Any
    logged: dict[tuple[str, int], Any]
    metric_calls: list[tuple[Any, ...]]
    changes: list[Change]


class CutBatch:
    """With `tolerant`, a micro-batch that fails or goes a way of its own forfeits its backward pass."""

    def __init__(
        self,
        batch: Any,
        cutter: Cutter,
        count: int,
        rules: Rules,
        weight: Callable[[Any], Any] | None,
        *,
        tolerant: bool,
        laboratory: Laboratory | None = None,
    ) -> None:
        self.rules = rules
        self.parts, self.sizes = cutter.cut(batch, count)
        self.weights = weigh(self.parts, self.sizes, weight)
        self.forfeiting = False
        self._batch = batch
        self._original = copy.deepcopy(batch) if rules.edits_batch else batch
        self._assigned: list[dict[Any, Any]] = [{} for _ in self.parts]
        self._problems: list[str | None] = [None for _ in self.parts]
        self._signatures: list[int | None] = [None for _ in self.parts]
        totals, loose = Totals(sum(self.sizes)), _has_python_rows(self.parts[0], batch)
        self.shared = BatchTrace(rules.facts or {}, rules.watched, self.sizes, totals, rules.lenient, loose)
        self.tracers = [
            Tracer(self.shared, index, tolerant=tolerant, laboratory=laboratory) for index in range(len(self.parts))
        ]
        self._followed: list[int] = [] if rules.facts is None else list(range(len(self.parts)))
        if rules.straight and not loose:
            self._followed = [self.sizes.index(size) for size in dict.fromkeys(self.sizes)]
        for tracer in self.tracers:
            tracer.hidden = 1
        for index in self._followed:
            self.tracers[index].hidden = 0
            for leaf, whole in cutter.leaves(self.parts[index], batch, self._original):
                self.tracers[index].adopt(leaf, whole)
        followed = {index: self.tracers[index] for index in self._followed}
        self.merger = Merger(rules.ways, followed, self.sizes, self.weights, rules.tolerance)

    def run(self, index: int, step: Callable[[Any], Any]) -> Any:
        """The step of one micro-batch."""
        tracer = self.tracers[index]
        output = tracer.run(lambda: step(self.parts[index]))
        self._assigned[index] = {at: container.get(at[1], MISSING) for at, container in self.rules.assigned.items()}
        if index in self._followed:
            if not tracer.straight and len(self._followed) < len(self.parts):
                tracer.novelty = tracer.novelty or "the step reads or reduces a tensor on some batches only"
                self.rules.straight = False
            if isinstance(loss := loss_of(output), Tensor):
                node = tracer.label(loss)
                self._signatures[index] = 0 if node is None else node.signature
                self._problems[index] = tracer.novelty or loss_problem(node)
            tracer.forfeits |= self.forfeiting and bool(tracer.novelty or self._problems[index])
        else:  # The first part has ended by now on the rank that begins the backward passes.
            tracer.forfeits |= self.forfeiting and self.tracers[0].forfeits
        return output

    def close(self) -> None:
        """Tracers and their nodes refer to each other, so the tensors that they hold would wait for the collector."""
        for owner in (*self.tracers, self.shared, self.merger):
            vars(owner).clear()

    def undo(self) -> None:
        self.shared.journal.undo()
        if self._original is not self._batch:
            for edited, original in zip(tensors(self._batch), tensors(self._original), strict=False):
                edited.data.copy_(original)

    @property
    def failure(self) -> str | None:
        return next((tracer.failure for tracer in self.tracers if tracer.failure), None)

    @property
    def novelty(self) -> str | None:
        return next((tracer.novelty for tracer in self.tracers if tracer.novelty), None)

    def gradient_problem(self) -> str | None:
        """Why the micro-batches' gradients may not add up to the whole batch's."""
        if problem := self.failure or self.novelty or next(filter(None, self._problems), None):
            return problem
        if len({self._signatures[index] for index in self._followed}) > 1:
            return "the loss takes a branch or a Python number that differs from one micro-batch to the next"
        if checks := self.shared.totals.checks:
            flags = torch.stack([flag.to(checks[0][0].device) for flag, _ in checks]).tolist()
            return next((message for failed, (_, message) in zip(flags, checks, strict=True) if failed), None)
        return None

    def repeat_metric_calls(self, whole: Observed | None = None) -> str | None:
        """Once the micro-batches' own calls have been taken back. Returns what stands in the way, if anything."""
        calls = [tracer.metric_calls for tracer in self.tracers]
        expected = [call[0] for call in (calls[0] if whole is None else whole.metric_calls)]
        if any([call[0] for call in each] != expected for each in calls):
            for method, args, kwargs in (call for each in calls for call in each):
                self.shared.metric_results.append(method(*args, **kwargs))
            return "a metric is called for some rows and not for others"
        failures = len(self.merger.failures)
        for number, same in enumerate(zip(*calls, strict=True)):
            known = MISSING if whole is None else whole.metric_calls[number][1:]
            args, kwargs = self.merger.merge([call[1:] for call in same], ("metric", number), known)
            self.shared.metric_results.append(same[0][0](*args, **kwargs))
        problem = "a metric is given a value that is no sum or mean over rows"
        return problem if self._drop_failures(failures) else None

    def merge_state(self, changes: Sequence[Change], whole: Observed | None = None, *, write: bool) -> str | None:
        """Leave attributes and lists as the whole batch would have. Returns the first change that cannot be."""
        expected = {change.identity: change for change in whole.changes} if whole is not None else {}
        for change in changes:
            if change.grown and not change.location.owned:
                continue
            theirs = expected.pop(change.identity, None)
            failures = len(self.merger.failures)
            if whole is not None and (theirs is None or theirs.grown != change.grown):
                fits = False
            elif change.grown:
                fits = not write or self._merge_items(change, theirs)
            elif fits := change.identity in self.rules.assigned:
                values = [assigned[change.identity] for assigned in self._assigned]
                value = self.merger.merge(values, ("attribute", change.name), MISSING if theirs is None else theirs.new)
                if write:
                    put(change.location.container, change.key, value)
            if self._drop_failures(failures) or not fits:
                return _changed(change)
        return next((_changed(c) for c in expected.values() if c.location.owned or not c.grown), None)

    def _merge_items(self, change: Change, theirs: Change | None) -> bool:
        items, count, path = change.new, len(self.parts), ("state", change.name)
        if theirs is not None:
            self.rules.ways[path] = Way.JOINED if len(theirs.new) == len(items) else Way.MEAN
        if path not in self.rules.ways:
            return False
        if self.rules.ways[path] is Way.JOINED:  # An item for each row.
            return theirs is None or self.merger.agrees(items, theirs.new)
        each, rest = divmod(len(items), count)
        if rest or (theirs is not None and len(theirs.new) != each):
            return False
        wholes = [MISSING] * each if theirs is None else theirs.new
        merged = [self.merger.merge(items[at::each], (*path, at), wholes[at]) for at in range(each)]
        for _ in items:
            change.location.container.pop()
        change.location.container.extend(merged)
        return True

    def _drop_failures(self, start: int) -> bool:
        """Whether the merger has failed since it had `start` failures. These are not of reports."""
        failed = self.merger.failures[start:]
        del self.merger.failures[start:]
        self.merger.surprises[:] = [path for path in self.merger.surprises if path not in failed]
        return bool(failed)

    def merge_reports(
        self, outputs: Sequence[Any], logged: Sequence[dict[tuple[str, int], Any]], whole: Observed | None = None
    ) -> tuple[Any, dict[tuple[str, int], Any]]:
        """The output, and those logged values that combine."""
        merger, merged = self.merger, {}
        output = merger.merge(outputs, ("output",), MISSING if whole is None else whole.output)
        for key in dict.fromkeys(key for each in logged for key in each):
            failures = len(merger.failures)
            known = MISSING if whole is None else whole.logged.get(key)
            value = merger.merge([each.get(key) for each in logged], ("log", *key), known)
            if len(merger.failures) == failures:
                merged[key] = value
        return output, merged


def _has_python_rows(part: Any, batch: Any) -> bool:
    if part is batch or isinstance(part, Tensor):
        return False
    ours, all_rows = children(part), children(batch)
    if ours is None or all_rows is None or len(ours) != len(all_rows):
        return True
    return any(_has_python_rows(item, whole) for (_, item), (_, whole) in zip(ours, all_rows, strict=True))


def loss_problem(node: Any) -> str | None:
    if node is None:
        return "the loss comes from code that cannot be followed"
    if node.role in (Role.ESTIMATE, Role.SHARED):
        return node.suspect
    return node.why or node.suspect or "the loss is not reduced over the rows"


def _changed(change: Change) -> str:
    return f"each call of the step changes {change.name}"


def report_name(path: Path) -> str:
    if path[0] == "log":
        return f"The logged `{path[1]}`"
    return "The step's output" + (f" `{'.'.join(map(str, path[1:]))}`" if path[1:] else "")
