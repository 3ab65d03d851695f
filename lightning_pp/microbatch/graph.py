"""What a micro-batch's tensors are to the whole batch's, and how to compute the latter."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_pp.microbatch.calls import TorchCall
from lightning_pp.microbatch.operations import INDEXING
from lightning_pp.utils.trees import map_leaves, tensors_in

LONGEST_RECIPE = 100


class Role(enum.Enum):
    SHARED = enum.auto()
    """The whole batch's own value: a weight, a constant, or a count that was taken over all rows."""
    ROWS = enum.auto()
    """The micro-batch's rows of it."""
    POSITIONS = enum.auto()
    """Numbers for the rows, such as `arange(len(x))`. They are good as an index and for nothing else."""
    ESTIMATE = enum.auto()
    """Its mean over the micro-batches, by rows, is the whole batch's value. A loss must have this role."""
    DERIVED = enum.auto()
    """It can be computed once all micro-batches have run, which is in time for a report but not for a gradient."""
    OPAQUE = enum.auto()
    """Nothing is known."""


class Fact(NamedTuple):
    """What the trial saw of one call.

    Attributes:
        dims: For each tensor that it returns, the dimension of the rows.
        powers: Its Python numbers that go with a power of the row count, by position. None for one that was zero.
        obstacle: Why its result is not to be trusted.
    """

    dims: tuple[int | None, ...]
    floating: bool
    powers: tuple[tuple[int | str, int | None], ...] = ()
    random: bool = False
    positional: bool = False
    obstacle: str | None = None


class Operand(NamedTuple):
    position: int


class Recipe(NamedTuple):
    """A call to make again. In `args` and `kwargs`, each tensor is replaced by an `Operand`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: Sequence[Any]
    in_place: bool = False
    output: int = 0

    def make(self, values: list[Tensor]) -> Tensor:
        if self.in_place:
            values = [values[0].clone(), *values[1:]]
        args, kwargs = map_leaves((self.args, self.kwargs), Operand, lambda operand: values[operand.position])
        result = self.function(*args, **kwargs)
        return values[0] if self.in_place else tensors_in(result)[self.output]


class Kept(NamedTuple):
    """A copy of a micro-batch's value, and the function that gives the whole batch's from those of all."""

    value: Any
    combine: Callable[[list[Any]], Tensor]


class Node:
    """One tensor of one micro-batch.

    Attributes:
        signature: A hash of the calls and constants that led to it. Micro-batches that took the same path agree on it.
        recipe: For rows and shared values that follow from the batch alone, a `Recipe`, or the batch's own tensor. For
            a derived value, a `Recipe` whose operands are derived too, or `Kept`.
        why: For an opaque value, the cause.
        suspect: Why it may depend on the micro-batch's values by way of Python.
        block: The call of a block, as (index, serial), inside which it was made.
    """

    __slots__ = ("block", "depth", "dim", "owner", "recipe", "role", "signature", "suspect", "why")

    def __init__(self, owner: object, role: Role, dim: int | None, signature: int, recipe: Any = None) -> None:
        self.owner, self.role, self.dim, self.signature, self.recipe = owner, role, dim, signature, recipe
        self.depth = 0
        self.why: str | None = None
        self.suspect: str | None = None
        self.block: tuple[int, int] | None = None


def constant(tensor: Tensor) -> Recipe:
    return Recipe(lambda: tensor, (), {}, ())


def form_of(tensor: Tensor) -> Recipe:
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    return Recipe(lambda: torch.empty((), dtype=dtype, device=device).expand(shape), (), {}, ())


def template(call: TorchCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positions = itertools.count()
    return map_leaves((call.args, call.kwargs), Tensor, lambda _: Operand(next(positions)))


def recipe_for(call: TorchCall, function: Callable[..., Any], inputs: list[Node]) -> Recipe | None:
    for node in inputs:
        if node.recipe is None or node.depth > LONGEST_RECIPE:
            return None
    return Recipe(function, *template(call), inputs, call.in_place)


def inherited(name: str, inputs: Sequence[Node], place: Callable[[], str]) -> str | None:
    """Why a call's result is opaque whatever the call does."""
    for node in inputs:
        if node.role is Role.OPAQUE:
            return node.why
    positions = name not in INDEXING and any(node.role is Role.POSITIONS for node in inputs)
    if positions and any(node.role is not Role.SHARED and node.role is not Role.POSITIONS for node in inputs):
        return f"{place()} depends on where a row stands in the batch"
    return None


class Totals:
    """What the micro-batches of one batch need from all of its rows. Each value is computed by the first to ask.

    `checks` has the assumptions that were made about values: a flag that is true if one failed, and a message.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.checks: list[tuple[Tensor, str]] = []
        self._values: dict[Any, Any] = {}

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._values:
            self._values[key] = compute()
        return self._values[key]

    @torch.no_grad()
    def all_rows(self, node: Node, size: int) -> Tensor:
        """The whole batch's value of a node that a micro-batch of `size` rows made.

        Its recipe may hold that size, as in `x.view(len(x), -1)`, so it is run on one such window after another.
        """
        if isinstance(node.recipe, Tensor):
            return node.recipe
        assert node.dim is not None
        windows = []
        for start in range(0, self.rows, size):
            full = start + size <= self.rows
            rows = slice(start, start + size) if full else [min(start + row, self.rows - 1) for row in range(size)]
            windows.append(_on_rows(node, rows, {}))
        return torch.cat(windows, node.dim).narrow(node.dim, 0, windows[0].shape[node.dim] // size * self.rows)


def _on_rows(node: Node | Tensor, rows: slice | list[int], known: dict[Node, Tensor]) -> Tensor:
    if isinstance(node, Tensor):
        return node
    if node not in known:
        recipe = node.recipe
        if isinstance(recipe, Tensor):
            known[node] = recipe[rows]
        else:
            known[node] = recipe.make([_on_rows(operand, rows, known) for operand in recipe.operands])
    return known[node]


def derive(operands: Sequence[Node | Kept], known: dict[Node, Tensor]) -> Tensor:
    """The whole batch's value, from the same derived node or kept value of each micro-batch."""
    first = operands[0]
    if isinstance(first, Kept):
        return first.combine([kept.value for kept in operands])  # type: ignore[union-attr]
    if first not in known:
        recipes = [node.recipe for node in operands]  # type: ignore[union-attr]
        if isinstance(recipes[0], Kept):
            known[first] = derive(recipes, known)
        else:
            columns = zip(*(recipe.operands for recipe in recipes), strict=True)
            known[first] = recipes[0].make([derive(column, known) for column in columns])
    return known[first]
