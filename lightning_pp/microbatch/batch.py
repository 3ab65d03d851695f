"""One batch in micro-batches: a tracer for each, and in the end what the whole batch would have given."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.microbatch.cutter import Cutter, children, tensors, weigh
from lightning_pp.microbatch.graph import Node, Role, Totals
from lightning_pp.microbatch.laboratory import Laboratory
from lightning_pp.microbatch.reports import Merger, Way
from lightning_pp.microbatch.side_effects import Change
from lightning_pp.microbatch.survey import Facts
from lightning_pp.microbatch.tracer import BatchTrace, Tracer
from lightning_pp.microbatch.watching import MetricCall
from lightning_pp.utils.loss import loss_of
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.python_state import put
from lightning_pp.utils.trees import Path

Logged = dict[tuple[str, int], Any]
"""The values of a step's log calls, by name and count."""


@dataclass
class Rules:
    """What a trial has found out.

    Attributes:
        facts: None if steps are not traced, and micro-batches only have their weights.
        lenient: The user has asked for the cut, so rows count as rows even after something has mixed them.
        assigned: The attributes and entries that a step may set, by `Change.identity`, with their containers.
        least_rows: The fewest that a micro-batch may have.
        straight: Nothing in the step is rewritten or reads a value, so only one part of each size is followed.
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

    def including(self, earlier: Rules) -> Rules:
        """What an earlier trial found about other paths through the step still holds."""
        return replace(
            self,
            facts=None if self.facts is None else {**(earlier.facts or {}), **self.facts},
            watched=self.watched | earlier.watched,
            ways=earlier.ways | self.ways,
            assigned=earlier.assigned | self.assigned,
            edits_batch=self.edits_batch or earlier.edits_batch,
            least_rows=max(self.least_rows, earlier.least_rows),
        )

    def follow_every_part(self) -> None:
        self.straight = False


class Observed(NamedTuple):
    """All that a step gave."""

    output: Any
    logged: Logged
    metric_calls: list[MetricCall]
    changes: list[Change]


class CutBatch:
    """With `guarded`, a micro-batch that leaves the trial's path gets no backward pass. A trial has a `laboratory`."""

    def __init__(
        self,
        batch: Any,
        cutter: Cutter,
        count: int,
        rules: Rules,
        weight: Callable[[Any], Any] | None,
        *,
        guarded: bool = False,
        laboratory: Laboratory | None = None,
    ) -> None:
        self._rules, self._guarded, self._batch = rules, guarded, batch
        self.parts, self.sizes = cutter.cut(batch, count)
        self.weights = weigh(self.parts, self.sizes, weight)
        self._original = copy.deepcopy(batch) if rules.edits_batch else batch
        self._assigned: list[dict[Any, Any]] = [{} for _ in self.parts]
        self._problems: list[str | None] = [None for _ in self.parts]
        self._signatures: list[int | None] = [None for _ in self.parts]
        loose = _has_python_rows(self.parts[0], batch)
        self.shared = BatchTrace(
            rules.facts or {}, rules.watched, Totals(self.sizes, loose=loose), rules.lenient, loose
        )
        self._followed: list[int] = [] if rules.facts is None else list(range(len(self.parts)))
        if rules.straight and not loose:
            self._followed = [self.sizes.index(size) for size in dict.fromkeys(self.sizes)]
        tolerant = laboratory is not None or not rules.lenient
        self.tracers = [
            Tracer(self.shared, index, laboratory, tolerant=tolerant, followed=index in self._followed, guarded=guarded)
            for index in range(len(self.parts))
        ]
        for index in self._followed:
            for leaf, whole in cutter.leaves(self.parts[index], batch, self._original):
                self.tracers[index].adopt(leaf, whole)
        followed = {index: self.tracers[index] for index in self._followed}
        self.merger = Merger(rules.ways, followed, self.sizes, self.weights, rules.tolerance)

    def run(self, index: int, step: Callable[[Any], Any]) -> Any:
        """The step of one micro-batch."""
        tracer = self.tracers[index]
        output = tracer.run(lambda: step(self.parts[index]))
        self._assigned[index] = {at: container.get(at[1], MISSING) for at, container in self._rules.assigned.items()}
        if index in self._followed:
            if not tracer.straight and len(self._followed) < len(self.parts):
                tracer.note_novelty("the step reads or reduces a tensor on some batches only")
                self._rules.follow_every_part()
            if isinstance(loss := loss_of(output), Tensor):
                node = tracer.label(loss)
                self._signatures[index] = 0 if node is None else node.signature
                self._problems[index] = tracer.novelty or loss_problem(node)
            strayed = bool(tracer.novelty or self._problems[index])
        else:  # The first part has ended by now on the rank that begins the backward passes.
            strayed = self.tracers[0].forfeits
        if self._guarded and strayed:
            tracer.fail(None)
        return output

    def close(self) -> None:
        """Break the cycles between tracers and nodes, so that their tensors are freed now and not by the collector."""
        for owner in (*self.tracers, self.shared, self.merger):
            vars(owner).clear()

    def undo(self) -> None:
        self.shared.journal.undo()
        if self._original is not self._batch:
            for edited, original in zip(tensors(self._batch), tensors(self._original), strict=False):
                edited.data.copy_(original)

    @property
    def novelty(self) -> str | None:
        return next((tracer.novelty for tracer in self.tracers if tracer.novelty), None)

    def gradient_problem(self) -> str | None:
        """Why the micro-batches' gradients may not add up to the whole batch's."""
        failures = (tracer.failure for tracer in self.tracers)
        if problem := next(filter(None, (*failures, self.novelty, *self._problems)), None):
            return problem
        if len({self._signatures[index] for index in self._followed}) > 1:
            return "the loss takes a branch or a Python number that differs from one micro-batch to the next"
        if checks := self.shared.totals.checks:
            flags = torch.stack([flag.to(checks[0][0].device) for flag, _ in checks]).tolist()
            return next((message for failed, (_, message) in zip(flags, checks, strict=True) if failed), None)
        return None

    def repeat_metric_calls(self, whole: Observed | None = None) -> str | None:
        """Call the metrics with merged arguments, after the parts' calls were undone. Returns why not, if it fails."""
        calls = [tracer.metric_calls for tracer in self.tracers]
        expected = [call.method for call in (calls[0] if whole is None else whole.metric_calls)]
        if any([call.method for call in each] != expected for each in calls):
            for method, (args, kwargs) in (call for each in calls for call in each):
                self.shared.metric_results.append(method(*args, **kwargs))
            return "a metric is called for some rows and not for others"
        failures = len(self.merger.failures)
        for number, same in enumerate(zip(*calls, strict=True)):
            known = MISSING if whole is None else whole.metric_calls[number].arguments
            args, kwargs = self.merger.merge([call.arguments for call in same], ("metric", number), known)
            self.shared.metric_results.append(same[0].method(*args, **kwargs))
        problem = "a metric is given a value that is no sum or mean over rows"
        return problem if self.merger.withdraw_failures(failures) else None

    def merge_state(self, changes: Sequence[Change], whole: Observed | None = None, *, write: bool) -> str | None:
        """Leave attributes and lists as the whole batch would have. Returns the first change that cannot be."""
        expected = {change.identity: change for change in whole.changes} if whole is not None else {}
        for change in changes:
            if change.grows_global:
                continue
            theirs = expected.pop(change.identity, None)
            failures = len(self.merger.failures)
            if whole is not None and (theirs is None or theirs.grown != change.grown):
                fits = False
            elif change.grown:
                fits = not write or self._merge_items(change, theirs)
            elif fits := change.identity in self._rules.assigned:
                values = [assigned[change.identity] for assigned in self._assigned]
                value = self.merger.merge(values, ("attribute", change.name), MISSING if theirs is None else theirs.new)
                if write:
                    put(change.location.container, change.key, value)
            if self.merger.withdraw_failures(failures) or not fits:
                return _changed(change)
        return next((_changed(c) for c in expected.values() if not c.grows_global), None)

    def _merge_items(self, change: Change, theirs: Change | None) -> bool:
        items, count, path = change.new, len(self.parts), ("state", change.name)
        if theirs is not None:
            self._rules.ways[path] = Way.JOINED if len(theirs.new) == len(items) else Way.MEAN
        if path not in self._rules.ways:
            return False
        if self._rules.ways[path] is Way.JOINED:  # An item for each row.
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

    def merge_reports(
        self, outputs: Sequence[Any], logged: Sequence[Logged], whole: Observed | None = None
    ) -> tuple[Any, Logged]:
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


def loss_problem(node: Node | None) -> str | None:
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
