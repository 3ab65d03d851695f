"""The whole batch's value of whatever its micro-batches return, log or keep."""

from __future__ import annotations

import enum
import math
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lightning_pp.microbatch.cutter import children
from lightning_pp.microbatch.graph import Node, Role, derive
from lightning_pp.microbatch.merging import mean, merge
from lightning_pp.microbatch.survey import DYNAMIC
from lightning_pp.microbatch.tracer import Tracer
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.trees import Path, rebuild

_FUNCTIONS: list[Callable[[float], float]] = [math.exp, math.sqrt, math.log, math.log10, lambda bits: 2**bits]
_NUMERIC = (Tensor, np.ndarray, numbers.Number, np.bool_)


class Way(enum.Enum):
    """How a value combines. Where there is a graph, it tells. Otherwise the trial takes the first that fits."""

    GRAPH = enum.auto()
    ZERO = enum.auto()  # Zeros fit every way, so this holds only while the values stay zero.
    SAME = enum.auto()
    JOINED = enum.auto()
    BY_ROWS = enum.auto()  # A constant times the number of rows.
    MEAN = enum.auto()
    SUM = enum.auto()
    MEAN_PER_ROW = enum.auto()  # A total that stands for the whole batch's, divided by the micro-batch's rows.
    NONE = enum.auto()


class _Unfit(Exception):
    pass


@dataclass(eq=False)
class Merger:
    """`followed` has the tracers by micro-batch. Without any, there is only the trial's evidence to go by.

    Attributes:
        failures: The paths of the values that do not combine. They were given a mean, or joined.
        surprises: Those that the trial said would combine, or did not see.
    """

    ways: dict[Path, Way]
    followed: Mapping[int, Tracer]
    sizes: Sequence[int]
    weights: Sequence[float]
    tolerance: float

    def __post_init__(self) -> None:
        self.failures: list[Path] = []
        self.surprises: list[Path] = []
        self._tracers = list(self.followed.values())
        self._derived: dict[Node, Tensor] = {}

    def withdraw_failures(self, start: int) -> bool:
        """Remove the failures after the first `start`, which are not of reports. Returns whether there were any."""
        failed, self.failures = self.failures[start:], self.failures[:start]
        self.surprises = [path for path in self.surprises if path not in failed]
        return bool(failed)

    def merge(self, values: Sequence[Any], path: Path, whole: Any = MISSING) -> Any:
        """In a trial the `whole` batch's value is given, and the way that gives it is remembered for `path`."""
        first = values[0]
        tables = [children(value) for value in values]
        per_row = isinstance(first, (list, tuple)) and self._is_per_row(first, path, whole)
        if tables[0] is None or per_row or any(type(value) is not type(first) for value in values):
            return self._merge_leaves(values, path, whole)
        if whole is MISSING and all(value is first for value in values):
            return first
        found = [dict(table or ()) for table in tables]
        if any(table.keys() != found[0].keys() for table in found):
            return self._give_up(values, path, whole)
        wholes = dict(children(whole) or ())
        if whole is not MISSING and wholes.keys() != found[0].keys():
            return self._give_up(values, path, whole)
        items = [(k, self.merge([t[k] for t in found], (*path, k), wholes.get(k, MISSING))) for k in found[0]]
        return first if all(value is first for value in values) else rebuild(first, items)

    def _is_per_row(self, first: Sequence[Any], path: Path, whole: Any) -> bool:
        if whole is MISSING:
            return self.ways.get(path) is Way.JOINED
        return isinstance(whole, (list, tuple)) and len(whole) != len(first)

    def _merge_leaves(self, values: Sequence[Any], path: Path, whole: Any) -> Any:
        known = self.ways.get(path)
        if whole is not MISSING:
            # An attribute that the step sets may be a running sum, which only a first batch would start from zero.
            guessed = (Way.MEAN, Way.SUM, Way.MEAN_PER_ROW) if path[0] == "attribute" else ()
            ways = [way for way in Way if way is not Way.NONE and way not in guessed]
        elif known is Way.NONE:
            ways = []
        else:
            # Equal numbers may well be counts, so that is not taken for granted.
            assumed = [Way.SAME] if known is None and not isinstance(values[0], numbers.Number) else []
            ways = [Way.GRAPH, *([known] if known not in (None, Way.GRAPH) else assumed)]  # type: ignore[list-item]
        for way in ways:
            try:
                merged = self._combine(way, values)
            except _Unfit:
                continue
            if whole is MISSING:
                return merged
            # An integer follows from floats by rounding, which may differ between the trial's runs.
            trusted = way is Way.GRAPH and isinstance(whole, Tensor) and whole.shape == merged.shape
            if (trusted and self.tolerance > 1e-2) or _close(merged, whole, self.tolerance, values):
                self.ways[path] = way
                return merged
            if way is Way.GRAPH and isinstance(whole, Tensor):
                break
        return self._give_up(values, path, whole)

    def _give_up(self, values: Sequence[Any], path: Path, whole: Any) -> Any:
        if whole is not MISSING:
            self.ways[path] = Way.NONE
        elif self.ways.get(path) is not Way.NONE:
            self.surprises.append(path)
        self.failures.append(path)
        return merge(values, self.weights, self.sizes)

    def _combine(self, way: Way, values: Sequence[Any]) -> Any:
        first, sizes = values[0], self.sizes
        if way is Way.GRAPH:
            return self._by_graph(values)
        if way is Way.ZERO:
            if not all(isinstance(value, numbers.Number) and value == 0 for value in values):
                raise _Unfit
            return first
        if self._tracers and isinstance(first, Tensor) and (node := self._tracers[0].label(first)) is not None:
            selected = way is Way.JOINED and str(node.why).endswith(DYNAMIC)
            if node.role is Role.OPAQUE and not selected:  # The trial's few rows may fit where more would not.
                raise _Unfit
        if way is Way.SAME:
            if not all(value is first or _close(value, first, 0.0) for value in values):
                raise _Unfit
            return first.detach() if isinstance(first, Tensor) else first
        if way is Way.JOINED:
            return _join(values)
        if not all(isinstance(value, _NUMERIC) for value in values) or len(set(map(np.shape, values))) > 1:
            raise _Unfit
        values = [value.detach() if isinstance(value, Tensor) else value for value in values]
        if way is Way.BY_ROWS:
            if not all(_close(v * sizes[0], first * size, 1e-6) for v, size in zip(values, sizes, strict=True)):
                raise _Unfit
        elif self._tracers and (
            isinstance(first, Tensor) or any(t.suspect or t.rewriter.selects for t in self._tracers)
        ):
            raise _Unfit  # It may be a ratio of counts that the trial's rows happened to have alike.
        if way in (Way.BY_ROWS, Way.SUM):
            return sum(values[1:], first)
        if way is Way.MEAN_PER_ROW:
            return sum(value * (size / sum(sizes)) ** 2 for value, size in zip(values, sizes, strict=True))
        return mean(values, self.weights)

    def _by_graph(self, values: Sequence[Any]) -> Any:
        if not self._tracers:
            raise _Unfit
        if type(values[0]) is int or isinstance(values[0], float):
            return self._as_read(values)
        if not all(isinstance(value, Tensor) for value in values):
            raise _Unfit
        nodes = [node for at, t in self.followed.items() if (node := t.label(values[at]))]
        if len(nodes) < len(self._tracers) or any(node.signature != nodes[0].signature for node in nodes):
            raise _Unfit
        first = nodes[0]
        if first.block is not None:
            self._tracers[0].shared.watched.add(first.block[0])
        if first.role is Role.SHARED and not (first.suspect and self._tracers[0].suspect):
            return values[-1].detach()
        if any(node.owner is not tracer for node, tracer in zip(nodes, self._tracers, strict=True)):
            raise _Unfit
        if first.role is Role.ROWS:
            return torch.cat([value.detach() for value in values], cast(int, first.dim))
        if first.role is Role.ESTIMATE:
            return mean(values, self.weights)
        return self._derive(nodes)

    def _as_read(self, values: Sequence[Any]) -> Any:
        """A number that the step took from a tensor, as it is or through one of a few functions."""
        floats = isinstance(values[0], float)
        # Floats are recognised by identity. Small integers are shared objects, so they must vary to be recognised.
        if not floats and (len(set(values)) == 1 or list(values) == list(self.sizes)):
            raise _Unfit
        for reads in zip(*(tracer.reads for tracer in self._tracers), strict=False):
            taken, nodes = [read.value for read in reads], [read.node for read in reads]
            if type(taken[0]) is not (float if floats else int):
                continue
            same = all(map(operator.is_ if floats else operator.eq, taken, values))
            varied = floats and len(set(taken)) > 1
            fitting = (function for function in _FUNCTIONS if varied and _maps(function, taken, values))
            if function := (lambda number: number) if same else next(fitting, None):
                whole = self._derive(nodes).item() if nodes[0].role is Role.DERIVED else mean(taken, self.weights)
                return type(values[0])(function(whole))
        raise _Unfit

    def _derive(self, nodes: Sequence[Node]) -> Tensor:
        if any(node.role is not Role.DERIVED or node.signature != nodes[0].signature for node in nodes):
            raise _Unfit
        try:
            with torch.no_grad():
                return derive(nodes, self._derived)
        except (RuntimeError, IndexError) as error:  # Such as a part's size in a `view` of all rows.
            raise _Unfit from error

    def agrees(self, actual: Any, expected: Any) -> bool:
        return _close(actual, expected, self.tolerance)

    def wrong_branch(self) -> str | None:
        """Where a micro-batch may have taken another branch than the whole batch would."""
        for reads in zip(*(tracer.reads for tracer in self._tracers), strict=False):
            answers, nodes = [read.value for read in reads], [read.node for read in reads]
            if type(answers[0]) is bool:
                try:
                    expected = bool(self._derive(nodes)) if nodes[0].role is Role.DERIVED else answers[0]
                except _Unfit:
                    expected = not answers[0]
                if any(answer is not expected for answer in answers):
                    return f"{reads[0].place} branches on a value of the batch"
        place = next(filter(None, (tracer.blind_branch for tracer in self._tracers)), None)
        return place and f"{place} branches on a value of the batch"


def _maps(function: Callable[[float], float], arguments: Sequence[float], results: Sequence[float]) -> bool:
    try:
        return all(
            math.isclose(function(a), result, rel_tol=1e-12) for a, result in zip(arguments, results, strict=True)
        )
    except (ValueError, OverflowError):
        return False


def _join(values: Sequence[Any]) -> Any:
    first = values[0]
    if any(type(value) is not type(first) for value in values):
        raise _Unfit
    if type(first) in (list, tuple):
        return type(first)(item for value in values for item in value)
    if not isinstance(first, (Tensor, np.ndarray)) or any(not v.ndim or v.shape[1:] != first.shape[1:] for v in values):
        raise _Unfit
    return torch.cat([value.detach() for value in values]) if isinstance(first, Tensor) else np.concatenate(values)


def _close(actual: Any, expected: Any, tolerance: float, terms: Sequence[Any] = ()) -> bool:
    """Rounding errors are measured against the largest of the values, and of the `terms` that gave `actual`."""
    if isinstance(expected, _NUMERIC) and isinstance(actual, _NUMERIC):
        try:
            ours, theirs, *others = (_as_tensor(value) for value in (actual, expected, *terms))
        except TypeError:  # An array of strings or objects.
            return np.array_equal(actual, expected)  # type: ignore[arg-type]
        if ours.shape != theirs.shape:
            return False
        scale = max(float(t.abs().nan_to_num(0, 0, 0).max()) if t.numel() else 0.0 for t in (theirs, *others))
        return torch.allclose(ours, theirs, 0, tolerance * scale + tolerance * 1e-3, True)
    if type(actual) is not type(expected):
        return False
    if (items := children(expected)) is not None:
        own = children(actual) or []
        return len(own) == len(items) and all(_close(a[1], b[1], tolerance) for a, b in zip(own, items, strict=True))
    if type(expected).__eq__ is object.__eq__:  # Such as a cache that each run of the trial makes anew.
        return actual is expected or (tolerance > 0 and _fields(actual).keys() == _fields(expected).keys())
    return bool(actual == expected)


def _fields(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _as_tensor(value: Any) -> Tensor:
    tensor = value.detach().to_dense() if isinstance(value, Tensor) else torch.as_tensor(np.asarray(value).copy())
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).to("cpu", torch.float64)
