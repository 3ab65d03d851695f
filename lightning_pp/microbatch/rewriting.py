"""Changing a micro-batch's reductions over rows so that they stand for the whole batch's.

    a mean                          is left as it is
    a sum                           is scaled up to the whole batch's rows
    cross-entropy                   is summed, scaled up, and divided by the whole batch's count of targets
    a statistic of the batch alone  (a mask's sum, whether anything is padded) is computed on all rows
    `len(x)` in arithmetic          is the whole batch's

A loss that is affine in these has the whole batch's gradient, if each micro-batch counts by its share of the rows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.microbatch import graph, operations
from lightning_pp.microbatch.calls import Address, Args, Function, Kwargs, Proceed, TorchCall
from lightning_pp.microbatch.graph import Fact, Kept, Node, Recipe, Role, Totals, inherited
from lightning_pp.microbatch.merging import mean
from lightning_pp.microbatch.survey import DYNAMIC
from lightning_pp.utils.dtypes import widened
from lightning_pp.utils.torch_compat import is_forward_ad_enabled, saved_tensors_hooks

_KEPT_ELEMENTS = 1 << 16  # The most that are copied from one tensor in order to compute a report.


def _add(values: list[Tensor]) -> Tensor:
    return torch.stack(values).sum(0)


def is_additive(node: Node) -> bool:
    return node.role is Role.ESTIMATE or (isinstance(node.recipe, Kept) and node.recipe.combine is _add)


class Outcome(NamedTuple):
    role: Role
    function: Function | None = None  # In place of the call's own.
    recipe: Recipe | None = None
    why: str | None = None
    combine: Callable[[list[Any]], Tensor] | None = None  # Its result is kept, to be combined by this.


class Rewriter:
    """Tells, for each call of micro-batch `index`, the role of its result and the function to call in its place.

    Attributes:
        selects: The step has made a tensor whose size depends on the data.
    """

    def __init__(self, totals: Totals, index: int) -> None:
        self._totals, self._start, self._rows = totals, sum(totals.sizes[:index]), totals.sizes[index]
        self.scale, self.selects = totals.rows / self._rows, False

    def with_whole_numbers(
        self, call: TorchCall, fact: Fact, function: Function, constants: list[Any]
    ) -> tuple[Function, Fact | None]:
        """Give the call the whole batch's numbers, and add those that all micro-batches must share to `constants`."""
        powers, replaced = dict(fact.powers), {}
        sizes = call.name not in operations.SCALINGS and any(dim is not None for dim in fact.dims)
        for position, number in call.numbers():
            power = powers.get(position, 0)
            if power is None and number:
                return function, None
            if power:
                whole = number * self.scale**power
                exact = isinstance(number, int) and abs(whole - round(whole)) < 1e-6
                replaced[position] = round(whole) if exact else whole
                constants.append(f"{whole:.6g}")
            elif not sizes or isinstance(number, float):
                constants.append(number if number == number else "nan")
        if not replaced:
            return function, fact

        def adjusted(*args: Any, **kwargs: Any) -> Any:
            args = tuple(replaced.get(at, value) for at, value in enumerate(args))
            return function(*args, **{key: replaced.get(key, value) for key, value in kwargs.items()})

        return adjusted, fact

    def classify(
        self,
        call: TorchCall,
        fact: Fact,
        inputs: list[Node],
        function: Function,
        proceed: Proceed | None,
        in_block: bool,
    ) -> Outcome:
        """`proceed` is None for an autograd function, which can be neither replaced nor repeated."""
        why = inherited(call.name, inputs, call.place)
        selects = fact.obstacle is not None and fact.obstacle.endswith(DYNAMIC)
        self.selects |= selects
        # Rows that a mask has picked can be picked again from all rows, and the same goes for what follows from them.
        follows = self.selects and {node.role for node in inputs} - {Role.SHARED} == {Role.DERIVED}
        if why is None and (selects or follows) and not in_block and all(power != 0 for _, power in fact.powers):
            return self._derived(call, inputs, function, proceed, DYNAMIC)
        if (why := why or fact.obstacle) is not None:
            return Outcome(Role.OPAQUE, why=why)
        if call.kwargs.get("generator") is not None:
            return Outcome(Role.OPAQUE, why=f"{call.place()} draws from a generator of its own")
        roles = {node.role for node in inputs}
        gives_rows = any(dim is not None for dim in fact.dims)
        if Role.ESTIMATE in roles or Role.DERIVED in roles:
            if gives_rows:
                why = next((node.why for node in inputs if str(node.why).endswith(DYNAMIC)), None)
                return Outcome(Role.OPAQUE, why=why or f"{call.place()} applies a statistic of the batch to its rows")
            varying = [node.role is not Role.SHARED for node in inputs]
            linear = roles <= {Role.SHARED, Role.ESTIMATE} and operations.is_linear(call.name, varying, call.kwargs)
            if linear and fact.floating:
                return Outcome(Role.ESTIMATE)
            return self._derived(call, inputs, function, proceed, "is not linear in a sum or mean over rows")
        if not gives_rows and fact.dims and roles - {Role.SHARED}:
            return self._reduction(call, fact, inputs, function, proceed)
        if gives_rows:
            positions = fact.positional or (Role.POSITIONS in roles and Role.ROWS not in roles)
            recipe = None if fact.random or proceed is None else graph.recipe_from_batch(call, function, inputs)
            return Outcome(Role.POSITIONS if positions else Role.ROWS, recipe=recipe)
        recipe = None if proceed is None else graph.recipe_from_batch(call, function, inputs)
        if not fact.random:
            return Outcome(Role.SHARED, recipe=recipe)
        if recipe is None:
            return Outcome(Role.OPAQUE, why=f"{call.place()} draws once for the whole batch")
        return Outcome(Role.SHARED, partial(self._drawn_once, call, function))

    def _reduction(
        self, call: TorchCall, fact: Fact, inputs: list[Node], function: Function, proceed: Proceed | None
    ) -> Outcome:
        name, kwargs, first = call.name, call.kwargs, inputs[0]
        # A function that is recomputed for the backward pass, or has one of its own, would not repeat a change.
        fixed = proceed is None or not is_forward_ad_enabled() or saved_tensors_hooks() is not None
        if fixed or any(kwargs.get(key) is not None for key in ("out", "size_average", "reduce")):
            return Outcome(Role.OPAQUE, why=f"{call.place()} reduces over rows in a way that cannot be followed")
        if any(node.role is Role.POSITIONS for node in inputs):
            return Outcome(Role.OPAQUE, why=f"{call.place()} depends on where a row stands in the batch")
        if name in operations.STATISTICS and len(inputs) == 1 and first.recipe is not None:
            total = partial(self._total, call.address, first, function, call.args[1:], kwargs)
            return Outcome(Role.SHARED, partial(self._checked, call, first, total), Recipe(total))
        averaged = kwargs.get("reduction") != "sum"
        weighted = name in operations.DIVIDED_BY_WEIGHT and kwargs.get("weight") is not None
        if name in operations.CLASS_LOSSES and averaged and not call.tensors[1].is_floating_point():
            return Outcome(Role.ESTIMATE, partial(self._class_loss, call, inputs[1], function))
        losses = name in operations.CLASS_LOSSES or name in operations.ELEMENTWISE_LOSSES
        if name == "mean" or (losses and averaged and not weighted):
            return Outcome(Role.ESTIMATE)
        if (name in operations.SUMS and fact.floating) or (losses and not averaged):
            return Outcome(Role.ESTIMATE, partial(self._scaled, function))
        why = f"{call.place()} is no sum or mean over rows"
        if (name in operations.SUMS or name in operations.EXTREMES) and len(fact.dims) == len(inputs) == 1:
            if (pick := operations.EXTREMES.get(name)) is None:
                return Outcome(Role.DERIVED, why=why, combine=_add)
            return Outcome(Role.DERIVED, why=why, combine=lambda values: pick(torch.stack(values), 0))
        return self._derived(call, inputs, function, proceed, "is no sum or mean over rows")

    def _derived(
        self, call: TorchCall, inputs: list[Node], function: Function, proceed: Proceed | None, problem: str
    ) -> Outcome:
        why = next((node.why for node in inputs if node.role is Role.DERIVED), None) or f"{call.place()} {problem}"
        pairs = list(zip(inputs, call.tensors, strict=True))
        large = any(node.role is not Role.DERIVED and tensor.numel() > _KEPT_ELEMENTS for node, tensor in pairs)
        long = any(node.role is Role.DERIVED and node.depth > graph.LONGEST_RECIPE for node in inputs)
        if proceed is None or large or long:
            return Outcome(Role.OPAQUE, why=why)
        operands = [
            node if node.role is Role.DERIVED else Kept(keep(tensor, proceed), self._combiner(node))
            for node, tensor in pairs
        ]
        return Outcome(Role.DERIVED, recipe=graph.recipe_of(call, function, operands), why=why)

    def _combiner(self, node: Node) -> Callable[[list[Any]], Tensor]:
        if node.role is Role.ESTIMATE:
            return partial(mean, weights=self._totals.sizes)
        return (lambda values: values[-1]) if node.dim is None else partial(torch.cat, dim=node.dim)

    # The replacements, which only the rank that computes a call runs.

    def _scaled(self, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        return function(*args, **kwargs) * self.scale

    def _all_rows(self, address: Address, node: Node) -> Tensor:
        return self._totals.once(("rows", address), lambda: self._totals.all_rows(node, self._rows))

    def _total(self, address: Address, node: Node, function: Function, args: Args, kwargs: Kwargs) -> Any:
        total = self._totals.once(address, lambda: function(self._all_rows(address, node), *args, **kwargs))
        return total.clone() if isinstance(total, Tensor) else type(total)([item.clone() for item in total])

    def _checked(self, call: TorchCall, node: Node, result: Callable[[], Any], rows: Tensor, *_: Any, **__: Any) -> Any:
        """`result`, with a check that the recipe of `node` gives `rows`. After a write through a view it may not."""
        if not self._totals.doubtful and node.suspect is None:
            return result()
        assert node.dim is not None
        each = rows.shape[node.dim] // self._rows
        expected = self._all_rows(call.address, node).narrow(node.dim, self._start * each, self._rows * each)
        same = expected.isclose(rows, 1e-3, 1e-5, equal_nan=True) if rows.is_floating_point() else expected == rows
        self._totals.checks.append((~same.all(), f"{call.place()} needs a count that is not known beforehand"))
        return result()

    def _class_loss(
        self, call: TorchCall, node: Node, function: Function, scores: Tensor, target: Tensor, **kwargs: Any
    ) -> Any:
        weight, ignored = kwargs.get("weight"), kwargs.get("ignore_index", -100)
        if node.recipe is None:  # The targets are not known beforehand, so all of them have to count alike.
            uneven = (target == ignored).any() | (False if weight is None else (weight != weight[0]).any())
            self._totals.checks.append((uneven, f"{call.place()} needs a count that is not known beforehand"))
            return function(scores, target, **kwargs)

        def count() -> Tensor:
            targets = self._all_rows(call.address, node)
            valid = targets != ignored
            return valid.sum() if weight is None else (weight[targets * valid] * valid).sum(dtype=torch.float64)

        total = self._checked(call, node, partial(self._totals.once, call.address, count), target)
        losses = function(scores, target, **{**kwargs, "reduction": "none"})
        wide = widened(losses.dtype)
        return (losses.sum(dtype=wide) * self.scale / total.to(wide)).to(losses.dtype)

    def _drawn_once(self, call: TorchCall, function: Function, *args: Any, **kwargs: Any) -> Tensor:
        first = self._totals.once(call.address, lambda: function(*args, **kwargs).clone())
        return args[0].copy_(first) if call.in_place else first.clone()


def keep(tensor: Tensor, proceed: Proceed) -> Tensor:
    """A copy that every rank has once the step has ended."""
    return proceed("keep", lambda tensor: tensor.detach().clone(), (tensor,), {})
