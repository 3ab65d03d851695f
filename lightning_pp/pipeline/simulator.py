"""Play a schedule without processes.

An action starts as soon as its rank is free and its prerequisite's result has arrived. A send costs the sender
nothing. So a schedule deadlocks here exactly when it would deadlock in the executor, whatever the costs.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_pp.errors import PipelineError
from lightning_pp.pipeline.schedules import Action, Kind, Schedule, prerequisite

_MOST_AHEAD = 2


class ScheduleError(PipelineError):
    """A schedule deadlocks, or does not run every action once on its stage's rank."""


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
    """`spans` and `peak_live`, the most (stage, micro-batch) activations held at once, are indexed by rank."""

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


def simulate(schedule: Schedule, route: tuple[int, ...], costs: Costs = _EQUAL_COSTS) -> Simulation:
    """Time every action. Raises `ScheduleError` for a deadlock or a missing, repeated or misplaced action."""
    split = any(action.kind is Kind.WEIGHT for order in schedule for action in order)
    _check_actions(schedule, route, split)
    durations = _durations(costs, len(route), split)
    rows: list[list[TimedAction]] = [[] for _ in schedule]
    ends: dict[Action, float] = {}
    waiting: dict[Action, int] = {}  # only one action of another rank needs a given result
    runnable = list(range(len(schedule)))
    while runnable:
        rank = runnable.pop()
        row, order = rows[rank], schedule[rank]
        while len(row) < len(order):
            action = order[len(row)]
            start = row[-1].end if row else 0.0
            if needed := prerequisite(action, len(route)):
                local = route[needed.stage] == rank
                if needed not in ends:
                    if not local:
                        waiting[needed] = rank
                    break
                start = max(start, ends[needed] + (0.0 if local else costs.latency))
            ends[action] = start + durations[action.kind][action.stage]
            row.append(TimedAction(action, start, ends[action]))
            if action in waiting:
                runnable.append(waiting.pop(action))
    _check_finished(schedule, route, [len(row) for row in rows])
    return Simulation(tuple(map(tuple, rows)), tuple(_peak_live(order, split) for order in schedule))


@functools.lru_cache(maxsize=128)
def lookahead(schedule: Schedule, route: tuple[int, ...]) -> tuple[dict[int, tuple[Action, ...]], ...]:
    """For each rank: the index of an action -> the later actions whose message may be received before it starts.

    Only the rank's next two actions that need a message from another rank are considered, and each is listed once,
    at its first chance. The receive may block. In the simulated timeline the sender has ended by then, so that
    timeline is still a valid order with these waits added, and there is no cycle. The result is shared: do not edit it.
    """
    spans = simulate(schedule, route).spans
    ends = {span.action: span.end for row in spans for span in row}
    plans = []
    for rank, row in enumerate(spans):
        plan: dict[int, tuple[Action, ...]] = {}
        receivers: list[int] = []
        for index, (action, _, _) in enumerate(row):
            sender = prerequisite(action, len(route))
            if sender is None or route[sender.stage] == rank:
                continue
            first = receivers[-_MOST_AHEAD] if len(receivers) >= _MOST_AHEAD else 0
            receivers.append(index)
            chance = next((i for i in range(first, index) if ends[sender] <= row[i].start), None)
            if chance is not None:
                plan[chance] = (*plan.get(chance, ()), action)
        plans.append(plan)
    return tuple(plans)


def _durations(costs: Costs, stages: int, split: bool) -> dict[Kind, list[float]]:
    forward, backward, weight = (_per_stage(costs, name, stages) for name in ("forward", "backward", "weight"))
    if not 0 <= costs.latency < math.inf:
        raise ValueError(f"Costs.latency must be finite and not negative, got {costs.latency}.")
    if not split:
        backward = [b + w for b, w in zip(backward, weight, strict=True)]
    return {Kind.FORWARD: forward, Kind.BACKWARD: backward, Kind.WEIGHT: weight}


def _per_stage(costs: Costs, name: str, stages: int) -> list[float]:
    cost = getattr(costs, name)
    values = list(cost) if isinstance(cost, Sequence) else [cost] * stages
    if len(values) != stages:
        raise ValueError(f"Costs.{name} has {len(values)} values for {stages} stages. Give one number, or one each.")
    if not all(0 <= value < math.inf for value in values):
        raise ValueError(f"Costs.{name} must be finite and not negative, got {cost}.")
    return values


def _check_actions(schedule: Schedule, route: tuple[int, ...], split: bool) -> None:
    if len(schedule) != max(route) + 1:
        raise ScheduleError(f"The schedule has {len(schedule)} ranks, but the route {route} has {max(route) + 1}.")
    for rank, order in enumerate(schedule):
        for action in order:
            if not 0 <= action.stage < len(route) or route[action.stage] != rank or action.microbatch < 0:
                raise ScheduleError(f"Rank {rank} runs {action}, which is not its work on the route {route}.")
    counts = Counter(action for order in schedule for action in order)
    microbatches = 1 + max((action.microbatch for action in counts), default=0)
    for kind in Kind if split else (Kind.FORWARD, Kind.BACKWARD):
        for stage, rank in enumerate(route):
            for microbatch in range(microbatches):
                action = Action(kind, stage, microbatch)
                if counts[action] != 1:
                    fault = f"is repeated: it runs {counts[action]} times" if counts[action] else "is missing"
                    raise ScheduleError(f"On rank {rank}, {action} {fault}. Every action must run once.")


def _check_finished(schedule: Schedule, route: tuple[int, ...], done: list[int]) -> None:
    waits = []
    for rank, (order, count) in enumerate(zip(schedule, done, strict=True)):
        if count < len(order) and (needed := prerequisite(order[count], len(route))):
            waits.append(f"rank {rank} at {order[count]} waits for {needed} of rank {route[needed.stage]}")
    if waits:
        raise ScheduleError(f"The schedule deadlocks: {'; '.join(waits)}.")


def _peak_live(order: Sequence[Action], split: bool) -> int:
    last_use = Kind.WEIGHT if split else Kind.BACKWARD
    recording = peak = 0
    for action in order:
        recording += (action.kind is Kind.FORWARD) - (action.kind is last_use)
        peak = max(peak, recording)
    return peak
