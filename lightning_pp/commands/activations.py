"""The memory that steps take on each rank, from a trace of one micro-batch and the order of the rank's passes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_pp.commands.memory import Buckets
from lightning_pp.commands.step_trace import StepTrace, Storage
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.pipeline.route import Route
from lightning_pp.pipeline.schedules import B, F, Pass


class StageMemory(NamedTuple):
    """Bytes for one micro-batch.

    Attributes:
        received: What comes from the stage before, on another rank. It is held until the end of the backward pass.
        returned: The gradients that go back to it.
        forward: The most that the forward pass has made at any time.
        kept: What is left of that for the backward pass.
        backward: What is there at each tick of the backward pass.
        split_backward: The same, if weight gradients are deferred.
        deferred: What those need until the weight pass.
        gradients_to_come: At each tick of the backward pass, the elements of the stage's gradients still missing.
    """

    received: int
    returned: int
    forward: int
    kept: int
    backward: np.ndarray
    split_backward: np.ndarray
    deferred: int
    gradients_to_come: np.ndarray


def stage_memories(
    trace: StepTrace, model_blocks: ModelBlocks, placement: Placement, route: Route
) -> list[StageMemory]:
    calls, backward = map(np.array, zip(*trace.ticks, strict=True))
    stage_at, end = _stages_of_calls(trace, model_blocks, placement, route)[calls], len(trace.ticks)

    def alive(storages: list[Storage], *, deferring: bool = False) -> np.ndarray:
        changes = np.zeros(end + 1, dtype=np.int64)
        for storage in storages:
            changes[storage.born] += storage.size
            changes[end if deferring and storage.deferred else min(storage.died, end)] -= storage.size
        return changes.cumsum()

    made: list[list[Storage]] = [[] for _ in route.ranks]
    crossing: list[list[Storage]] = [[] for _ in route.ranks]
    for storage in trace.storages:
        made[stage_at[storage.born]].append(storage)
        if not backward[storage.born] and storage.last_read >= 0:
            for stage in range(stage_at[storage.born] + 1, stage_at[storage.last_read] + 1):
                crossing[stage].append(storage)

    stages = []
    for stage, storages in enumerate(made):
        forwards, backwards = (np.flatnonzero((stage_at == stage) & (backward == way)) for way in (False, True))
        arriving = crossing[stage] if stage and route.ranks[stage - 1] != route.ranks[stage] else []
        last, whole = forwards.max(initial=-1), alive(storages)
        to_come = np.zeros(len(backwards), dtype=np.int64)
        for tick, elements in trace.gradients.values():
            if stage_at[tick - 1] == stage:
                to_come[: np.searchsorted(backwards, tick - 1)] += elements
        stages.append(
            StageMemory(
                received=sum(storage.size for storage in arriving),
                returned=sum(storage.size for storage in arriving if storage.requires_grad),
                forward=int(whole[forwards].max(initial=0)),
                kept=sum(storage.size for storage in storages if storage.born <= last < storage.died - 1),
                backward=whole[backwards],
                split_backward=alive(storages, deferring=True)[backwards],
                deferred=sum(storage.size for storage in storages if storage.deferred),
                gradients_to_come=to_come,
            )
        )
    return stages


def _stages_of_calls(trace: StepTrace, model_blocks: ModelBlocks, placement: Placement, route: Route) -> np.ndarray:
    """What lies between two blocks is computed by the stage of the first."""
    stages, stage = np.zeros(len(trace.calls) + 1, dtype=np.int64), 0
    for block, start, _ in trace.block_calls(model_blocks):
        if (chunk := placement.chunk_of[block]) in route.chunks[stage:]:
            stage = stages[start:] = route.chunks.index(chunk, stage)
    return stages


def peak(passes: Sequence[Pass], stages: list[StageMemory], *, split: bool, released: int, buckets: Buckets) -> int:
    """The most that a rank's `passes` hold at once.

    Args:
        released: The bytes of gradients that the step begins without. Their room counts as free until they are made.
        buckets: So does theirs, until the first backward pass fills them.
    """
    missing = {stage: int(stages[stage].gradients_to_come.max(initial=0)) for _, stage, _ in passes}
    elements = max(sum(missing.values()), 1)

    def free(to_come: np.ndarray | int = 0) -> np.ndarray:
        share = np.asarray((sum(missing.values()) + to_come) / elements)
        # A split backward pass opens buckets for the gradients that it does not defer.
        return released * share + (0 if split else buckets.most - buckets.held(1 - share))

    held = most = 0.0
    for kind, stage, _ in passes:
        memory, following = stages[stage], stages[stage + 1 : stage + 2]
        # A message is a copy, which the sender keeps until it hears from the receiver.
        sent, gradients = sum(each.received for each in following), sum(each.returned for each in following)
        lasting = memory.received + memory.kept + sent
        if kind is F:
            most = max(most, held - float(free()) + max(memory.received + memory.forward, lasting))
            held += lasting
        elif kind is B:
            during = memory.split_backward if split else memory.backward
            room = free(memory.gradients_to_come if not split and missing.pop(stage, 0) else 0)
            held -= lasting
            most = max(most, held + memory.received + gradients + (during - room).max(initial=-room.max(initial=0)))
            held += memory.deferred * split
        else:
            missing.pop(stage, None)
            most = max(most, held - float(free()))
            held -= memory.deferred
    return round(most)
