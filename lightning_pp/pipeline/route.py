"""The way of a step through the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lightning_pp.partition.placement import Placement, Use


@dataclass(frozen=True)
class Route:
    """The rank and the chunk of each stage, and the positions in the step at which the stages after the first begin.

    It starts at rank 0, visits every rank, and only moves between neighbours. A stage that is there to make this so
    passes its inputs on and has no chunk.
    """

    ranks: tuple[int, ...]
    chunks: tuple[int | None, ...]
    boundaries: tuple[int, ...] = ()

    @classmethod
    def through(cls, ranks: Sequence[int]) -> Route:
        """The route of a step that calls each chunk once."""
        return cls(tuple(ranks), tuple(range(len(ranks))))

    @cached_property
    def completes(self) -> tuple[tuple[int, ...], ...]:
        """For each stage, the chunk whose gradients are complete after its backward, if this is its first visit."""
        return tuple(
            (chunk,) if chunk is not None and self.chunks.index(chunk) == stage else ()
            for stage, chunk in enumerate(self.chunks)
        )

    @cached_property
    def stops(self) -> tuple[int | None, ...]:
        """For each stage, the chunk at which it must end although the next stage is on the same rank."""
        pairs = zip(self.ranks, self.ranks[1:], self.chunks[1:], strict=False)
        return (*(chunk if rank == following else None for rank, following, chunk in pairs), None)

    def separates(self, first: int, last: int) -> bool:
        return any(first < boundary <= last for boundary in self.boundaries)


class _Builder:
    def __init__(self, size: int) -> None:
        self.size = size
        self.ranks = [0]
        self.chunks: list[int | None] = [None]
        self.boundaries: list[int] = []

    def visit(self, rank: int, chunk: int | None, position: int) -> None:
        if rank == self.ranks[-1] and (chunk is None or self.chunks[-1] in (None, chunk)):
            self.chunks[-1] = self.chunks[-1] if chunk is None else chunk
            return
        step = 1 if (rank - self.ranks[-1]) % self.size <= self.size // 2 else -1
        while self.ranks[-1] != rank and (following := (self.ranks[-1] + step) % self.size) != rank:
            self.ranks.append(following)
            self.chunks.append(None)
        self.ranks.append(rank)
        self.chunks.append(chunk)
        self.boundaries.append(position)

    def finish(self) -> Route:
        while len(set(self.ranks)) < self.size:
            self.ranks.append((self.ranks[-1] + 1) % self.size)
            self.chunks.append(None)
        return Route(tuple(self.ranks), tuple(self.chunks), tuple(self.boundaries))


def find_route(uses: Sequence[Use], placement: Placement) -> Route:
    builder = _Builder(max(placement.ranks) + 1)
    for position, block, weights in uses:
        if block is not None:
            chunk = placement.chunk_of[block]
            builder.visit(placement.ranks[chunk], chunk, position)
            continue
        for group in [weights] if placement.holding(weights) else [(weight,) for weight in weights]:
            if builder.ranks[-1] not in (holders := placement.holding(group)):
                builder.visit(min(holders), None, position)
    return builder.finish()


def extend_route(route: Route, ranks: Sequence[int]) -> Route:
    """The route of a step that went on through `ranks` after the end of `route`."""
    builder = _Builder(max(route.ranks) + 1)
    builder.ranks, builder.chunks, builder.boundaries = list(route.ranks), list(route.chunks), list(route.boundaries)
    for rank in ranks:
        builder.visit(rank, None, route.boundaries[-1] if route.boundaries else 0)
    return builder.finish()
