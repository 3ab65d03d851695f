"""Choosing the schedule, and with it the placement, by simulating the candidates; and the plan that results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement, place
from lightning_pp.pipeline.lowering import Program, for_fewer, lower, with_unsharding
from lightning_pp.pipeline.ordering import order_transfers, pass_times
from lightning_pp.pipeline.route import Route, find_route
from lightning_pp.pipeline.schedules import build_forward_schedule, build_schedule, splits_backward
from lightning_pp.pipeline.simulator import Costs, simulate_schedule
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.utils.profiling import logger

# In operations: what a device computes in the time of one hand-over between stages, or of deferring one linear layer.
STAGE_OVERHEAD = {"cpu": 2e7, "cuda": 5e10}
_DEFERRAL_OVERHEAD = {"cpu": 3e6, "cuda": 5e9}
_SIMULATED_PER_STAGE = 16  # More micro-batches only lengthen the steady state.
_MARGIN = 0.98  # A later, more intricate candidate has to be this much faster.


class Candidate(NamedTuple):
    schedule: str
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    """How training steps run.

    Attributes:
        serial: Why micro-batches cannot overlap, if they cannot. Each then goes round the ring alone.
        overran: In the last batch, a micro-batch had not ended where the route does.
    """

    schedule: str
    route: Route
    profile: StepProfile
    serial: str | None = None
    overran: bool = False

    @classmethod
    def make(cls, schedule: str, profile: StepProfile, placement: Placement) -> Plan:
        route = find_route(profile.usage.uses, placement)
        reasons = [reason for first, last, reason in profile.conflicts if route.separates(first, last)]
        if not is_schedulable(route, placement):
            reasons.append(f"the step goes from rank to rank {len(route.ranks)} times")
        logger.debug("Plan: %s through ranks %s. Opaque blocks: %s.", schedule, route.ranks, sorted(profile.opaque))
        for reason in reasons:
            logger.debug("Micro-batches run one after another, because %s.", reason)
        return cls(schedule, route, profile, reasons[0] if reasons else None)


@functools.lru_cache(maxsize=128)
def build_program(
    name: str,
    route: Route,
    rank: int,
    microbatches: int,
    most: int,
    split_backward: bool,
    prefetch: bool,
    ordered: bool = False,
    unshards: bool = False,
) -> Program:
    """A rank's program for its `microbatches`, in step with a replica that has the `most`.

    Args:
        ordered: Tensors go from device to device, so communication needs one order. Only then does `prefetch` count.
        unshards: The weights are sharded.
    """
    schedule = build_schedule(name, route.ranks, most)
    program = lower(schedule[rank], route, split_backward=split_backward, reduce_first=ordered)
    if ordered:  # Before anything is left out, so that all replicas post a receive between the same reductions.
        program = order_transfers(program, rank, pass_times(schedule, route.ranks), prefetch=prefetch)
    return for_fewer(with_unsharding(program) if unshards else program, microbatches)


@functools.lru_cache(maxsize=32)
def build_forward_program(
    route: Route, costs: tuple[float, ...], rank: int, batches: int, prefetch: bool, ordered: bool
) -> Program:
    """A rank's program for the evaluation of some whole batches. `costs` are those of the chunks."""
    durations, best = Costs(_work(route, costs), 0.0, 0.0), None
    for schedule in (build_forward_schedule(route.ranks, batches, stride) for stride in (1, 2, 3)):
        time = simulate_schedule(schedule, route.ranks, durations).makespan
        best = (time, schedule) if best is None or time < best[0] * _MARGIN else best
    assert best is not None
    program = lower(best[1][rank], route, split_backward=False)
    return order_transfers(program, rank, pass_times(best[1], route.ranks), prefetch=prefetch) if ordered else program


def choose(
    candidates: Sequence[Candidate],
    model_blocks: ModelBlocks,
    split_points: Sequence[str],
    profile: StepProfile,
    microbatches: int,
    device: torch.device,
    fixed: Placement | None = None,
) -> tuple[str, Placement]:
    """The fastest candidate and its placement. With `fixed`, the weights cannot move any more."""
    if fixed is not None:
        candidates = [candidate for candidate in candidates if candidate.ranks == fixed.ranks]
    most = max(len(model_blocks.blocks), len(candidates[0].ranks))
    placements = {
        ranks: fixed or place(model_blocks, ranks, split_points, profile.usage)
        for ranks in {candidate.ranks for candidate in candidates if len(candidate.ranks) <= most}
    }
    simulated = min(microbatches, _SIMULATED_PER_STAGE * len(candidates[0].ranks))
    best: tuple[float, str, Placement] | None = None
    for name, ranks in (candidate for candidate in candidates if candidate.ranks in placements):
        placement = placements[ranks]
        route = find_route(profile.usage.uses, placement)
        time = 0.0
        if len(candidates) > 1 and is_schedulable(route, placement):
            costs = _costs(route, placement, profile, splits_backward(name), device)
            time = simulate_schedule(build_schedule(name, route.ranks, simulated), route.ranks, costs).makespan
            logger.debug("Schedule %s on ranks %s: simulated time %.3g, in units of work.", name, route.ranks, time)
        if best is None or 0 < time < best[0] * _MARGIN:
            best = time, name, placement
    assert best is not None
    return best[1:]


def is_schedulable(route: Route, placement: Placement) -> bool:
    """A step that goes round and round, as sampling does, is left to the ring."""
    return len(route.ranks) <= 16 * len(placement.ranks)


def _work(route: Route, costs: Sequence[float]) -> list[float]:
    return [0.0 if chunk is None else costs[chunk] / route.chunks.count(chunk) for chunk in route.chunks]


def _costs(route: Route, placement: Placement, profile: StepProfile, split: bool, device: torch.device) -> Costs:
    kind = "cpu" if device.type == "cpu" else "cuda"
    work = _work(route, placement.costs)
    share = min(profile.linear_share, 1.0)
    # The rest of the work is that of adding up gradients, which a weight pass does as it computes them.
    computing = min(sum(profile.usage.costs.values()) / max(sum(work), 1.0), 1.0) if split else 1.0
    extra = share * computing * _DEFERRAL_OVERHEAD[kind] / max(profile.linear_size, 1.0) if split else 0.0
    return Costs(
        forward=[cost * (1 + extra) + STAGE_OVERHEAD[kind] for cost in work],
        backward=[cost * (2 - share + extra) + STAGE_OVERHEAD[kind] for cost in work],
        weight=[cost * share * computing for cost in work],
    )
