"""`plan`: the stages, the memory and the idle share of a run that has not been started."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_pp.commands.config import parse_size
from lightning_pp.commands.memory import Footprint, RankMemory
from lightning_pp.commands.meta_init import meta_copy, meta_model, meta_optimizer
from lightning_pp.commands.project import Project, open_project, quiet
from lightning_pp.commands.text import paragraph, size, table
from lightning_pp.engine.config import Options, check_devices, parse_options
from lightning_pp.engine.parallel_dims import ParallelDims, resolve_dims
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement, guess_usage
from lightning_pp.pipeline.planner import choose
from lightning_pp.pipeline.schedules import build_schedule, most_suspended
from lightning_pp.pipeline.simulator import Costs, simulate_schedule
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.sharding.config import check_optimizer
from lightning_pp.strategy import summary
from lightning_pp.utils.dtypes import HALF

# The share of a device that a recommendation fills, if it can. The rest is for activations.
_COMFORTABLE = 0.8
_WORKSPACE = 32 * 2**20  # What torch gives cuBLAS for each thread on an H100.


@dataclass(frozen=True, repr=False)
class PlanResult:
    """Print it for the whole plan.

    Attributes:
        ranks: The bytes on each pipeline rank, without activations.
        idle_share: The simulated part of the ranks' time in which they wait.
        fits: Whether any options fit `memory`. None without it.
        recommended: The strategy's options, and perhaps the Trainer's `precision`, to change for that.
    """

    ranks: tuple[RankMemory, ...]
    idle_share: float
    fits: bool | None
    recommended: dict[str, Any]
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text


def plan(
    source: Any | str | os.PathLike[str],
    *,
    devices: int | None = None,
    num_nodes: int | None = None,
    precision: str | None = None,
    accumulate_grad_batches: int | None = None,
    memory: int | str | None = None,
    model_class: str | None = None,
    **options: Any,
) -> PlanResult:
    """Plan a run in this process, without allocating weights or loading data.

    Args:
        source: The path of a LightningCLI yaml, or a LightningModule, which is left unchanged.
        devices: Devices on each node. This and the next three are the Trainer's, and override the yaml's.
        memory: The size of one device, in bytes or as "80GB", to recommend options for.
        model_class: The model's import path, if the yaml has only its arguments.
        options: Those of `PipelineShardingStrategy`. They override the yaml's.
    """
    budget = None if memory is None else parse_size("memory", memory)
    trainer = {"devices": devices, "num_nodes": num_nodes, "precision": precision}
    trainer["accumulate_grad_batches"] = accumulate_grad_batches
    with open_project(source, model_class=model_class, with_data=False, trainer=trainer, options=options) as project:
        if project.devices is None:
            raise ValueError("The number of devices is not known. Give `--devices N`, or set `trainer.devices`.")
        check_devices(project.options, project.devices * project.nodes)
        with quiet(), torch.random.fork_rng(devices=[]):
            make = (lambda: meta_copy(source)) if isinstance(source, nn.Module) else project.model
            planner = _Planner(project, project.devices, meta_model(make, project.notes))
    given = planner.estimate({})
    microbatches, idle_share = planner.simulate(given)
    lines = planner.describe(given, microbatches, idle_share)
    fits, changes = None, {}
    if budget is not None:
        best = planner.recommend(budget)
        fits = best.peak <= budget
        changes = best.changes if fits else {}
        lines += ["", *_advice(given, best, budget, planner)]
    lines += [paragraph(f"Note: {note}") for note in project.notes]
    return PlanResult(given.ranks, idle_share, fits, changes, "\n".join(lines))


class _Estimate(NamedTuple):
    changes: dict[str, Any]
    options: Options
    dims: ParallelDims
    schedule: str
    model_blocks: ModelBlocks
    placement: Placement
    ranks: tuple[RankMemory, ...]

    @property
    def peak(self) -> int:
        return max(rank.total for rank in self.ranks)


class _Planner:
    def __init__(self, project: Project, node_size: int, model: Any) -> None:
        if not model.automatic_optimization:
            raise UnsupportedError(
                "The strategy cannot run manual optimization. Use automatic optimization with one optimizer."
            )
        optimizer = meta_optimizer(model, project.notes)
        check_optimizer(optimizer, project.options)
        self._project, self._model, self._optimizer_name = project, model, type(optimizer).__name__
        self._node_size, self._world_size = node_size, node_size * project.nodes
        self._footprint = Footprint(optimizer, project.notes)
        self._dims = resolve_dims(project.options, model, self._node_size, self._world_size)
        self._partitions: dict[object, tuple[ModelBlocks, str, Placement]] = {}

    def estimate(self, changes: dict[str, Any]) -> _Estimate:
        """Raises ValueError if the changes contradict the other options, the devices or the model."""
        wanted = {**vars(self._project.options), "pipeline_parallel_size": self._dims.pipeline_size, **changes}
        precision = wanted.pop("precision", self._project.precision)
        options = parse_options(**wanted)
        check_devices(options, self._world_size)
        dims = resolve_dims(options, self._model, self._node_size, self._world_size)
        if dims.candidates not in self._partitions:
            model_blocks, points = dims.model_blocks(self._model, options), options.split_points or ()
            microbatches, device = max(dims.microbatches(options), 2), torch.device("cuda")
            chosen = choose(dims.candidates, model_blocks, points, _guess_profile(model_blocks), microbatches, device)
            self._partitions[dims.candidates] = model_blocks, *chosen
        model_blocks, schedule, placement = self._partitions[dims.candidates]
        ranks = self._footprint.ranks(model_blocks, placement, dims.shard_count, options, precision)
        return _Estimate(changes, options, dims, schedule, model_blocks, placement, ranks)

    def simulate(self, estimate: _Estimate) -> tuple[int, float]:
        """The micro-batches that go through the pipeline together, and the idle share."""
        overlap, whole = estimate.options.overlap_accumulation, estimate.options.num_microbatches == 1
        window = self._project.accumulation if overlap is True or (overlap == "auto" and whole) else 1
        window = 1 if estimate.dims.lanes > 1 else window
        microbatches = estimate.dims.microbatches(estimate.options, window) * window
        route, costs = estimate.placement.ranks, estimate.placement.costs
        schedule = build_schedule(estimate.schedule, route, microbatches)
        return microbatches, simulate_schedule(schedule, route, Costs(costs, costs, costs)).idle_share

    def recommend(self, budget: int) -> _Estimate:
        """The least intrusive changes that leave room; failing that, that fit; failing that, the smallest."""
        seen = []
        for changes in self._alternatives():
            try:
                seen.append(self.estimate(changes))
            except ValueError:
                continue
            if seen[-1].peak <= budget * _COMFORTABLE:
                return seen[-1]
        return next((found for found in seen if found.peak <= budget), min(seen, key=lambda found: found.peak))

    def _alternatives(self) -> Iterator[dict[str, Any]]:
        """All combinations of changes. The earlier a knob is listed, the longer it is left alone."""
        options, precision, now = self._project.options, self._project.precision, self._dims.pipeline_size
        half = {"16-mixed": "16-true"}.get(precision, "bf16-true")
        longer = [length for length in range(now + 1, self._world_size + 1) if self._world_size % length == 0]
        knobs: dict[str, list[Any]] = {
            "grad_dtype": [] if options.grad_dtype in HALF else ["bfloat16"],
            "precision": [] if precision.endswith("16-true") else [half],
            "offload_optimizer": [] if options.offload_optimizer else [True],
            "pipeline_parallel_size": [] if options.split_points else longer,
            "sharding_stage": list(range(options.sharding_stage + 1, 3)),
            "sharding_group_size": [None] if options.sharding_group_size else [],
        }
        choices = [[{}, *({key: value} for value in values)] for key, values in knobs.items()]
        for combination in itertools.product(*choices):
            yield {key: value for change in reversed(combination) for key, value in change.items()}

    def describe(self, estimate: _Estimate, microbatches: int, idle_share: float) -> list[str]:
        dims, parameters = estimate.dims, list(self._model.parameters())
        total, frozen = (sum(p.numel() for p in parameters if all_ or not p.requires_grad) for all_ in (True, False))
        lines = [
            f"{type(self._model).__name__}: {summary.count(total)} parameters"
            + (f" ({summary.count(frozen)} frozen)" if frozen else "")
            + f", {self._optimizer_name}, precision {self._project.precision}",
            f"{self._world_size} device(s): {dims.pipeline_size} pipeline rank(s) x {dims.replica_count} "
            f"replica(s), sharding stage {estimate.options.sharding_stage}",
            *summary.stage_lines(estimate.model_blocks, estimate.placement),
            "",
            *_memory_table(estimate.ranks),
            "Activations are not included, nor are the temporary tensors of the backward pass and the update.",
        ]
        if dims.pipeline_size > 1:
            counts = {microbatches, max(microbatches - 1, 1)}  # The very first micro-batch runs alone.
            schedules = (build_schedule(estimate.schedule, estimate.placement.ranks, count) for count in counts)
            threads = max(most_suspended(order) for schedule in schedules for order in schedule)
            lines.append(
                paragraph(
                    f"A rank also runs steps on up to {threads} thread(s), whose cuBLAS workspaces take "
                    f"{size(threads * _WORKSPACE)} on an H100."
                )
            )
            text = (
                f"Schedule {estimate.schedule} with {microbatches} micro-batch(es): ranks are idle {idle_share:.1%} of "
                "the time, simulated without communication. A batch needs a row for each of its micro-batches."
            )
            if estimate.options.split_points is None:
                text += (
                    " The strategy balances again once it has seen a step, so its split and schedule may differ "
                    "slightly; `split_points` and `schedule` fix them."
                )
            lines += ["", paragraph(text)]
        return lines


def _guess_profile(model_blocks: ModelBlocks) -> StepProfile:
    usage = guess_usage(model_blocks)
    layers = sum(isinstance(module, nn.Linear) for _, block in model_blocks.blocks for module in block.modules())
    share, linear_size = float(layers > 0), sum(usage.costs.values()) / max(layers, 1)
    return StepProfile(usage=usage, linear_share=share, linear_size=linear_size)


def _memory_table(ranks: tuple[RankMemory, ...]) -> list[str]:
    titles = {"weights": "weights", "gradients": "gradients", "optimizer": "optimizer", "in_transit": "in transit"}
    titles.update(total="total", host="on the host")
    optional = [name for name in ("in_transit", "host") if not any(getattr(rank, name) for rank in ranks)]
    names = [name for name in titles if name not in optional]
    rows = [[str(number), *(size(getattr(rank, name)) for name in names)] for number, rank in enumerate(ranks)]
    return table([["pipeline rank", *(titles[name] for name in names)], *rows])


def _advice(given: _Estimate, best: _Estimate, budget: int, planner: _Planner) -> list[str]:
    def room(estimate: _Estimate) -> str:
        left = budget - estimate.peak
        return f"needs {size(estimate.peak)}" + (f", which leaves {size(left)} for activations" if left >= 0 else "")

    changes = ", ".join(f"{key}={value!r}" for key, value in best.changes.items())
    lines = [f"For {size(budget)} a device: as configured, the fullest rank {room(given)}."]
    if best.peak > budget:
        least = f" With {changes} it still {room(best)}." if changes else ""
        lines.append(f"No options fit.{least} Use more devices, or train fewer parameters.")
    elif changes:
        host = max(rank.host for rank in best.ranks)
        lines.append(
            f"Recommended: {changes}. Then it {room(best)}"
            + (f", and {size(host)} of host memory" if host else "")
            + (f"; ranks are idle {planner.simulate(best)[1]:.1%} of the time." if best.dims.pipeline_size > 1 else ".")
        )
        if {"precision", "grad_dtype"} & set(best.changes):
            lines.append("A lower precision changes the numbers that you train with.")
    else:
        lines.append("It fits without changes.")
    if best.peak <= budget and not given.options.activation_checkpointing:
        lines.append("If the activations need more, set activation_checkpointing=True.")
    return [paragraph(line) for line in lines]
