"""Play the ranks' programs without processes.

In `simulate` a receive waits for its send, and a send costs nothing, as on the host. In `simulate_blocking` a send
waits for its receive too, as on the worst device. Whether programs deadlock does not depend on the costs.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_pp.errors import PipelineError
from lightning_pp.pipeline.lowering import Action, ActionKind, Program, lower
from lightning_pp.pipeline.route import Route
from lightning_pp.pipeline.schedules import PassKind, Schedule

_F, _B, _I, _W = ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.BACKWARD_INPUT, ActionKind.BACKWARD_WEIGHT
_SEND_OF = {
    **dict.fromkeys((ActionKind.RECV_F, ActionKind.PREFETCH_F), ActionKind.SEND_F),
    **dict.fromkeys((ActionKind.RECV_B, ActionKind.PREFETCH_B), ActionKind.SEND_B),
}


class ScheduleError(PipelineError):
    """Programs deadlock, or do not run every pass once, after what it needs."""


@dataclass(frozen=True)
class Costs:
    """Durations, each one number for all stages or one for each stage.

    `backward` is the input gradient alone: a backward that is not split costs `backward + weight`.
    `latency` delays every result that goes to another rank.
    """

    forward: float | Sequence[float] = 1.0
    backward: float | Sequence[float] = 1.0
    weight: float | Sequence[float] = 1.0
    latency: float = 0.0


class TimedAction(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    """For each rank: the `spans` of its passes, and the most (stage, micro-batch) activations that it holds at once."""

    spans: tuple[tuple[TimedAction, ...], ...]
    peak_live: tuple[int, ...]

    @property
    def makespan(self) -> float:
        return max(row[-1].end for row in self.spans if row)

    @property
    def idle_share(self) -> float:
        """The part of all ranks' time in which they compute nothing."""
        total = self.makespan * len(self.spans)
        busy = sum(span.end - span.start for row in self.spans for span in row)
        return max(1 - busy / total, 0.0) if total else 0.0


_EQUAL_COSTS = Costs()


def simulate(programs: Sequence[Program], costs: Costs = _EQUAL_COSTS) -> Simulation:
    """Check and time each rank's program. Raises `ScheduleError` if they could not run."""
    durations = _durations(costs, _check_passes(programs))
    rows: list[list[TimedAction]] = [[] for _ in programs]
    clocks, done = [0.0] * len(programs), [0] * len(programs)
    sent: dict[tuple[ActionKind, int, int, int, int], float] = {}  # By kind, stage, micro-batch, sender and receiver.
    runnable = list(range(len(programs)))
    while runnable:
        rank = runnable.pop()
        for index in range(done[rank], len(programs[rank])):
            kind, stage, microbatch, peer = (action := programs[rank][index])[:4]
            if kind in _SEND_OF:
                if (time := sent.get((_SEND_OF[kind], stage, microbatch, peer, rank))) is None:
                    break
                clocks[rank] = max(clocks[rank], time + (peer != rank) * costs.latency)
            elif kind in durations:
                rows[rank].append(TimedAction(action, clocks[rank], end := clocks[rank] + durations[kind][stage]))
                clocks[rank] = end
            elif peer >= 0:
                sent[kind, stage, microbatch, rank, peer] = clocks[rank]
                runnable.append(peer)
            done[rank] += 1
    stuck = [(rank, program[done[rank]]) for rank, program in enumerate(programs) if done[rank] < len(program)]
    if waits := [f"rank {rank} at {action} waits for rank {action.peer}" for rank, action in stuck]:
        raise ScheduleError(f"The schedule deadlocks: {'; '.join(waits)}.")
    if len(sent) > sum(a.kind in (ActionKind.RECV_F, ActionKind.RECV_B) for program in programs for a in program):
        raise ScheduleError("A message is sent that no rank receives.")
    return Simulation(tuple(map(tuple, rows)), tuple(map(_peak_live, programs)))


def simulate_schedule(schedule: Schedule, ranks: tuple[int, ...], costs: Costs = _EQUAL_COSTS) -> Simulation:
    """Lower a schedule for a step whose stage `s` runs on `ranks[s]`, and simulate that."""
    route, split = Route.through(ranks), any(item.kind is PassKind.WEIGHT for order in schedule for item in order)
    return simulate([lower(order, route, split_backward=split) for order in schedule], costs)


def simulate_blocking(replicas: Sequence[Sequence[Program]]) -> None:
    """Raise `ScheduleError` unless the programs finish when each transfer and reduction blocks all who take part.

    A reduction starts when its gradients are complete, anywhere from its backward pass to REDUCE. The first replica
    takes the earliest point, and the others the latest.
    """

    def meetings(replica: int, rank: int, program: Program) -> Iterator[tuple[object, int, Action]]:
        """What the rank takes part in, and with how many others."""
        posted, reductions = set(), itertools.count()
        starts = (ActionKind.REDUCE,) if replica else (_B, _I, _W, ActionKind.EMPTY_BACKWARD)
        for action in program:
            if action.kind in starts:
                yield (rank, next(reductions)), len(replicas) - 1, action
            elif action.peer not in (-1, rank):
                transfer = replica, _SEND_OF.get(action.kind, action.kind), action.stage, action.microbatch
                if transfer not in posted:
                    posted.add(transfer)
                    yield transfer, 1, action

    ways = {
        (r, k): meetings(r, k, program) for r, programs in enumerate(replicas) for k, program in enumerate(programs)
    }
    waiting: dict[object, dict[tuple[int, int], Action]] = {}
    runnable = list(ways)
    while runnable:
        for meeting, others, action in ways[who := runnable.pop()]:
            if len(present := waiting.pop(meeting, {})) < others:
                waiting[meeting] = {**present, who: action}
                break
            runnable += present
    stuck = sorted(item for present in waiting.values() for item in present.items())
    if waits := [f"rank {rank} of replica {replica} at {action}" for (replica, rank), action in stuck]:
        raise ScheduleError(f"The schedule deadlocks if communication blocks: {'; '.join(waits)}.")


def _durations(costs: Costs, stages: int) -> dict[ActionKind, list[float]]:
    forward, backward, weight = (_per_stage(costs, name, stages) for name in ("forward", "backward", "weight"))
    if not 0 <= costs.latency < math.inf:
        raise ValueError(f"Costs.latency must be finite and not negative, got {costs.latency}.")
    return {_F: forward, _I: backward, _W: weight, _B: [b + w for b, w in zip(backward, weight, strict=True)]}


def _per_stage(costs: Costs, name: str, stages: int) -> list[float]:
    cost = getattr(costs, name)
    values = list(cost) if isinstance(cost, Sequence) else [cost] * stages
    if len(values) != stages:
        raise ValueError(f"Costs.{name} has {len(values)} values for {stages} stages. Give one number, or one each.")
    if not all(0 <= value < math.inf for value in values):
        raise ValueError(f"Costs.{name} must be finite and not negative, got {cost}.")
    return values


def _check_passes(programs: Sequence[Program]) -> int:
    """That no pass is missing or repeated, and each action follows what it needs on its rank. Returns the stages."""
    counts = Counter((_B if a.kind is _I else a.kind, a.stage, a.microbatch) for program in programs for a in program)
    last = {kind: max((stage for found, stage, _ in counts if found is kind), default=-1) for kind in (_F, _B)}
    for microbatch in range(1 + max((microbatch for kind, _, microbatch in counts if kind is _F), default=0)):
        for kind, stage in ((each, stage) for each in last for stage in range(last[each] + 1)):
            if (count := counts[kind, stage, microbatch]) != 1:
                fault = f"is repeated: it runs {count} times" if count else "is missing"
                raise ScheduleError(f"{Action(kind, stage, microbatch)} {fault}. Every pass must run once.")
    for rank, program in enumerate(programs):
        seen: set[tuple[ActionKind, int, int]] = set()
        for action in program:
            if action.peer >= len(programs):
                raise ScheduleError(f"{action} is addressed to rank {action.peer}, which has no program.")
            for kind, stage in _needs(action, last[_B]):
                if (kind, stage, action.microbatch) not in seen:
                    raise ScheduleError(f"Rank {rank} runs {action} before {Action(kind, stage, action.microbatch)}.")
            seen.update({action[:3], (_B, *action[1:3])} if action.kind is _I else {action[:3]})
        for kind, stage, microbatch in seen:
            if kind is _I and counts[_W, stage, microbatch] != 1:
                raise ScheduleError(f"{Action(_W, stage, microbatch)} is missing or repeated. It must run once.")
    return last[_F] + 1


def _needs(action: Action, last: int) -> list[tuple[ActionKind, int]]:
    kind, stage = action[:2]
    if kind is _F:
        return [(ActionKind.RECV_F, stage)] if stage else []
    if kind is _B or kind is _I:
        return [(_F, stage), (ActionKind.RECV_B, stage)] if stage < last else [(_F, stage)]
    if kind is ActionKind.SEND_F:
        return [(_F, stage - 1)]
    return [(_B, stage + 1)] if kind is ActionKind.SEND_B else [(_I, stage)] if kind is _W else []


def _peak_live(program: Program) -> int:
    return max(itertools.accumulate((a.kind is _F) - (a.kind is _B or a.kind is _W) for a in program), default=0)
