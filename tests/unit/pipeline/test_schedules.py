import random
from collections import Counter

import pytest
from torch.distributed.pipelining import schedules as torch_schedules

from lightning_pp.pipeline.schedules import SCHEDULES, Pass, PassKind, build_schedule, splits_backward, stage_ranks
from lightning_pp.pipeline.simulator import Costs, simulate_schedule

LEARNED_ROUTES = [(0,), (0, 0), (0, 1, 0), (0, 1, 0, 1), (0, 0, 1, 1), (0, 2, 1), (0, 1, 1, 0), (0, 1, 2, 1, 2, 3)]


def check(name, route, microbatches):
    """Assert the invariants of every schedule. The simulator raises on a deadlock."""
    schedule = build_schedule(name, route, microbatches)
    kinds = list(PassKind) if splits_backward(name) else [PassKind.FORWARD, PassKind.BACKWARD]
    runs = {}
    for rank, order in enumerate(schedule):
        for kind, stage, microbatch in order:
            runs.setdefault((rank, stage, kind), []).append(microbatch)
    assert runs == {(rank, stage, k): list(range(microbatches)) for stage, rank in enumerate(route) for k in kinds}

    result = simulate_schedule(schedule, route)
    ranks = max(route) + 1
    looped = len(route) > ranks and route == tuple(range(ranks)) * (len(route) // ranks)
    if name != "gpipe":
        extra = 0 if not looped else len(route) - 1 if microbatches % ranks else ranks - 1
        assert max(result.peak_live) <= len(route) + extra, (name, route, microbatches)
    return result


def least_work(route, microbatches):
    return 3 * microbatches * max(Counter(route).values())


def text(order):
    return " ".join(f"{action.kind.value}{action.microbatch}" for action in order)


def test_an_action_prints_well():
    assert str([Pass(PassKind.WEIGHT, 2, 10)]) == "[W(2,10)]"


def test_ideal_routes():
    assert [stage_ranks(name, 2, 1) for name in ("gpipe", "1f1b", "zero_bubble")] == [(0, 1)] * 3
    assert stage_ranks("interleaved", 2, 3) == (0, 1, 0, 1, 0, 1)
    assert stage_ranks("zero_bubble_v", 3, 2) == (0, 1, 2, 2, 1, 0)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("gpipe", "F0 F1 F2 B0 B1 B2", "F0 F1 F2 B0 B1 B2"),
        ("1f1b", "F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2"),
        ("zero_bubble", "F0 F1 B0 W0 F2 B1 W1 B2 W2", "F0 B0 F1 B1 W0 F2 B2 W1 W2"),
    ],
)
def test_classic_orders(name, first, second):
    assert [text(order) for order in build_schedule(name, (0, 1), 3)] == [first, second]


@pytest.mark.parametrize("name", SCHEDULES)
def test_invariants_on_ideal_routes(name):
    small = [(ranks, microbatches) for ranks in range(1, 6) for microbatches in range(1, 3 * ranks + 2)]
    for ranks, microbatches in [*small, (7, 20), (16, 1), (16, 15), (16, 47), (16, 64)]:
        for per_rank in (1, 2, 3, 4) if name == "interleaved" else (1,):
            check(name, stage_ranks(name, ranks, per_rank), microbatches)


@pytest.mark.parametrize("name", SCHEDULES)
def test_learned_routes_keep_the_busiest_rank_busy(name):
    for route in LEARNED_ROUTES:
        for microbatches in (1, 2, 3, 7, 32):
            assert check(name, route, microbatches).makespan <= least_work(route, microbatches) + 3 * len(route)


@pytest.mark.parametrize("name", SCHEDULES)
def test_invariants_on_random_routes(name):
    rng = random.Random(name)
    for _ in range(20):
        ranks, microbatches = rng.randint(1, 16), rng.choice([rng.randint(1, 8), rng.randint(1, 64)])
        rest = [*range(1, ranks), *rng.choices(range(ranks), k=rng.randint(0, ranks + 2))]
        route = (0, *rng.sample(rest, len(rest)))
        makespan = check(name, route, microbatches).makespan
        assert makespan <= 1.4 * least_work(route, microbatches) + 3 * len(route), (route, microbatches)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_bubbles_of_interleaved_and_zero_bubble_v(ranks):
    for microbatches in (2 * ranks, 2 * ranks + 1, 4 * ranks - 1):
        for name, per_rank, bubble in [("interleaved", 2, 3), ("interleaved", 3, 3), ("zero_bubble_v", 2, 1)]:
            route = stage_ranks(name, ranks, per_rank)
            assert check(name, route, microbatches).makespan == least_work(route, microbatches) + bubble * (ranks - 1)


def torch_table(cls, ranks, per_rank, microbatches):
    """torch's order, computed without the process group that its constructor needs."""
    peer, rounds = object.__new__(cls), max(microbatches // ranks, 1)
    vars(peer).update(pp_group_size=ranks, n_local_stages=per_rank, _n_microbatches=microbatches)
    vars(peer).update(num_stages=ranks * per_rank, number_of_rounds=rounds)
    vars(peer).update(microbatches_per_round=microbatches // rounds)
    return tuple(
        tuple(
            Pass(PassKind(action.computation_type.value.replace("I", "B")), action.stage_index, action.microbatch_index)
            for action in peer._calculate_single_rank_operations(rank)
            if action is not None
        )
        for rank in range(ranks)
    )


@pytest.mark.parametrize(
    ("name", "peer", "per_rank"),
    [
        ("interleaved", "ScheduleInterleaved1F1B", 2),
        ("interleaved", "ScheduleInterleaved1F1B", 3),
        ("zero_bubble", "ScheduleInterleavedZeroBubble", 1),
        ("zero_bubble_v", "ScheduleZBVZeroBubble", 2),
    ],
)
@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 2), (2, 4), (2, 8), (3, 9), (4, 4), (4, 16), (8, 32)])
def test_at_least_as_good_as_torch(name, peer, per_rank, ranks, microbatches):
    route = stage_ranks(name, ranks, per_rank)
    table = torch_table(getattr(torch_schedules, peer), ranks, per_rank, microbatches)
    for costs in (Costs(), Costs(1, 1.25, 0.75), Costs(1, 1, 1.25), Costs(latency=0.25)):
        ours, theirs = (
            simulate_schedule(build_schedule(name, route, microbatches), route, costs),
            simulate_schedule(table, route, costs),
        )
        assert ours.makespan <= theirs.makespan
        assert max(ours.peak_live) <= max(theirs.peak_live)


@pytest.mark.parametrize(
    ("name", "route", "microbatches", "message"),
    [
        ("auto", (0, 1), 2, "Unknown schedule 'auto'"),
        ("1f1b", (), 2, "start at rank 0"),
        ("1f1b", (1, 0), 2, "start at rank 0"),
        ("1f1b", (0, 2), 2, "visit every rank"),
        ("1f1b", (0, 1), 0, "at least one micro-batch"),
    ],
)
def test_bad_arguments(name, route, microbatches, message):
    with pytest.raises(ValueError, match=message):
        build_schedule(name, route, microbatches)
