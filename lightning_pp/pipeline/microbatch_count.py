"""How many micro-batches pay. More of them fill the pipeline better and hold less memory, but each has a fixed cost.

Costs are counts of operations, not times, so all ranks and all runs choose alike.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lightning_pp.pipeline.planner import STAGE_OVERHEAD, Candidate
from lightning_pp.pipeline.schedules import build_schedule
from lightning_pp.pipeline.simulator import simulate_schedule

# In operations: what a device computes in the time of one torch call, and of reading or adding to one parameter.
_CALL_OVERHEAD = {"cpu": 3e5, "cuda": 1e9}
_PARAMETER_COST = 30
_MARGIN = 0.98  # Fewer micro-batches take more memory, so they have to be this much faster.


class Workload(NamedTuple):
    """A forward pass over a whole batch: its `operations`, and the torch `calls` and `parameters` of any part."""

    operations: float
    calls: int
    parameters: int


def choose_count(candidates: Sequence[Candidate], work: Workload, most: int, device_type: str) -> int:
    """The multiple of the pipeline's size, up to `most`, with which the best candidate is fastest."""
    kind, ranks = "cpu" if device_type == "cpu" else "cuda", max(candidates[0].ranks) + 1
    fixed = work.calls * _CALL_OVERHEAD[kind] + work.parameters * _PARAMETER_COST

    def overhead(candidate: Candidate) -> float:
        return fixed + len(candidate.ranks) * STAGE_OVERHEAD[kind]

    def time(candidate: Candidate, count: int) -> float:
        return _passes(candidate, count) * (work.operations / count + overhead(candidate)) / len(candidate.ranks)

    if most * max(map(overhead, candidates)) <= (1 - _MARGIN) * work.operations:  # No simulation could gain enough.
        return most
    times = {count: min(time(each, count) for each in candidates) for count in (*range(ranks, most, ranks), most)}
    return max(count for count, each in times.items() if each * _MARGIN <= min(times.values()))


@functools.cache
def _passes(candidate: Candidate, count: int) -> float:
    """A batch's time, if each pass of a stage takes 1."""
    schedule, ranks = candidate
    return simulate_schedule(build_schedule(schedule, ranks, count), ranks).makespan
