"""What a micro-batch's tensors are to the whole batch's, and how to compute the latter."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lightning_pp.microbatch.calls import Args, Function, Kwargs, TorchCall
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
    """A call to make again. In its `arguments`, each tensor is replaced by an `Operand`."""

    function: Function
    arguments: tuple[Args, Kwargs] = ((), {})  # By position and by keyword.
    operands: Sequence[Node | Kept] = ()
    in_place: bool = False
    output: int = 0

    def make(self, values: list[Tensor]) -> Tensor:
        if self.in_place:
            values = [values[0].clone(), *values[1:]]
        args, kwargs = map_leaves(self.arguments, Operand, lambda operand: values[operand.position])
        result = self.function(*args, **kwargs)
        return values[0] if self.in_place else tensors_in(result)[self.output]


class Kept(NamedTuple):
    """A copy of a micro-batch's value, and the function that gives the whole batch's from those of all."""

    value: Any
    combine: Callable[[list[Any]], Tensor]


@dataclass(slots=True, eq=False)
class Node:
    """One tensor of one micro-batch.

    Attributes:
        signature: A hash of the calls and constants that led to it. Micro-batches that took the same path agree on it.
        recipe: For rows and shared values that follow from the batch alone, a `Recipe`, or the batch's own tensor. For
            a derived value, a `Recipe` whose operands are derived too, or `Kept`.
        why: For an opaque value, the cause.
        suspect: Why it may depend on values of this micro-batch that went through Python, where nothing is followed.
        block: The call of a block, as (index, serial), inside which it was made.
    """

    owner: object
    role: Role
    dim: int | None = None
    signature: int = 0
    recipe: Recipe | Kept | Tensor | None = None
    why: str | None = None
    suspect: str | None = None
    block: tuple[int, int] | None = None
    depth: int = 0  # The length of the longest chain of recipes behind it.

    def relabel(self, role: Role, why: str | None) -> None:
        self.role, self.why = role, why

    def keep(self, kept: Kept) -> None:
        self.recipe = kept

    def sign_as(self, other: Node) -> None:
        self.signature = other.signature


def constant(tensor: Tensor) -> Recipe:
    return Recipe(lambda: tensor)


def form_of(tensor: Tensor) -> Recipe:
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    return Recipe(lambda: torch.empty((), dtype=dtype, device=device).expand(shape))


def recipe_of(call: TorchCall, function: Function, operands: Sequence[Node | Kept]) -> Recipe:
    positions = itertools.count()
    arguments = map_leaves((call.args, call.kwargs), Tensor, lambda _: Operand(next(positions)))
    return Recipe(function, arguments, operands, call.in_place)


def recipe_from_batch(call: TorchCall, function: Function, inputs: list[Node]) -> Recipe | None:
    """None unless all inputs can be computed from the batch alone."""
    for node in inputs:
        if node.recipe is None or node.depth > LONGEST_RECIPE:
            return None
    return recipe_of(call, function, inputs)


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
    Reading one makes the host wait for the device. So recipes are only checked if they are `doubtful`: if parts
    differ in size or have Python values of their own, or once the step has written to a possible view of their tensors.
    """

    def __init__(self, sizes: list[int], *, loose: bool) -> None:
        self.sizes, self.rows = sizes, sum(sizes)
        self.doubtful = loose or len(set(sizes)) > 1
        self.checks: list[tuple[Tensor, str]] = []
        self._values: dict[Hashable, Any] = {}

    def doubt(self) -> None:
        self.doubtful = True

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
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


def _on_rows(node: Node, rows: slice | list[int], known: dict[Node, Tensor]) -> Tensor:
    if node not in known:
        recipe = cast("Recipe | Tensor", node.recipe)
        if isinstance(recipe, Tensor):
            known[node] = recipe[rows]
        else:
            known[node] = recipe.make([_on_rows(cast(Node, operand), rows, known) for operand in recipe.operands])
    return known[node]


def derive(parts: Sequence[Node | Kept], known: dict[Node, Tensor]) -> Tensor:
    """The whole batch's value, from the same derived node or kept value of each micro-batch."""
    first = parts[0]
    if isinstance(first, Kept):
        return first.combine([cast(Kept, part).value for part in parts])
    if first not in known:
        recipes = [cast(Node, part).recipe for part in parts]
        if isinstance(first.recipe, Recipe):
            columns = zip(*(cast(Recipe, recipe).operands for recipe in recipes), strict=True)
            known[first] = first.recipe.make([derive(column, known) for column in columns])
        else:
            known[first] = derive(cast("list[Kept]", recipes), known)
    return known[first]
