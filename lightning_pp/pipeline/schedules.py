"""Schedules as plain data: for each rank, its passes in the order in which it runs them.

A *route* gives the rank of each stage. Every schedule, on every route, keeps these invariants:

- Each pass appears once, on its stage's rank. For each stage and kind, micro-batches run in increasing order.
- The order on the ranks and the dependencies (see `prerequisite`) have no cycle. `lowering.py` adds the messages.
  On the host a send never blocks, so that rules out a deadlock. Between devices, `ordering.py` does.
- An activation is live from its forward to its backward, or to its weight pass if there is one. Except under
  GPipe, a rank holds at most as many as the route has stages; on a looped route, fewer than twice as many.
"""

import enum
import functools
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v")
FIXED_STAGES_PER_RANK = {"gpipe": 1, "1f1b": 1, "zero_bubble": 1, "zero_bubble_v": 2}


class PassKind(enum.Enum):
    """BACKWARD is the whole backward pass, unless the schedule splits the weight gradients off as WEIGHT."""

    FORWARD = "F"
    BACKWARD = "B"
    WEIGHT = "W"

    # Passes are dictionary keys while a schedule is built, and Enum's own hash is written in Python.
    __hash__ = object.__hash__


class Pass(NamedTuple):
    """One pass of one stage over one micro-batch. Prints as `F(stage,microbatch)`."""

    kind: PassKind
    stage: int
    microbatch: int

    def __repr__(self) -> str:
        return f"{self.kind.value}({self.stage},{self.microbatch})"


Schedule = tuple[tuple[Pass, ...], ...]

F, B, W = PassKind.FORWARD, PassKind.BACKWARD, PassKind.WEIGHT


def splits_backward(name: str) -> bool:
    """Whether the schedule computes weight gradients in passes of their own."""
    _check_name(name)
    return name in ("zero_bubble", "zero_bubble_v")


def stage_ranks(name: str, ranks: int, stages_per_rank: int) -> tuple[int, ...]:
    """The route that the schedule is designed for. `zero_bubble_v` always has two stages on each rank."""
    _check_name(name)
    if ranks < 1 or stages_per_rank < 1:
        raise ValueError(f"ranks and stages_per_rank must be at least 1, got {ranks} and {stages_per_rank}.")
    down = tuple(range(ranks))
    if name == "zero_bubble_v":
        return down + down[::-1]
    return down * stages_per_rank if name == "interleaved" else down


def prerequisite(item: Pass, stages: int) -> Pass | None:
    """The pass whose result this one needs, or None for a forward of the first stage."""
    kind, stage, microbatch = item
    if kind is F:
        return Pass(F, stage - 1, microbatch) if stage else None
    if kind is W:
        return Pass(B, stage, microbatch)
    return Pass(F, stage, microbatch) if stage == stages - 1 else Pass(B, stage + 1, microbatch)


@functools.lru_cache(maxsize=128)
def build_schedule(name: str, route: tuple[int, ...], microbatches: int) -> Schedule:
    """The named schedule for a model whose stage `s` runs on rank `route[s]`.

    The route is the model's own and need not be the name's ideal one. So the name decides whether memory is bounded
    and whether backward is split, and the shape of the route decides the rest.
    """
    split = splits_backward(name)
    _check_route(route)
    if microbatches < 1:
        raise ValueError(f"A schedule needs at least one micro-batch, got {microbatches}.")
    ranks = max(route) + 1
    if name == "gpipe":
        return _gpipe(route, microbatches)
    if route != tuple(range(ranks)) * (len(route) // ranks):
        return _any_route(route, microbatches, split)
    orders = [_looped(rank, ranks, len(route), microbatches) for rank in range(ranks)]
    if split:
        orders = [_with_weights(order, delay=rank) for rank, order in enumerate(orders)]
    return tuple(map(tuple, orders))


def build_forward_schedule(route: tuple[int, ...], batches: int, stride: int) -> Schedule:
    """For evaluation, where a backward pass only takes the step's end back to the earlier ranks.

    Batches follow each other as fast as the busiest rank lets them, and take `stride` ticks from stage to stage. A
    larger one keeps more of them under way, which evens out stages of different lengths.
    """
    _check_route(route)
    pace, stages = max(Counter(route).values()), len(route)

    def due(item: Pass) -> tuple[int, int]:
        return pace * item.microbatch + stride * _hops(item, stages), -1 if item.kind is B else item.stage

    passes = sorted(
        (Pass(kind, stage, m) for kind in (F, B) for stage in range(stages) for m in range(batches)), key=due
    )
    return tuple(tuple(item for item in passes if route[item.stage] == rank) for rank in range(max(route) + 1))


def _check_name(name: str) -> None:
    if name not in SCHEDULES:
        raise ValueError(f"Unknown schedule {name!r}. Use one of {', '.join(SCHEDULES)}.")


def _check_route(route: tuple[int, ...]) -> None:
    if not route or route[0] != 0 or set(route) != set(range(max(route) + 1)):
        raise ValueError(f"A route must start at rank 0 and visit every rank up to its highest, got {route}.")


def _one_forward_one_backward(forwards: Sequence[Pass], backwards: Sequence[Pass], warmup: int) -> list[Pass]:
    steady = max(len(forwards) - warmup, 0)
    order = list(forwards[:warmup])  # warm-up
    for forward, backward in zip(forwards[warmup:], backwards[:steady], strict=True):  # steady state
        order += (forward, backward)
    return order + list(backwards[steady:])  # drain


def _looped(rank: int, ranks: int, stages: int, microbatches: int) -> list[Pass]:
    """1F1B for one stage on each rank, and its interleaved form (Narayanan et al., 2021) for several."""
    own = range(rank, stages, ranks)
    rounds = _rounds(ranks, microbatches)
    forwards = [Pass(F, stage, m) for group in rounds for stage in own for m in group]
    backwards = [Pass(B, stage, m) for group in rounds for stage in reversed(own) for m in group]
    later_ranks = ranks - 1 - rank
    # Interleaved: a round passes all but the rank's last stage, and then its first micro-batch goes there and back.
    warmup = later_ranks if len(own) == 1 else (len(own) - 1) * len(rounds[0]) + 2 * later_ranks
    return _one_forward_one_backward(forwards, backwards, warmup)


def _rounds(ranks: int, microbatches: int) -> list[range]:
    """Groups that go round the loop together, largest first. One smaller than the ranks would leave a bubble."""
    count = max(microbatches // ranks, 1)
    size, extra = divmod(microbatches, count)
    starts = [index * size + min(index, extra) for index in range(count + 1)]
    return [range(starts[index], starts[index + 1]) for index in range(count)]


def _with_weights(order: Sequence[Pass], delay: int) -> list[Pass]:
    """ZB-H1 (Qi et al., 2024): a later rank holds fewer activations, and spends the room on late weight gradients."""
    result: list[Pass] = []
    pending: deque[Pass] = deque()
    for item in order:
        result.append(item)
        if item.kind is B:
            pending.append(item._replace(kind=W))
            if len(pending) > delay:
                result.append(pending.popleft())
    return result + list(pending)


def _hops(item: Pass, stages: int) -> int:
    """How far the micro-batch has come on its way through the stages and back."""
    return item.stage if item.kind is F else 2 * stages - 1 - item.stage


def _gpipe(route: tuple[int, ...], microbatches: int) -> Schedule:
    """Forwards before backwards, with no limit on memory."""

    def plan(pace: int) -> tuple[int, Schedule]:
        def urgency(item: Pass, drained: int) -> tuple[int, ...]:
            return item.kind is B, pace * item.microbatch + _hops(item, len(route))

        return _greedy(route, microbatches, False, len(route) * microbatches, urgency)

    return _fastest(plan(pace) for pace in (0, *_paces(route)))


def _any_route(route: tuple[int, ...], microbatches: int, split: bool) -> Schedule:
    """The fastest of a few greedy schedules within 1F1B's memory. On a V-shaped route, with `split`, this is ZB-V."""

    def plan(pace: int, grace: int) -> tuple[int, Schedule]:
        def urgency(item: Pass, drained: int) -> tuple[int, ...]:
            # A weight pass follows its backward and frees memory. Once no forward needs the room, work that no
            # other stage waits for yields to work that one does.
            unawaited = item.kind is W or (item.kind is B and item.stage == 0)
            due = pace * item.microbatch + _hops(item, len(route))
            return unawaited and drained >= grace, due, item.kind is F

        return _greedy(route, microbatches, split, len(route), urgency)

    # Keeping the rhythm for one more backward and its weight pass leaves slack for latency, so that wins a tie.
    return _fastest(plan(pace, grace) for pace in _paces(route) for grace in ((2, 0) if split else (0,)))


def _fastest(plans: Iterable[tuple[int, Schedule]]) -> Schedule:
    return min(plans, key=lambda plan: plan[0])[1]


def _paces(route: tuple[int, ...]) -> list[int]:
    """Distances, in hops, at which micro-batches might follow each other. 2 is 1F1B with a rank for every stage."""
    busiest = max(Counter(route).values())
    return sorted({2, max(busiest, 2), 2 * busiest})


def _greedy(
    route: tuple[int, ...],
    microbatches: int,
    split: bool,
    room: int,
    urgency: Callable[[Pass, int], tuple[int, ...]],
) -> tuple[int, Schedule]:
    """Play a step in which F, B and W take one tick each, and a free rank runs its most urgent possible pass.

    Returns the ticks taken and the schedule. No rank holds more than `room` activations, of which enough are reserved
    for its oldest micro-batch. That one can therefore always go on, and so the play ends.
    `urgency` is also told how many passes the rank has run since its last forward (-1 before it). Lowest goes first.
    """
    stages, ranks = len(route), max(route) + 1
    kinds = (F, B, W) if split else (F, B)
    own = [[stage for stage in range(stages) if route[stage] == rank] for rank in range(ranks)]
    started = {kind: [0] * stages for kind in kinds}
    released = started[kinds[-1]]
    ends: dict[Pass | None, int] = {None: 0}
    orders: list[list[Pass]] = [[] for _ in range(ranks)]
    # For each rank, the next pass of each stage and kind, with its prerequisite.
    upcoming = [
        {Pass(kind, stage, 0): prerequisite(Pass(kind, stage, 0), stages) for stage in mine for kind in kinds}
        for mine in own
    ]
    free = [0] * ranks
    drained = [-1] * ranks

    def fits(rank: int, microbatch: int) -> bool:
        oldest = min(released[stage] for stage in own[rank])
        claimed = sum(max(started[F][stage], oldest + 1) - released[stage] for stage in own[rank])
        return microbatch == oldest or claimed < room

    now = 0
    while any(upcoming):
        for rank in range(ranks):
            if free[rank] > now:
                continue
            possible = [
                item
                for item, needed in upcoming[rank].items()
                if ends.get(needed, now + 1) <= now and (item.kind is not F or fits(rank, item.microbatch))
            ]
            if not possible:
                continue
            item = min(possible, key=lambda item: urgency(item, drained[rank]))
            orders[rank].append(item)
            free[rank] = ends[item] = now + (2 if item.kind is B and not split else 1)
            started[item.kind][item.stage] += 1
            drained[rank] += started[F][own[rank][-1]] == microbatches
            del upcoming[rank][item]
            if item.microbatch + 1 < microbatches:
                following = Pass(item.kind, item.stage, item.microbatch + 1)
                upcoming[rank][following] = prerequisite(following, stages)
        now += 1
    return max(free), tuple(map(tuple, orders))


def most_suspended(order: Sequence[Pass]) -> int:
    """The most steps that a rank has begun and not ended, each on a thread. One ends before its first backward pass."""
    begun: set[int] = set()
    most = 0
    for kind, _, microbatch in order:
        (begun.add if kind is F else begun.discard)(microbatch)
        most = max(most, len(begun))
    return most
