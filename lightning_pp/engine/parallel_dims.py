"""From the options, the devices and the model to the sizes of the mesh and the schedules to consider."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from torch import nn

from lightning_pp.distributed.context import DistributedContext
from lightning_pp.distributed.mesh import PIPELINE_FIRST, Mesh, rank_grid
from lightning_pp.engine.config import Options
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.pipeline.planner import Candidate
from lightning_pp.pipeline.schedules import FIXED_STAGES_PER_RANK, stage_ranks

_MICROBATCHES_PER_RANK = 4


@dataclass(frozen=True)
class ParallelDims:
    """`candidates` are the schedules that the options allow. The first is used until a step has been seen.

    `lanes` is the number of a pipeline's ranks whose batches it takes.
    """

    pipeline_size: int
    replica_count: int
    shard_count: int
    candidates: tuple[Candidate, ...]
    lanes: int = 1
    rank_order: str = PIPELINE_FIRST

    @property
    def grid(self) -> np.ndarray:
        return rank_grid(self.replica_count * self.pipeline_size, self.pipeline_size, self.rank_order)

    def mesh(self, distributed: DistributedContext) -> Mesh:
        """Collective the first time."""
        return distributed.mesh(self.pipeline_size, self.shard_count, self.rank_order)

    def coordinate(self, rank: int) -> tuple[int, int]:
        """A rank's replica and its place in that pipeline, for when there may be no mesh yet."""
        ((replica, place),) = np.argwhere(self.grid == rank)
        return int(replica), int(place)

    def model_blocks(self, model: nn.Module, options: Options) -> ModelBlocks:
        stages = len(self.candidates[0].ranks)
        model_blocks = ModelBlocks(model, stages, options.split_points or ())
        if (stages > 1 and not model_blocks.blocks) or stages > max(len(model_blocks.blocks), self.pipeline_size):
            raise ValueError(
                f"The model has {len(model_blocks.blocks)} block(s) with parameters, too few for {stages} stages on "
                f"{self.pipeline_size} ranks. Lower `pipeline_parallel_size` or `stages_per_rank`."
            )
        return model_blocks

    def microbatches(self, options: Options, window: int = 1) -> int:
        """The parts to cut a batch into, where `window` batches go through the pipeline together."""
        if self.lanes > 1:  # They are whole, and go through the pipeline together.
            return self.lanes
        if options.num_microbatches != "auto":
            return options.num_microbatches
        if self.pipeline_size <= window:
            return 1
        return math.ceil(_MICROBATCHES_PER_RANK * self.pipeline_size / window)


def resolve_dims(options: Options, model: nn.Module | None, node_size: int, world_size: int) -> ParallelDims:
    """`model` may be None if `needs_model(options)` is false."""
    per_rank = FIXED_STAGES_PER_RANK.get(options.schedule)
    per_rank = per_rank if options.stages_per_rank == "auto" else options.stages_per_rank
    usual = per_rank or (2 if options.schedule == "interleaved" else 1)
    stages = None if options.split_points is None else len(options.split_points) + 1
    group = options.sharding_group_size or 1
    sizes = [size for size in range(world_size, 0, -1) if world_size % (size * group) == 0]
    if options.pipeline_parallel_size != "auto":
        size = options.pipeline_parallel_size
    elif stages is not None:
        fitting = [size for size in sizes if stages % size == 0]
        size = next((size for size in fitting if stages // size >= usual), fitting[0])
        if size == 1 < world_size:
            raise ValueError(
                f"`split_points` makes {stages} stages, which no pipeline on {world_size} devices can share equally. "
                "Add or remove a split point."
            )
    else:
        assert model is not None or world_size == 1

        def has_blocks_for(stages: int) -> bool:
            return model is not None and len(ModelBlocks(model, stages, open_layers=False).blocks) >= stages

        size = next(size for size in sizes if size == 1 or (node_size % size == 0 and has_blocks_for(size * usual)))
    replicas = world_size // size
    shard_count = 1 if options.sharding_stage == 0 else options.sharding_group_size or replicas
    per_rank = stages // size if stages is not None else per_rank
    candidates = _candidates(options.schedule, size, per_rank, usual)
    order = options.rank_order if size > 1 and replicas > 1 else PIPELINE_FIRST  # Otherwise the orders are the same.
    return ParallelDims(size, replicas, shard_count, candidates, size if options.batch_per_rank else 1, order)


def needs_model(options: Options, world_size: int) -> bool:
    return world_size > 1 and options.pipeline_parallel_size == "auto" and options.split_points is None


def _candidates(schedule: str, size: int, per_rank: int | None, usual: int) -> tuple[Candidate, ...]:
    if size == 1:
        return (Candidate("1f1b", (0,)),)
    ranks = stage_ranks("interleaved", size, per_rank or usual)
    if schedule != "auto":
        return (Candidate(schedule, stage_ranks(schedule, size, 2) if schedule == "zero_bubble_v" else ranks),)
    found = [Candidate("1f1b" if len(ranks) == size else "interleaved", ranks), Candidate("zero_bubble", ranks)]
    if per_rank in (None, 2):
        found.append(Candidate("zero_bubble_v", stage_ranks("zero_bubble_v", size, 2)))
    return tuple(found)
