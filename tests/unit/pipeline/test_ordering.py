"""Programs finish on the worst device: one on which every transfer and reduction blocks all who take part.

Nothing is then under way when a pass begins, so a pass may also synchronise the device.
`LIGHTNING_PP_ALL_SCHEDULES=1` checks every size instead of a sample.
"""

import os
import random

import pytest

from lightning_pp.pipeline.lowering import ActionKind, lower_ring, lower_way_back
from lightning_pp.pipeline.planner import build_forward_program, build_program
from lightning_pp.pipeline.route import Route
from lightning_pp.pipeline.schedules import SCHEDULES, splits_backward, stage_ranks
from lightning_pp.pipeline.simulator import Costs, ScheduleError, simulate, simulate_blocking

EVERY_SIZE = bool(os.environ.get("LIGHTNING_PP_ALL_SCHEDULES"))


def programs(name, ranks, microbatches, most=None, *, prefetch=False, ordered=True, whole=()):
    route, most = Route.through(ranks), most or microbatches
    return [
        build_program(
            name, route, rank, microbatches, most, splits_backward(name) and rank not in whole, prefetch, ordered
        )
        for rank in range(max(ranks) + 1)
    ]


@pytest.mark.parametrize("size", range(2, 17) if EVERY_SIZE else [2, 3, 4, 7, 16])
@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_finishes(name, size):
    counts = range(1, 4 * size + 1)
    if size > 4 and not EVERY_SIZE:
        counts = [random.Random(name).choice(counts)]
    for count in counts:
        for prefetch in (False, True):
            replica = programs(name, stage_ranks(name, size, 2), count, prefetch=prefetch)
            simulate_blocking([replica])
            simulate_blocking([replica, replica])


def routes(name):
    """Steps may come back to a rank, as when a model is called twice."""
    rng = random.Random(name)
    for _ in range(200 if EVERY_SIZE else 10):
        size = rng.randint(2, 6)
        rest = [*range(1, size), *rng.choices(range(size), k=rng.randint(0, size))]
        yield rng, stage_ranks(name, size, rng.randint(2, 3)), rng.randint(1, 12)
        yield rng, (0, *rng.sample(rest, len(rest))), rng.randint(1, 12)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_any_route_with_replicas_that_have_fewer_microbatches(name, prefetch):
    for rng, ranks, most in routes(name):
        counts = rng.sample([most, rng.randint(1, most), 1], 3)
        whole = rng.sample(ranks, rng.randint(0, 1))  # A rank with a hook does not split its backward passes.
        simulate_blocking([programs(name, ranks, count, most, prefetch=prefetch, whole=whole) for count in counts])


@pytest.mark.parametrize("size", [2, 3, 5])
def test_the_ring_and_the_way_back_with_steps_of_different_lengths(size):
    def replica(stages, longest):
        def last_rank(stage):
            return (stages - 1) % size if stage >= stages - 1 else None

        ranks, most = (tuple(stage % size for stage in range(count)) for count in (stages, longest))
        return [
            [*lower_ring(rank, size, last_rank), *lower_way_back(rank, ranks, most.count(rank))] for rank in range(size)
        ]

    for longest in range(1, 3 * size):
        for stages in range(1, longest + 1):
            simulate_blocking([replica(stages, longest), replica(longest, longest)])
            simulate_blocking([replica(longest, longest), replica(stages, longest)])


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "gpipe"])
def test_without_the_order_schedules_deadlock(name):
    with pytest.raises(ScheduleError, match="deadlocks if communication blocks"):
        simulate_blocking([programs(name, stage_ranks(name, 3, 2), 6, ordered=False)])


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zero_bubble_v"])
def test_without_sync_recv_receives_are_posted_earlier(name):
    def lead(program):
        """How many passes lie between the posting of each receive and its use."""
        passes, posted, total = 0, {}, 0
        for action in program:
            passes += action.peer < 0 and action.kind is not ActionKind.REDUCE
            if action.kind.name.startswith(("PREFETCH", "RECV")):
                total += passes - posted.setdefault((action.kind.name[-1], action.stage, action.microbatch), passes)
        return total

    late, early = (programs(name, stage_ranks(name, 4, 2), 12, prefetch=prefetch) for prefetch in (False, True))
    assert all(lead(a) <= lead(b) for a, b in zip(late, early, strict=True))
    assert sum(map(lead, late)) < sum(map(lead, early))


@pytest.mark.parametrize("prefetch", [False, True])
def test_forward_only_programs_finish(prefetch):
    for rng, ranks, count in (case for name in SCHEDULES for case in routes(name)):
        costs, route = tuple(rng.uniform(1, 3) for _ in ranks), Route.through(ranks)
        found = [build_forward_program(route, costs, rank, count, prefetch, True) for rank in range(max(ranks) + 1)]
        simulate(found)
        simulate_blocking([found])


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zero_bubble_v"])
def test_forward_only_programs_keep_the_ranks_busy(name, size):
    ranks = stage_ranks(name, size, 2)
    found = [
        build_forward_program(Route.through(ranks), (1.0,) * len(ranks), r, 8 * size, False, False) for r in range(size)
    ]
    assert simulate(found, Costs(1.0, 0.0, 0.0)).idle_share < 0.15
