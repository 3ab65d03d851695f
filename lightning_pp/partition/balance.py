"""Cutting a sequence of costs into stages."""

from __future__ import annotations

import itertools
from collections.abc import Sequence


def balance(costs: Sequence[float], ranks: Sequence[int]) -> list[int]:
    """The index at which each stage begins, where stage `s` runs on `ranks[s]`.

    A stage is empty only if there are too few costs. The slowest stage is as fast as possible. Then cuts move for as
    long as that evens out the ranks.
    """
    count = len(ranks)
    if len(costs) <= count:
        return [min(stage, len(costs)) for stage in range(count)]
    sums = [0.0, *itertools.accumulate(costs)]

    def unevenness(starts: list[int]) -> tuple[float, float]:
        stages = [sums[end] - sums[start] for start, end in itertools.pairwise([*starts, len(costs)])]
        loads = dict.fromkeys(ranks, 0.0)
        for rank, cost in zip(ranks, stages, strict=True):
            loads[rank] += cost
        return max(loads.values()), sum(cost * cost for cost in (*loads.values(), *stages))

    low, high = max(costs), sums[-1]
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if _fill(costs, count, middle) else (middle, high)
    starts = _fill(costs, count, high * (1 + 1e-9))
    best = unevenness(starts)
    improved = True
    while improved:
        improved = False
        # Moving a run of cuts together passes a block across several stages.
        for width, first, step in itertools.product((1, 2, 3, 4), range(1, count), (-1, 1)):
            moved = [start + step * (first <= index < first + width) for index, start in enumerate(starts)]
            if all(a < b for a, b in itertools.pairwise([*moved, len(costs)])) and (score := unevenness(moved)) < best:
                starts, best, improved = moved, score, True
    return starts


def _fill(costs: Sequence[float], count: int, limit: float) -> list[int]:
    """Exactly `count` stages of at most `limit` each, or [] if there are none such."""
    starts, load = [0], 0.0
    for index, cost in enumerate(costs):
        if index and (load + cost > limit or len(costs) - index == count - len(starts)):
            starts.append(index)
            load = 0.0
        load += cost
    return starts if len(starts) == count else []
