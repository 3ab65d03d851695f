"""What a run would come to under any options, and the search for options under which it fits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from lightning_pp.commands import activations, traffic
from lightning_pp.commands.memory import Footprint, RankMemory, shards_weights
from lightning_pp.commands.project import Project
from lightning_pp.commands.workload import Workload
from lightning_pp.distributed.mesh import RANK_ORDERS, rank_grid
from lightning_pp.engine.config import Options, check_devices, parse_options
from lightning_pp.engine.parallel_dims import ParallelDims, resolve_dims
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement, guess_usage
from lightning_pp.pipeline.microbatch_count import choose_count
from lightning_pp.pipeline.planner import choose
from lightning_pp.pipeline.route import Route, find_route
from lightning_pp.pipeline.schedules import Schedule, build_schedule, splits_backward
from lightning_pp.pipeline.simulator import Costs, simulate_schedule
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.utils.dtypes import HALF

# The share of a device that a recommendation fills, if it can. The rest is for what the estimate leaves out.
_COMFORTABLE = 0.8


@dataclass(frozen=True)
class Split:
    """For one size of micro-batch. `stages` keeps what has been worked out from traces."""

    model_blocks: ModelBlocks
    schedule: str
    placement: Placement
    route: Route
    stages: dict[object, list[activations.StageMemory]] = field(default_factory=dict)


@dataclass(frozen=True)
class Estimate:
    """The run with some `changes` to the options. Its activations are traced only when they are asked for.

    Attributes:
        parts: Those of a batch.
        window: The batches that go through the pipeline together.
    """

    planner: Planner
    changes: dict[str, Any]
    options: Options
    precision: str
    dims: ParallelDims
    split: Split
    parts: int
    window: int

    @property
    def microbatches(self) -> int:
        return self.parts * self.window

    @property
    def passes(self) -> Schedule:
        return build_schedule(self.split.schedule, self.split.route.ranks, self.microbatches)

    @property
    def idle_share(self) -> float:
        route, chunks = self.split.route, self.split.placement.costs
        costs = [0.0 if chunk is None else chunks[chunk] / route.chunks.count(chunk) for chunk in route.chunks]
        return simulate_schedule(self.passes, route.ranks, Costs(costs, costs, costs)).idle_share

    @cached_property
    def without_activations(self) -> tuple[RankMemory, ...]:
        split, shards = self.split, self.dims.shard_count
        return self.planner.footprint.ranks(split.model_blocks, split.placement, shards, self.options, self.precision)

    @cached_property
    def ranks(self) -> tuple[RankMemory, ...]:
        if (workload := self.planner.workload) is None:
            return self.without_activations
        # After the first batch of an accumulation window, the gradients are there.
        releases = self.options.release_grads and self.window >= self.planner.project.accumulation * self.dims.lanes
        split, result = splits_backward(self.split.schedule), []
        for rank, (memory, passes) in enumerate(zip(self.without_activations, self.passes, strict=True)):
            buckets = self.planner.footprint.buckets(
                self.split.model_blocks, self.split.placement, rank, self.dims.shard_count, self.options, self.precision
            )
            released = memory.gradients * releases
            during = activations.peak(passes, self._stages, split=split, released=released, buckets=buckets)
            result.append(memory._replace(activations=during + self._around_passes(rank, workload)))
        return tuple(result)

    def _around_passes(self, rank: int, workload: Workload) -> int:
        """The batches and their messages. On the CPU also the batches of the rank's own loader, and its inbox."""
        batches = self.window * workload.size(self.precision)
        if self.dims.pipeline_size == 1:
            return batches
        if self.planner.project.on_gpu:
            return 2 * batches
        own = [stage for stage, holder in zip(self._stages, self.split.route.ranks, strict=True) if holder == rank]
        return (2 + (rank > 0 and self.dims.lanes == 1)) * batches + sum(stage.received for stage in own)

    @property
    def peak(self) -> int:
        return max(rank.total for rank in self.ranks)

    @property
    def least_peak(self) -> int:
        return max(rank.total for rank in self.without_activations)

    @cached_property
    def _stages(self) -> list[activations.StageMemory]:
        workload, split, recompute = self.planner.workload, self.split, self.options.activation_checkpointing
        assert workload is not None
        gathers = shards_weights(self.options, self.dims.shard_count)  # No cast of a weight is kept then.
        if (key := (self.precision, recompute, gathers)) not in split.stages:
            blocks = [
                block for _, block in split.model_blocks.blocks if recompute and any(True for _ in block.children())
            ]
            trace = workload.trace(self.parts, self.precision, blocks)
            trace = trace.without_casts() if gathers else trace
            split.stages[key] = activations.stage_memories(trace, split.model_blocks, split.placement, split.route)
        return split.stages[key]

    def cross_node_bytes(self) -> dict[str, int]:
        """For each `rank_order`. Without a workload, the batches and the activations are left out."""
        planner, split, dims = self.planner, self.split, self.dims
        batches = planner.project.accumulation * dims.lanes
        exchanges, messages = planner.footprint.traffic(
            split.model_blocks, split.placement, dims.shard_count, self.options, self.precision, batches * self.parts
        )
        if planner.workload is not None:
            sizes = [batches * self.parts * (stage.received + stage.returned) for stage in self._stages[1:]]
            messages += traffic.along(split.route.ranks, sizes)
            sizes = [batches * planner.workload.size(self.precision)] * (dims.pipeline_size - 1)
            messages += traffic.along(range(dims.pipeline_size), sizes)
        found = {}
        for order in RANK_ORDERS:
            nodes = rank_grid(planner.world_size, dims.pipeline_size, order) // planner.node_size
            found[order] = traffic.between_replicas(nodes, dims.shard_count, exchanges)
            found[order] += traffic.within_pipelines(nodes, messages)
        return found


class Planner:
    """`model` is on the meta device. Without a `workload`, activations are left out and the split is a guess."""

    def __init__(
        self, project: Project, node_size: int, model: Any, footprint: Footprint, workload: Workload | None
    ) -> None:
        self.project, self.model, self.workload = project, model, workload
        self.node_size, self.world_size = node_size, node_size * project.nodes
        self.footprint = footprint
        self._dims = resolve_dims(project.options, model, self.node_size, self.world_size)
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        self._device = torch.device("cuda" if project.on_gpu else "cpu")
        self._splits: dict[object, Split] = {}
        self.given = self.estimate({})

    def estimate(self, changes: dict[str, Any]) -> Estimate:
        """Raises ValueError if the changes contradict the other options, the devices or the model."""
        wanted = {**vars(self.project.options), "pipeline_parallel_size": self._dims.pipeline_size, **changes}
        precision = wanted.pop("precision", self.project.precision)
        options = parse_options(**wanted)
        check_devices(options, self.world_size)
        dims = resolve_dims(options, self.model, self.node_size, self.world_size)
        parts = self._parts_of(options, dims, window := self._window(options, dims))
        if (key := (dims.candidates, parts)) not in self._splits:
            self._splits[key] = self._split(options, dims, parts)
        return Estimate(self, changes, options, precision, dims, self._splits[key], parts, window)

    def obstacle(self, options: Options, dims: ParallelDims) -> str | None:
        """Why batches stay whole, where the options leave that to the strategy."""
        if self.workload is None or not may_be_cut(options, dims):
            return None
        return self.workload.obstacle(dims.microbatches(options))

    def _window(self, options: Options, dims: ParallelDims) -> int:
        overlap, whole = options.overlap_accumulation, options.num_microbatches == 1 or self.obstacle(options, dims)
        overlaps = dims.pipeline_size > 1 and (overlap is True or (overlap == "auto" and whole))
        return dims.lanes if dims.lanes > 1 else self.project.accumulation if overlaps else 1

    def _parts_of(self, options: Options, dims: ParallelDims, window: int) -> int:
        parts = 1 if dims.lanes > 1 or self.obstacle(options, dims) else dims.microbatches(options, window)
        if self.workload is None:
            return parts
        if parts > 1 and window == 1 and options.num_microbatches == "auto":
            parts = choose_count(dims.candidates, self.workload.work(self._parameters), parts, self._device.type)
        return min(parts, self.workload.rows)

    def _split(self, options: Options, dims: ParallelDims, parts: int) -> Split:
        model_blocks = dims.model_blocks(self.model, options)
        profile = _guess_profile(model_blocks) if self.workload is None else self.workload.profile(model_blocks, parts)
        points, count = options.split_points or (), max(dims.microbatches(options), 2)
        schedule, placement = choose(dims.candidates, model_blocks, points, profile, count, self._device)
        return Split(model_blocks, schedule, placement, find_route(profile.usage.uses, placement))

    def recommend(self, budget: int) -> Estimate:
        """The least intrusive changes that leave room; failing that, that fit; failing that, about the smallest."""
        seen = []
        for changes in self._alternatives():
            try:
                seen.append(found := self.estimate(changes))
            except ValueError:
                continue
            if found.least_peak <= budget * _COMFORTABLE and found.peak <= budget * _COMFORTABLE:
                return found
        for found in seen:
            if found.least_peak <= budget and found.peak <= budget:
                return found
        least = min(found.least_peak for found in seen)
        return min((found for found in seen if found.least_peak <= max(least, budget)), key=lambda found: found.peak)

    def _alternatives(self) -> Iterator[dict[str, Any]]:
        """All combinations of changes. The earlier a knob is listed, the longer it is left alone."""
        options, precision, now = self.project.options, self.project.precision, self._dims.pipeline_size
        half, traced = {"16-mixed": "16-true"}.get(precision, "bf16-true"), self.workload is not None
        longer = [length for length in range(now + 1, self.world_size + 1) if self.world_size % length == 0]
        may_change_schedule = traced and options.schedule == "auto" and not options.split_points
        knobs: list[tuple[str, Sequence[Any]]] = [
            ("grad_dtype", [] if options.grad_dtype in HALF else ["bfloat16"]),
            ("precision", [] if precision.endswith("16-true") else [half]),
            ("offload_optimizer", [] if options.offload_optimizer else [True]),
            ("sharding_stage", [3] if options.sharding_stage < 3 else []),
            ("activation_checkpointing", [True] if traced and not options.activation_checkpointing else []),
            ("pipeline_parallel_size", [] if options.split_points else longer),
            ("schedule", ["1f1b"] if may_change_schedule else []),
            ("sharding_stage", range(options.sharding_stage + 1, 3)),
            ("sharding_group_size", [None] if options.sharding_group_size else []),
        ]
        choices = [[None, *((key, value) for value in values)] for key, values in knobs]
        for combination in itertools.product(*choices):
            changes = [change for change in reversed(combination) if change]
            if len(dict(changes)) == len(changes):
                yield dict(changes)


def may_be_cut(options: Options, dims: ParallelDims) -> bool:
    """Whether it is the strategy's trial that decides."""
    return options.num_microbatches == "auto" and options.microbatch_weight is None and dims.pipeline_size > dims.lanes


def _guess_profile(model_blocks: ModelBlocks) -> StepProfile:
    usage = guess_usage(model_blocks)
    layers = sum(weight.is_parameter and weight.tensor.dim() > 1 for weight in model_blocks.weights)
    share, linear_size = float(layers > 0), sum(usage.costs.values()) / max(layers, 1)
    return StepProfile(usage=usage, linear_share=share, linear_size=linear_size)
