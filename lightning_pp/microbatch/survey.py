"""Finding the rows in a step's tensors, by comparing the shapes of two runs with different numbers of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_pp.microbatch.calls import Address, Args, Function, Kwargs, Proceed, TorchCall
from lightning_pp.microbatch.graph import Fact
from lightning_pp.microbatch.laboratory import NUDGE, Laboratory, Note
from lightning_pp.microbatch.operations import SCALINGS, bound_on_rows, runs_along
from lightning_pp.microbatch.watching import Labels, Watcher
from lightning_pp.replay.costs import cost_by_shapes
from lightning_pp.utils.torch_compat import DisableTorchDispatch, DisableTorchFunction

_T = TypeVar("_T")
Facts = dict[Hashable, dict[int, Fact]]
"""By `fact_key`, then by the count in the address, or under `ALWAYS` if the count makes no difference."""

ALWAYS = -1
DYNAMIC = "gives a shape that depends on the data"
Shape = tuple[int, ...]


class _Source(NamedTuple):
    """Where a tensor came from: an output of a call, the batch's rows, or (with neither) anywhere else."""

    shape: Shape
    address: Address | None = None
    output: int = 0
    rows: bool = False


class _Record(NamedTuple):
    call: TorchCall
    inputs: list[_Source]
    shapes: list[Shape]
    floating: bool
    result: Any  # With one element in place of each tensor.
    tuple_type: type  # To rebuild the result with, if it is a tuple.


class RowCost(NamedTuple):
    """The `operations` that a forward pass has for each row, and its `calls`."""

    operations: float
    calls: int


class Survey(Watcher):
    """Records a step and changes nothing. With a `leader`, it reads the leader's numbers, so as to take its path."""

    UNKNOWN = object()
    laboratory: Laboratory

    def __init__(
        self, rows: int, leaves: list[Tensor], laboratory: Laboratory, leader: Survey | None, *, followed: bool
    ) -> None:
        super().__init__(tolerant=True, laboratory=laboratory, followed=followed)
        self.rows, self._leader = rows, leader
        self.records: dict[Address, _Record] = {}
        self.metric_results: list[Any] = []
        self.reads: dict[Address, float] = {}
        self._labels: Labels[_Source] = Labels()
        self._elements: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._values: dict[Any, Any] = {} if leader is None else leader._values
        for leaf in leaves:
            self._labels.set(leaf, _Source(tuple(leaf.shape), rows=True))

    def label(self, tensor: Tensor) -> _Source | None:
        return self._labels.get(tensor)

    def row_cost(self) -> RowCost:
        """Views count as if they were copies, since only shapes are known."""
        total = 0.0
        for call, inputs, shapes, *_ in (record for record in self.records.values() if record.shapes):
            older = [source.shape for source in inputs if source.address is None and not source.rows]
            matrices = sum(math.prod(shape) for shape in older if len(shape) == 2)
            total += cost_by_shapes(call.name, [source.shape for source in inputs], math.prod(shapes[0]), matrices)
        return RowCost(total / self.rows, len(self.records))

    def _metric(self, method: Function, args: Args, kwargs: Kwargs) -> Any:
        self.metric_results.append(super()._metric(method, args, kwargs))
        return self.metric_results[-1]

    def _read(self, call: TorchCall, read: Callable[[], Any]) -> Any:
        result = read()
        if self._leader is not None:
            return self._leader.reads.get(call.address, result)
        if isinstance(result, (int, float)):
            result = self.reads[call.address] = result + NUDGE if call.address in self.laboratory.nudged else result
        return result

    def _operate(self, call: TorchCall, function: Function, proceed: Proceed) -> Any:
        function = self.laboratory.observed(call, function, self.rows, None)
        return self._record(call, partial(proceed, call.full_name, function, call.args, call.kwargs))

    def _enclosed(self, call: TorchCall, proceed: Callable[[], Any]) -> Any:
        return self._record(call, partial(self.unseen, proceed))

    def _block(self, call: TorchCall, index: int, proceed: Callable[[], Any]) -> Any:
        return self._record(call, proceed)

    def _record(self, call: TorchCall, proceed: Callable[[], Any]) -> Any:
        inputs = [self.label(tensor) or self._shared(_Source(tuple(tensor.shape))) for tensor in call.tensors]
        outputs = call.outputs(result := proceed())
        shapes = [self._shared(tuple(tensor.shape)) for tensor in outputs]
        floating = all(tensor.is_floating_point() for tensor in outputs)
        example = self._example(result) if self._leader is None else None
        tuple_type = type(result) if hasattr(type(result), "n_fields") else tuple
        for index, tensor in enumerate(outputs):
            if self.label(tensor) is not None or not any(tensor is given for given in call.tensors):
                self._labels.set(tensor, _Source(shapes[index], call.address, index))
        call.drop_tensors()
        self.records[call.address] = _Record(call, inputs, shapes, floating, example, tuple_type)
        return result

    def _shared(self, value: _T) -> _T:
        """One object for equal values, since the blocks of a deep model repeat them."""
        return self._values.setdefault(value, value)

    def _example(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            key = result.dtype, result.device
            if key not in self._elements:
                with DisableTorchDispatch(), DisableTorchFunction():
                    self._elements[key] = torch.zeros((), dtype=result.dtype, device=result.device)
            return self._elements[key]
        if isinstance(result, (tuple, list)) and not hasattr(result, "_fields"):
            items = [self._example(item) for item in result]
            if not any(item is Survey.UNKNOWN for item in items):
                return items if isinstance(result, list) else tuple(items)
        return result if result is None or isinstance(result, (int, float, str, torch.dtype)) else Survey.UNKNOWN


def fact_key(address: Address, options: tuple[object, ...], dims: tuple[int | None, ...]) -> Hashable:
    """What decides which `Fact` holds. `dims` has the dimension of the rows in each of the call's tensors."""
    return address[:2], options, frozenset(dims) if address[1] == "compare" else dims


def drops_a_dimension(whole: Survey, probe: Survey) -> bool:
    """As `squeeze()` does when there is one row."""
    pairs = ((record, probe.records.get(address)) for address, record in whole.records.items())
    return any(b is not None and list(map(len, a.shapes)) != list(map(len, b.shapes)) for a, b in pairs)


def find_facts(whole: Survey, probe: Survey, notes: Mapping[Address, set[Note]]) -> Facts:
    """`notes` has what only the rank that computed a call could see."""
    counts, others = (Counter(address[:2] for address in survey.records) for survey in (whole, probe))
    found: dict[Address, Fact] = {}
    facts: Facts = {}
    for address, record in whole.records.items():
        dims = tuple(
            found[source.address].dims[source.output] if source.address else 0 if source.rows else None
            for source in record.inputs
        )
        other = probe.records.get(address)
        if other is None or counts[address[:2]] != others[address[:2]] or len(other.shapes) != len(record.shapes):
            why = f"what happens around {record.call.place()} depends on the number of rows"
            fact = Fact((None,) * len(record.shapes), record.floating, obstacle=why)
        else:
            fact = _compare(record, other, dims, whole.rows / probe.rows, notes.get(address, set()))
        found[address] = facts.setdefault(fact_key(address, record.call.options, dims), {})[address[2]] = fact
    return {key: {ALWAYS: each.popitem()[1]} if len(set(each.values())) == 1 else each for key, each in facts.items()}


def _compare(record: _Record, other: _Record, inputs: tuple[int | None, ...], ratio: float, notes: set[Note]) -> Fact:
    call, problems = record.call, []
    dims: list[int | None] = []
    for large, small in zip(record.shapes, other.shapes, strict=True):
        changed = [dim for dim, (a, b) in enumerate(zip(large, small, strict=False)) if a != b]
        regular = len(large) == len(small) and all(math.isclose(large[dim], small[dim] * ratio) for dim in changed)
        dims.append(changed[0] if regular and len(changed) == 1 else None)
        if not regular:
            problems.append("gives a shape that does not follow from the number of rows")
        elif len(changed) > 1:
            problems.append("pairs each row with the others")
    has_rows, gives_rows = (any(dim is not None for dim in each) for each in (inputs, dims))

    if Note.DYNAMIC in notes and (has_rows or gives_rows):
        problems.insert(0, DYNAMIC)
    along = inputs[0] if inputs else None
    if Note.COUPLED in notes or (
        along is not None and runs_along(call.name, call.args, call.kwargs, along, len(record.inputs[0].shape))
    ):
        problems.append("gives another result when a row is without the others")
    if any(a.address is None and not a.rows and a != b for a, b in zip(record.inputs, other.inputs, strict=False)):
        problems.append("takes a tensor that was not made from the batch by torch's functions")
    if call.name in ("getitem", "setitem", "split") and inputs and inputs[0] is not None:
        ndim = len(record.inputs[0].shape)
        bound, again = (bound_on_rows(call.name, c.args, c.kwargs, inputs[0], ndim) for c in (call, other.call))
        if bound is not None and bound == again:
            problems.append("takes a fixed number of rows")

    powers: list[tuple[int | str, int | None]] = []
    if call.name in SCALINGS or not gives_rows:
        theirs = dict(other.call.numbers())
        for position, number in call.numbers():
            if number == theirs.get(position):
                powers += [(position, None)] if number == 0 and call.name in SCALINGS else []
                continue
            power = next((p for p in (1, -1) if math.isclose(number, theirs.get(position, 0) * ratio**p)), None)
            if power is None or (has_rows and not gives_rows):
                problems.append("takes a number that depends on the batch")
            powers.append((position, power or 0))
    if Note.PLAIN in notes:
        return Fact(tuple(dims), record.floating, obstacle=f"{call.place()} sees one micro-batch")
    obstacle = f"{call.place()} {problems[0]}" if problems else None
    return Fact(tuple(dims), record.floating, tuple(powers), Note.RANDOM in notes, Note.POSITIONAL in notes, obstacle)
