"""Running a micro-batch so that its reductions over rows stand for the whole batch's.

    a mean                          is left as it is
    a sum                           is scaled up to the whole batch's rows
    cross-entropy                   is summed, scaled up, and divided by the whole batch's count of targets
    a statistic of the batch alone  (a mask's sum, whether anything is padded) is computed on all rows
    `len(x)` in arithmetic          is the whole batch's

A loss that is affine in these has the whole batch's gradient, if each micro-batch counts by its share of the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pp.microbatch import operations, recipes
from lightning_pp.microbatch.graph import (
    Fact,
    Kept,
    Kind,
    Node,
    Recipe,
    Totals,
    inherited,
    substitute,
    tensors_in,
)
from lightning_pp.microbatch.journal import Journal
from lightning_pp.microbatch.laboratory import Laboratory
from lightning_pp.microbatch.reductions import Reductions
from lightning_pp.microbatch.survey import ALWAYS, DYNAMIC, NUDGE, Facts
from lightning_pp.microbatch.watching import Address, Call, Labels, Proceed, Watcher, numbers_in
from lightning_pp.relay.merging import mean

_KEPT_ELEMENTS = 1 << 16  # Of rows that are copied for the sake of a report.
_PLAIN = (Kind.SHARED, Kind.ROWS, Kind.POSITIONS)
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


@dataclass
class Shared:
    """What the tracers of one batch have in common.

    Attributes:
        watched: The blocks whose inside is followed. The others are known to treat rows separately.
        loose: The batch has Python values for each row, so shapes and indices may follow from a part's own.
        nudged: In a trial, the reads of totals to which the first row adds `NUDGE`, so that they differ between parts.
        journal: What was changed in place by calls that the trial did not see.
    """

    facts: Facts
    watched: set[int]
    sizes: list[int]
    totals: Totals
    lenient: bool
    loose: bool
    nudged: Collection[Address] = ()
    labels: Labels = field(default_factory=Labels)
    journal: Journal = field(default_factory=Journal)
    metric_results: list[Any] = field(default_factory=list)


class Traced(NamedTuple):
    """In a trial: a call, with the nodes of its tensors."""

    address: Address
    place: Callable[[], str]
    inputs: list[Node]
    outputs: list[Node]
    floating: bool
    rounds: bool  # It takes floating-point values.
    sampled: bool
    rewritten: bool
    mixes: bool  # Its rows are only taken for rows because the user has asked for the cut.


class Read(NamedTuple):
    value: Any
    node: Node
    place: str
    address: Address


def _add(values: list[Tensor]) -> Tensor:
    return torch.stack(values).sum(0)


def is_additive(node: Node) -> bool:
    return node.kind is Kind.ESTIMATE or (isinstance(node.recipe, Kept) and node.recipe.combine is _add)


class _Outcome(NamedTuple):
    kind: Kind
    function: Callable[..., Any] | None = None  # In place of the call's own.
    recipe: Recipe | None = None
    why: str | None = None
    combine: Callable[[list[Any]], Tensor] | None = None  # Its result is kept, to be combined by this.


class Tracer(Watcher):
    """Follows micro-batch `index`.

    Attributes:
        novelty: The first call about which the trial says nothing.
        reads: The numbers that the step took from tensors, with their nodes.
        straight: So far it has been as `Rules.straight` says.
        selects: It has made a tensor whose size depends on the data.
        suspect: The first place at which rows went to Python, where nothing can be followed.
    """

    def __init__(self, shared: Shared, index: int, *, tolerant: bool, laboratory: Laboratory | None = None) -> None:
        super().__init__(tolerant=tolerant, laboratory=laboratory)
        self.shared, self.rows = shared, shared.sizes[index]
        self.novelty: str | None = None
        self.suspect: str | None = None
        self.straight, self.selects = True, False
        self.reads: list[Read] = []
        self.metric_calls: list[tuple[Any, ...]] = []
        self.traced: list[Traced] = []
        self._reductions = Reductions(shared.totals, sum(shared.sizes[:index]), self.rows)
        self._inside: tuple[int, int] | None = None
        self._first, self._blocks = index == 0, 0
        self._eventful = False  # The block that is running does more than treat rows separately.

    def adopt(self, leaf: Tensor, whole: Tensor | None) -> None:
        """Label a tensor of the micro-batch. Without `whole`, it is one row's own."""
        node = Node(self, Kind.ROWS, 0, 0, whole) if whole is not None else Node(self, Kind.OPAQUE, None, 0)
        node.why = "the batch has a list with a tensor for each row" if whole is None else None
        self.shared.labels.set(leaf, node)

    def label(self, tensor: Tensor) -> Node | None:
        return self.shared.labels.get(tensor)

    def opens(self, block: int) -> bool:
        return self.laboratory is not None or block in self.shared.watched

    def _input(self, tensor: Tensor) -> Node:
        node: Node | None = self.shared.labels.get(tensor)
        if node is None:
            return Node(
                self, Kind.SHARED, None, 0, None if isinstance(tensor, nn.Parameter) else recipes.constant(tensor)
            )
        if node.owner is not self and node.kind is not Kind.SHARED:
            node = Node(self, Kind.OPAQUE, node.dim, 0)
            node.why = "the step carries a tensor from one batch to the next"
        elif node.block is not None and node.block != self._inside:
            self.shared.watched.add(node.block[0])
        return node

    def _fact(self, call: Call, inputs: list[Node]) -> Fact | None:
        each = self.shared.facts.get(call.key(tuple([node.dim for node in inputs])))
        return None if each is None else each.get(ALWAYS) or each.get(call.address[2])

    def _unknown(self, call: Call, inputs: list[Node]) -> _Outcome:
        if (why := inherited(call.name, inputs, call.place)) is not None:
            return _Outcome(Kind.OPAQUE, why=why)
        if not call.in_place and all(node.kind is Kind.SHARED for node in inputs):
            return _Outcome(Kind.SHARED)
        self.novelty = self.novelty or f"{call.place()} is reached on some batches only"
        return _Outcome(Kind.OPAQUE, why=self.novelty)

    def _operate(self, call: Call, function: Callable[..., Any], proceed: Proceed) -> Any:
        inputs = [self._input(tensor) for tensor in call.tensors]
        fact = self._fact(call, inputs)
        if (form := operations.form_only(call.name)) is not None and form < len(inputs):
            inputs[form] = Node(self, Kind.SHARED, None, 0, recipes.form_of(call.tensors[form]))
        constants: list[Any] = []
        given = function
        if fact is not None:
            function, fact = self._with_whole_numbers(call, fact, function, constants)
        if fact is None:
            outcome = self._unknown(call, inputs)
            for tensor in tensors_in(call.args[:1]) if call.in_place else ():
                (self.shared.journal.save_binding if call.name == "data=" else self.shared.journal.save)(tensor)
        else:
            outcome = self._classify(call, fact, inputs, function, proceed)
        rewritten = outcome.function is not None or function is not given
        function, self._eventful = outcome.function or function, self._eventful or rewritten
        if self.laboratory is not None and fact is not None:
            function = self.laboratory.observed(call, function, self.rows, fact.dims)
        result = proceed(call.full_name, function, call.args, call.kwargs)
        if not (outputs := call.outputs(result)):
            return result
        if self.shared.loose and fact is not None and any(dim is not None for dim in fact.dims):
            constants += [tensor.numel() // self.rows for tensor in outputs]
            constants += numbers_in(call.args[1:]) if call.name == "getitem" else []
        nodes = self._label(call, fact, inputs, outputs, outcome, constants, rewritten)
        if outcome.combine is not None:
            nodes[0].recipe = Kept(proceed("keep", _copy, (result,), {}), outcome.combine)
        return result

    def _with_whole_numbers(
        self, call: Call, fact: Fact, function: Callable[..., Any], constants: list[Any]
    ) -> tuple[Callable[..., Any], Fact | None]:
        """Give the call the whole batch's numbers, and add those that all micro-batches must share to `constants`."""
        powers, replaced = dict(fact.powers), {}
        sizes = call.name not in operations.SCALINGS and any(dim is not None for dim in fact.dims)
        for position, number in call.numbers():
            power = powers.get(position, 0)
            if power is None and number:
                return function, None
            if power:
                whole = number * self._reductions.scale**power
                exact = isinstance(number, int) and abs(whole - round(whole)) < 1e-6
                replaced[position] = round(whole) if exact else whole
                constants.append(f"{whole:.6g}")
            elif not sizes or isinstance(number, float):
                constants.append(number if number == number else "nan")
        if not replaced:
            return function, fact

        def with_whole_numbers(*args: Any, **kwargs: Any) -> Any:
            args = tuple(replaced.get(at, value) for at, value in enumerate(args))
            return function(*args, **{key: replaced.get(key, value) for key, value in kwargs.items()})

        return with_whole_numbers, fact

    def _classify(
        self, call: Call, fact: Fact, inputs: list[Node], function: Callable[..., Any], proceed: Proceed | None
    ) -> _Outcome:
        why = inherited(call.name, inputs, call.place)
        selects = fact.obstacle is not None and fact.obstacle.endswith(DYNAMIC)
        self.selects |= selects
        # Rows that a mask has picked can be picked again from all rows, and the same goes for what follows from them.
        follows = self.selects and {node.kind for node in inputs} - {Kind.SHARED} == {Kind.DERIVED}
        if (
            why is None
            and (selects or follows)
            and self._inside is None
            and all(power != 0 for _, power in fact.powers)
        ):
            return self._derived(call, inputs, function, proceed, DYNAMIC)
        if (why := why or fact.obstacle) is not None:
            return _Outcome(Kind.OPAQUE, why=why)
        if call.kwargs.get("generator") is not None:
            return _Outcome(Kind.OPAQUE, why=f"{call.place()} draws from a generator of its own")
        kinds = {node.kind for node in inputs}
        gives_rows = any(dim is not None for dim in fact.dims)
        if Kind.ESTIMATE in kinds or Kind.DERIVED in kinds:
            if gives_rows:
                why = next((node.why for node in inputs if str(node.why).endswith(DYNAMIC)), None)
                return _Outcome(Kind.OPAQUE, why=why or f"{call.place()} applies a statistic of the batch to its rows")
            varying = [node.kind is not Kind.SHARED for node in inputs]
            linear = kinds <= {Kind.SHARED, Kind.ESTIMATE} and operations.is_linear(call.name, varying, call.kwargs)
            if linear and fact.floating:
                return _Outcome(Kind.ESTIMATE)
            return self._derived(call, inputs, function, proceed, "is not linear in a sum or mean over rows")
        if not gives_rows and fact.dims and kinds - {Kind.SHARED}:
            return self._reduction(call, fact, inputs, function, proceed)
        if gives_rows:
            positions = fact.positional or (Kind.POSITIONS in kinds and Kind.ROWS not in kinds)
            recipe = None if fact.random or proceed is None else recipes.recipe_for(call, function, inputs)
            return _Outcome(Kind.POSITIONS if positions else Kind.ROWS, recipe=recipe)
        recipe = None if proceed is None else recipes.recipe_for(call, function, inputs)
        if not fact.random:
            return _Outcome(Kind.SHARED, recipe=recipe)
        if recipe is None:
            return _Outcome(Kind.OPAQUE, why=f"{call.place()} draws once for the whole batch")
        return _Outcome(Kind.SHARED, partial(self._reductions.drawn_once, call, function))

    def _reduction(
        self, call: Call, fact: Fact, inputs: list[Node], function: Callable[..., Any], proceed: Proceed | None
    ) -> _Outcome:
        name, kwargs, first = call.name, call.kwargs, inputs[0]
        # A function that is recomputed for the backward pass, or has one of its own, would not repeat a change.
        fixed = proceed is None or not torch._C._is_fwd_grad_enabled() or _saving_hooks(True) is not None
        if fixed or any(kwargs.get(key) is not None for key in ("out", "size_average", "reduce")):
            return _Outcome(Kind.OPAQUE, why=f"{call.place()} reduces over rows in a way that cannot be followed")
        if any(node.kind is Kind.POSITIONS for node in inputs):
            return _Outcome(Kind.OPAQUE, why=f"{call.place()} depends on where a row stands in the batch")
        if name in operations.STATISTICS and len(inputs) == 1 and first.recipe is not None:
            total = partial(self._reductions.total, call.address, first, function, call.args[1:], kwargs)
            return _Outcome(
                Kind.SHARED, partial(self._reductions.checked, call, first, total), Recipe(total, (), {}, ())
            )
        averaged = kwargs.get("reduction") != "sum"
        weighted = name in operations.DIVIDED_BY_WEIGHT and kwargs.get("weight") is not None
        if name in operations.CLASS_LOSSES and averaged and not call.tensors[1].is_floating_point():
            return _Outcome(Kind.ESTIMATE, partial(self._reductions.class_loss, call, inputs[1], function))
        losses = name in operations.CLASS_LOSSES or name in operations.ELEMENTWISE_LOSSES
        if name == "mean" or (losses and averaged and not weighted):
            return _Outcome(Kind.ESTIMATE)
        if (name in operations.SUMS and fact.floating) or (losses and not averaged):
            return _Outcome(Kind.ESTIMATE, partial(self._reductions.scaled, function))
        why = f"{call.place()} is no sum or mean over rows"
        if (name in operations.SUMS or name in operations.EXTREMES) and len(fact.dims) == len(inputs) == 1:
            if (pick := operations.EXTREMES.get(name)) is None:
                return _Outcome(Kind.DERIVED, why=why, combine=_add)
            return _Outcome(Kind.DERIVED, why=why, combine=lambda values: pick(torch.stack(values), 0))
        return self._derived(call, inputs, function, proceed, "is no sum or mean over rows")

    def _derived(
        self, call: Call, inputs: list[Node], function: Callable[..., Any], proceed: Proceed | None, problem: str
    ) -> _Outcome:
        why = next((node.why for node in inputs if node.kind is Kind.DERIVED), None) or f"{call.place()} {problem}"
        pairs = list(zip(inputs, call.tensors, strict=True))
        large = any(node.kind is not Kind.DERIVED and tensor.numel() > _KEPT_ELEMENTS for node, tensor in pairs)
        long = any(node.kind is Kind.DERIVED and node.depth > recipes.LONGEST_RECIPE for node in inputs)
        if proceed is None or large or long:
            return _Outcome(Kind.OPAQUE, why=why)
        operands = [
            node if node.kind is Kind.DERIVED else Kept(proceed("keep", _copy, (tensor,), {}), self._combiner(node))
            for node, tensor in pairs
        ]
        return _Outcome(
            Kind.DERIVED, recipe=Recipe(function, *recipes.template(call), operands, call.in_place), why=why
        )

    def _combiner(self, node: Node) -> Callable[[list[Any]], Tensor]:
        if node.kind is Kind.ESTIMATE:
            return partial(mean, weights=self.shared.sizes)
        return (lambda values: values[-1]) if node.dim is None else partial(torch.cat, dim=node.dim)

    def _label(
        self,
        call: Call,
        fact: Fact | None,
        inputs: list[Node],
        outputs: list[Tensor],
        outcome: _Outcome,
        constants: list[Any],
        rewritten: bool = False,
    ) -> list[Node]:
        signatures = [node.signature for node in inputs]
        signature = hash(
            (call.address[:2], *constants, *(sorted(signatures) if call.name == "compare" else signatures))
        )
        operands = outcome.recipe.operands if outcome.recipe is not None else ()
        depth = 1 + max([operand.depth for operand in operands if type(operand) is Node], default=0)
        suspect = self.suspect
        if self.shared.lenient:
            suspect = next((node.suspect for node in inputs if node.suspect), suspect)
        self._eventful |= outcome.kind not in _PLAIN
        self.straight &= not rewritten and outcome.kind is not Kind.DERIVED and outcome.kind is not Kind.OPAQUE
        nodes = []
        for index, tensor in enumerate(outputs):
            dim = fact.dims[index] if fact is not None and index < len(fact.dims) else None
            kind = Kind.SHARED if dim is None and outcome.kind in _PLAIN else outcome.kind
            recipe = outcome.recipe._replace(output=index) if outcome.recipe is not None and index else outcome.recipe
            node = Node(self, kind, dim, signature + index, recipe)
            node.why, node.suspect, node.block, node.depth = outcome.why, suspect, self._inside, depth
            if self.shared.lenient and kind is Kind.OPAQUE and dim is not None:
                node.kind, node.suspect = Kind.ROWS, suspect or outcome.why
            nodes.append(node)
            # A cast that had nothing to do returns its argument, and a weight must not become this micro-batch's own.
            older = (
                any(tensor is given for given in call.tensors) and getattr(self.label(tensor), "owner", 0) is not self
            )
            if not older:
                self.shared.labels.set(tensor, node)
        if self.laboratory is not None:
            rounds, floating = any(t.is_floating_point() for t in call.tensors), fact is None or fact.floating
            sampled = not call.name.startswith("block ") and not call.name.endswith(".apply")
            mixes = outcome.kind is Kind.OPAQUE and any(node.kind is Kind.ROWS for node in nodes)
            place = partial(str, call.place())
            self.traced.append(Traced(call.address, place, inputs, nodes, floating, rounds, sampled, rewritten, mixes))
        return nodes

    def _read(self, call: Call, read: Callable[[], Any]) -> Any:
        inputs, result = [self._input(tensor) for tensor in call.tensors], read()
        self.straight, self._eventful = False, True  # Whatever it reads may one day change its path.
        if all(node.kind is Kind.SHARED for node in inputs):
            return result
        if len(inputs) == 1 and inputs[0].kind in (Kind.ESTIMATE, Kind.DERIVED) and isinstance(result, (int, float)):
            if call.address in self.shared.nudged and self._first:
                result += NUDGE if inputs[0].kind is Kind.DERIVED else NUDGE * self._reductions.scale
            self.reads.append(Read(result, inputs[0], call.place(), call.address))
        elif self.suspect is None:
            opaque = next((node.why for node in inputs if node.kind is Kind.OPAQUE), None)
            self.suspect = opaque or f"{call.place()} hands values of the rows to Python"
        return result

    def _enclosed(self, call: Call, proceed: Callable[[], Any]) -> Any:
        inputs = [self._input(tensor) for tensor in call.tensors]
        fact = self._fact(call, inputs)
        outcome = self._unknown(call, inputs) if fact is None else self._classify(call, fact, inputs, proceed, None)
        result = self.unseen(proceed)
        self._label(call, fact, inputs, call.outputs(result), outcome, [])
        return result

    def block(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        """Most calls of a step are of blocks that treat rows separately, on every rank. So this has to be quick."""
        if self.hidden or self.opens(index):
            return super().block(index, args, kwargs, proceed)
        dims, options, signature, why = [], [], [index], None
        for value in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(value)) is bool or kind is str:
                options.append(value)
            elif kind is float:
                signature.append(value)
            elif value is not None:
                for tensor in tensors_in(value):
                    node = self._input(tensor)
                    dims.append(node.dim)
                    signature.append(node.signature)
                    if node.kind not in _PLAIN:
                        why = why or node.why or f"block {index} takes a statistic of the batch"
        site = 0, f"block {index}"
        count = self._counts[site] = self._counts.get(site, -1) + 1
        each = self.shared.facts.get((site, tuple(options), tuple(dims)), {})
        fact = each.get(ALWAYS) or each.get(count)
        outputs = tensors_in(result := self.unseen(proceed))
        if fact is None or len(fact.dims) != len(outputs):
            why = self.novelty = self.novelty or "a block is called in a way that only some batches take"
        number = hash(tuple(signature))
        for at, tensor in enumerate(outputs):
            dim = fact.dims[at] if fact is not None and at < len(fact.dims) else None
            opaque = why is not None and not (self.shared.lenient and dim is not None)
            node = Node(self, Kind.OPAQUE if opaque else Kind.SHARED if dim is None else Kind.ROWS, dim, number + at)
            node.why, node.suspect = why, self.suspect or why
            self.shared.labels.set(tensor, node)
        return result

    def _block(self, call: Call, index: int, proceed: Callable[[], Any]) -> Any:
        inputs = [self._input(tensor) for tensor in call.tensors]
        fact = self._fact(call, inputs)
        self._blocks += 1
        self._inside, self._eventful = (index, self._blocks), False
        try:
            outputs = call.outputs(result := proceed())
            inputs += [self._input(tensor) for tensor in outputs]
        finally:
            self._inside = None
        if self._eventful or fact is None or fact.obstacle or any(node.kind not in _PLAIN for node in inputs):
            self.shared.watched.add(index)
        if index not in self.shared.watched:  # Only in a trial. From here on it is as if the inside had not been seen.
            nodes = self._label(call, fact, inputs, outputs, _Outcome(Kind.ROWS), [])
            for node, inner in zip(nodes, inputs[len(inputs) - len(outputs) :], strict=True):
                node.signature = inner.signature  # The next part may know by then that the block is watched.
        return result

    def copy(self, tensor: Tensor) -> Tensor:
        copy = super().copy(tensor)
        if self.label(tensor) is not None:
            self.shared.labels.set(copy, self._input(tensor))
        return copy

    def metric(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call is made again with the whole batch's arguments, so what it returns here is only for show."""
        if self.hidden:
            if self.shared.facts:
                self.novelty = self.novelty or "a metric is called on some batches only"
            return method(*args, **kwargs)
        number, self.straight, self._eventful = len(self.metric_calls), False, True
        self.metric_calls.append((method, *substitute((args, kwargs), Tensor, self.copy)))
        result = self.unseen(partial(method, *args, **kwargs))
        for index, tensor in enumerate(tensors_in(result)):
            whole = Kept(None, lambda _, at=index: tensors_in(self.shared.metric_results[number])[at])  # type: ignore[misc]
            node = Node(self, Kind.DERIVED, None, hash((number, index)), whole)
            node.why = "the value of a metric is no sum or mean over rows"
            self.shared.labels.set(tensor, node)
        return result


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
