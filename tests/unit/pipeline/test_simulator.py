import pytest

from lightning_pp.pipeline.schedules import Pass, PassKind, build_schedule
from lightning_pp.pipeline.simulator import Costs, ScheduleError, simulate_schedule


def parse(*orders):
    """A schedule from words such as F10: kind, stage, micro-batch."""
    return tuple(tuple(Pass(PassKind(k), int(s), int(m)) for k, s, m in order.split()) for order in orders)


@pytest.mark.parametrize("ranks", [1, 2, 4, 16])
@pytest.mark.parametrize(("f", "b", "w"), [(1, 1, 1), (4, 5, 3), (3, 4, 1)])
def test_idle_times_of_the_zero_bubble_paper(ranks, f, b, w):
    route = tuple(range(ranks))
    for microbatches in (ranks, 2 * ranks + 1, 4 * ranks):
        for name, bubble in [("gpipe", f + b + w), ("1f1b", f + b + w), ("zero_bubble", f + b - w)]:
            result = simulate_schedule(build_schedule(name, route, microbatches), route, Costs(f, b, w))
            idle = (ranks - 1) * bubble
            assert result.makespan == microbatches * (f + b + w) + idle
            assert result.idle_share == pytest.approx(idle / result.makespan)


@pytest.mark.parametrize(("name", "peaks"), [("gpipe", (8,) * 3), ("1f1b", (3, 2, 1)), ("zero_bubble", (3,) * 3)])
def test_activations_are_held_until_their_last_use(name, peaks):
    assert simulate_schedule(build_schedule(name, (0, 1, 2), 8), (0, 1, 2)).peak_live == peaks


def test_costs_by_stage_and_latency_only_between_ranks():
    schedule = parse("F00 F10 B10 B00", "F20 B20")
    result = simulate_schedule(schedule, (0, 0, 1), Costs(forward=[1, 2, 3], backward=1, weight=(0, 0, 4), latency=10))
    times = [[(span.start, span.end) for span in row] for row in result.spans]
    assert times == [[(0, 1), (1, 3), (31, 32), (32, 33)], [(13, 16), (16, 21)]]


@pytest.mark.parametrize("costs", [Costs(forward=[1]), Costs(weight=-1), Costs(latency=float("nan"))])
def test_bad_costs(costs):
    with pytest.raises(ValueError, match="Costs"):
        simulate_schedule(build_schedule("1f1b", (0, 1), 2), (0, 1), costs)


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        (
            ("F00 B00 F01 B01", "F10 F11 B10 B11"),
            "rank 0 at RECV_B(0,0) waits for rank 1; rank 1 at RECV_F(1,1) waits for rank 0",
        ),
        (("F00 B00", "B10 F10"), "Rank 1 runs B(1,0) before F(1,0)"),
        (("F00", "F10 B10"), "B(0,0) is missing"),
        (("F00 B00 W00", "F10 B10"), "W(1,0) is missing"),
        (("F00 F00 B00", "F10 B10"), "F(0,0) is repeated"),
        (("F00 F10 B00", "B10"), "Rank 1 runs B(1,0) before F(1,0)"),
        (("F00 B00",), "addressed to rank 1, which has no program"),
    ],
)
def test_a_broken_schedule_is_explained(orders, message):
    with pytest.raises(ScheduleError) as caught:
        simulate_schedule(parse(*orders), (0, 1))
    assert message in str(caught.value)
