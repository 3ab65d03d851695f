"""Which stage each block belongs to, and which ranks hold each weight."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import nn

from lightning_pp.partition.balance import balance
from lightning_pp.partition.blocks import ModelBlocks, Weight, find_twins

# What accumulating and updating one trainable parameter costs for a micro-batch, in forward operations.
_PARAMETER_COST = 30
# Before a step has been seen: the rows or tokens that a micro-batch is taken to have.
_ASSUMED_TOKENS = 1024
# A stage gets copies of weights that it reads from up to this many other blocks. With more, the step visits them.
_MOST_LENDERS = 2


class Use(NamedTuple):
    """A call of `block` or, if that is None, an operation on `weights`. Inside a block, its `position` is odd."""

    position: int
    block: int | None
    weights: tuple[int, ...] = ()


@dataclass(frozen=True)
class Usage:
    """What one step was seen to do: its uses in order, the cost at each position, and the weights that it changed."""

    uses: tuple[Use, ...]
    costs: dict[int, float]
    written: frozenset[int]


@dataclass(frozen=True)
class Placement:
    """A *chunk* is a run of blocks on one rank. It is a stage, unless the step passes over it more than once.

    Attributes:
        ranks: The pipeline rank of each chunk.
        order: The blocks in the order of their use.
        chunk_of: The chunk of each block.
        owner_of: For each weight, the chunk whose rank updates it.
        holders: For each weight, the ranks that have its values: the owner, and any with a copy.
        costs: The estimated cost of each chunk.
    """

    ranks: tuple[int, ...]
    order: tuple[int, ...]
    chunk_of: tuple[int, ...]
    owner_of: tuple[int, ...]
    holders: tuple[frozenset[int], ...]
    costs: tuple[float, ...]

    def owner(self, weight: int) -> int:
        return self.ranks[self.owner_of[weight]]

    def holding(self, weights: Iterable[int]) -> frozenset[int]:
        return frozenset.intersection(*(self.holders[weight] for weight in weights))


def place(
    model_blocks: ModelBlocks, ranks: Sequence[int], split_points: Sequence[str] = (), usage: Usage | None = None
) -> Placement:
    """Place by a `usage` or, without one, by the order of registration and the sizes of the weights."""
    blocks, weights = model_blocks.blocks, model_blocks.weights
    if len(ranks) == 1:
        order, here = tuple(range(len(blocks))), (frozenset({0}),) * len(weights)
        return Placement((0,), order, (0,) * len(blocks), (0,) * len(weights), here, (1.0,))

    calls, costs, readers = _estimate(model_blocks, usage or guess_usage(model_blocks))
    for weight in weights:
        costs[weight.home] += weight.tensor.numel() * (_PARAMETER_COST if weight.tensor.requires_grad else 1)
    twins = find_twins(model_blocks, set(range(len(blocks))) - set(calls))
    if len(blocks) - len(twins) < len(ranks):
        twins = {}
    for copy, original in twins.items():
        costs[original] += costs[copy]
    units = list(dict.fromkeys(twins.get(block, block) for block in calls))
    for block in range(len(blocks)):  # One that was not called follows the block registered before it.
        if block not in twins and block not in units:
            before = next((units.index(other) for other in reversed(range(block)) if other in units), -1)
            units.insert(before + 1, block)

    unit_costs = [costs[unit] for unit in units]
    starts = _chosen_starts(model_blocks, split_points, units, twins) if split_points else balance(unit_costs, ranks)
    spans = list(itertools.pairwise([*starts, len(units)]))
    chunks = {unit: chunk for chunk, (start, end) in enumerate(spans) for unit in units[start:end]}
    chunk_of = tuple(chunks[twins.get(block, block)] for block in range(len(blocks)))

    owner_of, holders = [], []
    for index, weight in enumerate(weights):
        users = [chunk_of[block] for block in (*weight.blocks, *readers.get(index, ()))] or [chunk_of[weight.home]]
        # Of the blocks that share a weight, the first stage's runs backward last, so the others' gradients are ready.
        owner_of.append(min(users[: len(weight.blocks)] or users))
        holders.append(frozenset(ranks if weight.everywhere else (ranks[chunk] for chunk in users)))
    chunk_costs = tuple(sum(unit_costs[start:end]) for start, end in spans)
    return Placement(tuple(ranks), (*units, *twins), chunk_of, tuple(owner_of), tuple(holders), chunk_costs)


def extend(placement: Placement, weights: Sequence[Weight]) -> Placement:
    """Add weights that are new. One outside the blocks goes to all ranks, since it is not known which will use it."""
    users = [
        [placement.chunk_of[block] for block in weight.blocks] or range(len(placement.ranks)) for weight in weights
    ]
    holders = (frozenset(placement.ranks[chunk] for chunk in chunks) for chunks in users)
    return replace(placement, owner_of=(*placement.owner_of, *map(min, users)), holders=(*placement.holders, *holders))


def guess_usage(model_blocks: ModelBlocks) -> Usage:
    """A step that calls each block once, in the order of registration, and only multiplies by its weights."""
    costs = {}
    for index, (_, block) in enumerate(model_blocks.blocks):
        products = (module for module in block.modules() if not isinstance(module, (nn.Embedding, nn.EmbeddingBag)))
        costs[2 * index] = 2.0 * _ASSUMED_TOKENS * sum(p.numel() for m in products for p in m.parameters(recurse=False))
    return Usage(tuple(Use(position, position // 2) for position in costs), costs, frozenset())


def _estimate(model_blocks: ModelBlocks, usage: Usage) -> tuple[list[int], dict[int, float], dict[int, list[int]]]:
    """The blocks in the order of their calls, their costs, and for each weight the other blocks that read it."""
    weights = model_blocks.weights
    called = {use.block for use in usage.uses}
    lenders = Counter(
        position for position, _ in {(use.position, weights[w].home) for use in usage.uses for w in use.weights}
    )
    calls: list[int] = []
    sharing: dict[int, list[int]] = {}  # The blocks that bear the cost of each position.
    readers: dict[int, list[int]] = {}
    for position, block, used in usage.uses:
        # A block whose `forward` is never called counts as called wherever its weights are used.
        working = [weights[w].home for w in used if weights[w].blocks and weights[w].home not in called]
        for worker in [block] if block is not None else working * (position % 2 == 0):
            calls.append(worker)
            sharing.setdefault(position, []).append(worker)
        for w in used:
            if not weights[w].blocks and w in usage.written and w in readers:
                continue
            if not weights[w].blocks or position % 2 or (lenders[position] <= _MOST_LENDERS and w not in usage.written):
                readers.setdefault(w, []).append(calls[-1] if calls else -1)
    first = calls[0] if calls else 0
    costs = dict.fromkeys(range(len(model_blocks.blocks)), 0.0)
    bearers = [first]
    for position in sorted({*usage.costs, *sharing}):
        bearers = sharing.get(position, bearers[-1:])
        for block in bearers:
            costs[block] += usage.costs.get(position, 0.0) / len(bearers)
    return calls, costs, {w: [first if block < 0 else block for block in found] for w, found in readers.items()}


def _chosen_starts(
    model_blocks: ModelBlocks, points: Sequence[str], units: list[int], twins: dict[int, int]
) -> list[int]:
    names = [name for name, _ in model_blocks.model.named_modules(remove_duplicate=False)]
    block_names = {name: index for index, (name, _) in enumerate(model_blocks.blocks)}
    starts = {0}
    for point in points:
        following = [block_names[name] for name in names[names.index(point) :] if name in block_names]
        found = model_blocks.blocks_under(model_blocks.model.get_submodule(point)) or following[:1]
        start = min((units.index(twins.get(block, block)) for block in found), default=0)
        if start in starts:
            choices = ", ".join(model_blocks.blocks[unit].name for unit in units[1:])
            raise ValueError(
                f"The split point {point!r} would leave a stage without parameters. Name the modules at which the "
                f"second and later stages begin, out of {choices}."
            )
        starts.add(start)
    return sorted(starts)
