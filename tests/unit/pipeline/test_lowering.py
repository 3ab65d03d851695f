"""Programs are checked by the simulator, which knows nothing of how they were made."""

import random
from collections import Counter

import pytest

from lightning_pp.pipeline.lowering import ActionKind, lower, lower_ring, lower_way_back
from lightning_pp.pipeline.planner import build_program
from lightning_pp.pipeline.route import Route
from lightning_pp.pipeline.schedules import SCHEDULES, B, F, Pass, splits_backward, stage_ranks
from lightning_pp.pipeline.simulator import ScheduleError, simulate

BACKWARD = {ActionKind.BACKWARD, ActionKind.BACKWARD_INPUT, ActionKind.BACKWARD_WEIGHT, ActionKind.EMPTY_BACKWARD}


def programs(name, ranks, microbatches, **changes):
    options = {"most": microbatches, "split_backward": splits_backward(name), "prefetch": False, **changes}
    route = Route.through(ranks)
    return [build_program(name, route, rank, microbatches=microbatches, **options) for rank in range(max(ranks) + 1)]


def text(program):
    return " ".join(map(repr, program))


def test_a_middle_stage():
    program = lower([Pass(F, 1, 0), Pass(B, 1, 0)], Route.through([0, 1, 2]), split_backward=False)
    assert text(program) == "RECV_F(1,0) F(1,0) SEND_F(2,0) RECV_B(1,0) B(1,0) SEND_B(0,0) REDUCE(1,0)"
    assert [action.peer for action in program if action.peer >= 0] == [0, 2, 2, 0]


def test_without_a_pipeline_there_are_no_messages():
    assert text(*programs("1f1b", (0,), 2)) == "F(0,0) B(0,0) REDUCE(0,0) F(0,1) B(0,1) REDUCE(0,1)"


def test_the_end_of_the_tape_goes_only_to_ranks_that_have_not_seen_it():
    sends = [a for program in programs("zero_bubble_v", (0, 1, 2, 2, 1, 0), 1) for a in program]
    assert {a.stage: a.with_tape for a in sends if a.kind is ActionKind.SEND_B} == {4: 1, 3: 1, 2: 0, 1: 0, 0: 0}


def routes(name):
    rng = random.Random(name)
    yield from ((stage_ranks(name, ranks, 2), count) for ranks, count in [(1, 3), (2, 8), (3, 2), (5, 13), (8, 32)])
    for _ in range(10):
        ranks = rng.randint(2, 6)
        rest = [*range(1, ranks), *rng.choices(range(ranks), k=rng.randint(0, ranks))]
        yield (0, *rng.sample(rest, len(rest))), rng.randint(1, 12)


@pytest.mark.parametrize("name", SCHEDULES)
def test_prefetching_neither_deadlocks_nor_delays(name):
    prefetches = 0
    for ranks, count in routes(name):
        early = programs(name, ranks, count, prefetch=True, ordered=True)
        assert simulate(early).makespan == simulate(programs(name, ranks, count)).makespan
        prefetches += sum(action.kind.name.startswith("PREFETCH") for program in early for action in program)
    assert prefetches


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_replica_with_fewer_microbatches_reduces_in_the_same_order(name):
    def reductions(program):
        return [(action.stage, action.microbatch, action.completes) for action in program if action.kind in BACKWARD]

    for ranks, most in routes(name):
        fewer = programs(name, ranks, (most + 1) // 2, most=most, prefetch=True, ordered=True)
        simulate(fewer)
        assert list(map(reductions, fewer)) == list(map(reductions, programs(name, ranks, most)))


@pytest.mark.parametrize("name", ["zero_bubble", "zero_bubble_v"])
def test_one_rank_may_leave_its_backward_passes_whole(name):
    for ranks, count in routes(name):
        mixed = [programs(name, ranks, count, split_backward=False)[0], *programs(name, ranks, count)[1:]]
        simulate(mixed)
        completed = Counter(chunk for program in mixed for action in program for chunk in action.completes)
        assert completed == dict.fromkeys(range(len(ranks)), count)


def ring(size, stages):
    def last_rank(stage):
        return (stages - 1) % size if stage >= stages - 1 else None

    return [list(lower_ring(rank, size, last_rank)) for rank in range(size)]


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize("stages", [1, 2, 3, 7, 12])
def test_on_the_ring_every_rank_sees_the_end_and_gradients_return(size, stages):
    stages = stages if size > 1 else 1
    forward = ring(size, stages)
    # The stages after the last only replay.
    assert sorted(span.action.stage for row in simulate(forward).spans for span in row) == [*range(stages + size - 1)]
    ranks = tuple(stage % size for stage in range(stages))
    both = [[*program, *lower_way_back(rank, ranks, ranks.count(rank))] for rank, program in enumerate(forward)]
    assert simulate(both).makespan >= 3 * stages


def test_the_ring_goes_on_from_the_end_of_a_route():
    done = (0, 1, 2, 1)
    found = [text(lower_ring(rank, 3, lambda stage: 0 if stage >= 5 else None, done)) for rank in range(3)]
    assert found == [
        "RECV_F(5,0) F(5,0) SEND_F(6,0)",
        "SEND_F(4,0) RECV_F(6,0) F(6,0) SEND_F(7,0)",
        "RECV_F(4,0) F(4,0) SEND_F(5,0) RECV_F(7,0) F(7,0)",
    ]


def test_empty_passes_come_first_on_the_way_back():
    assert text(lower_way_back(1, (0, 1), 2)) == "E(0,0) REDUCE(0,0) B(1,0) SEND_B(0,0) REDUCE(1,0)"


@pytest.mark.parametrize("kind", [kind for kind in ActionKind if kind.name.startswith(("SEND", "RECV"))])
def test_the_simulator_misses_no_lost_message(kind):
    broken = [[a for a in program if (a.kind, a.microbatch) != (kind, 1)] for program in programs("1f1b", (0, 1), 3)]
    with pytest.raises(ScheduleError):
        simulate(broken)
