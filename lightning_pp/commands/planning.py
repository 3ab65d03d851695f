"""`plan`: the stages, the memory and the idle share of a run that has not been started."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_pp.commands import plan_report
from lightning_pp.commands.batches import parse_batch
from lightning_pp.commands.config import parse_size
from lightning_pp.commands.estimates import Planner
from lightning_pp.commands.memory import Footprint, RankMemory
from lightning_pp.commands.meta_init import meta_copy, meta_model, meta_optimizers
from lightning_pp.commands.project import Project, Source, open_project, quiet
from lightning_pp.commands.text import paragraph
from lightning_pp.commands.workload import WorkloadError, find_workload
from lightning_pp.engine.config import check_devices
from lightning_pp.engine.parallel_dims import resolve_dims
from lightning_pp.sharding.config import check_optimizer
from lightning_pp.utils.patching import Patch, Patches


@dataclass(frozen=True, repr=False)
class PlanResult:
    """Print it for the whole plan.

    Attributes:
        ranks: The bytes on each pipeline rank. They include activations if the batch is known.
        idle_share: The simulated part of the ranks' time in which they wait.
        fits: Whether any options fit `memory`. None without it.
        recommended: The strategy's options, and perhaps the Trainer's `precision`, to change for that.
        cross_node_bytes: For each `rank_order`, what all nodes together send to others in an optimizer step.
    """

    ranks: tuple[RankMemory, ...]
    idle_share: float
    fits: bool | None
    recommended: dict[str, Any]
    cross_node_bytes: dict[str, int]
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text


def plan(
    source: Source,
    data: Any = None,
    *,
    batch: Any = None,
    accelerator: str | None = None,
    devices: int | None = None,
    num_nodes: int | None = None,
    precision: str | None = None,
    accumulate_grad_batches: int | None = None,
    memory: int | str | None = None,
    model_class: str | None = None,
    data_class: str | None = None,
    **options: Any,
) -> PlanResult:
    """Plan a run in this process, without allocating weights or activations.

    Args:
        source: The path of a LightningCLI yaml, a list of those, or a LightningModule, which is left unchanged.
        data: A LightningDataModule, a loader or a list of batches, of which one is read. None: the yaml's, or the
            module's own. Without any, activations are left out.
        batch: Instead of `data`, a batch whose tensors may be on the meta device, or its shapes as a text:
            "64x3x224x224,64:int64" or "input_ids=8x4096:int64,labels=8x4096:int64".
        accelerator: "cpu" plans for a run on the CPU, and any other for GPUs. This and the next four are the
            Trainer's, and override the yaml's.
        devices: Devices on each node.
        memory: The size of one device, in bytes or as "80GB", to recommend options for.
        model_class: The model's import path, if the yaml has only its arguments. Likewise `data_class`.
        options: Those of `PipelineShardingStrategy`. They override the yaml's.
    """
    budget = None if memory is None else parse_size("memory", memory)
    if data is not None and batch is not None:
        raise ValueError("Both `data` and `batch` say what a batch is like. Give one of them.")
    batch = parse_batch(batch) if isinstance(batch, str) else batch
    trainer = {"accelerator": accelerator, "devices": devices, "num_nodes": num_nodes, "precision": precision}
    trainer["accumulate_grad_batches"] = accumulate_grad_batches
    classes = {"model_class": model_class, "data_class": data_class}
    with (
        open_project(source, **classes, trainer=trainer, options=options) as project,
        quiet(),
        torch.random.fork_rng(devices=[]),
    ):
        if project.devices is None:
            raise ValueError("The number of devices is not known. Give `--devices N`, or set `trainer.devices`.")
        check_devices(project.options, project.devices * project.nodes)
        model = meta_model(
            (lambda: meta_copy(source)) if isinstance(source, nn.Module) else project.model, project.notes
        )
        optimizers = meta_optimizers(model, project.notes)
        for optimizer in optimizers:
            check_optimizer(optimizer, project.options)
        names = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
        planner = partial(Planner, project, project.devices, model, Footprint(optimizers, project.notes))
        try:
            with _as_first_rank(project, project.devices, model):
                return _result(planner(find_workload(project, model, optimizers, data, batch)), names, budget)
        except WorkloadError as error:
            # Data that was only found, in the yaml or the module, may be out of reach on this machine.
            if data is not None or batch is not None:
                raise
            project.notes.append(f"Activations are left out: {error}.")
        return _result(planner(None), names, budget)


def _as_first_rank(project: Project, node_size: int, model: Any) -> Patches:
    """A loader may divide its data, or its batch size, by what the strategy says."""
    dims, patches = resolve_dims(project.options, model, node_size, node_size * project.nodes), Patches()
    sizes = {"world_size": node_size * project.nodes, "data_parallel_size": dims.replica_count * dims.lanes}
    for name, value in {**sizes, "data_parallel_rank": 0, "pipeline_rank": 0}.items():
        patches.set(Patch.DRY_STEP, model.trainer.strategy, name, value)
    return patches


def _result(planner: Planner, optimizers: str, budget: int | None) -> PlanResult:
    given, crossing = planner.given, planner.given.cross_node_bytes()
    lines = plan_report.describe_run(given, optimizers)
    if planner.project.nodes > 1:
        lines += ["", *plan_report.describe_traffic(given, crossing)]
    fits, changes = None, {}
    if budget is not None:
        best = planner.recommend(budget)
        fits = best.peak <= budget
        changes = best.changes if fits else {}
        lines += ["", *plan_report.advice(given, best, budget)]
    lines += [paragraph(f"Note: {note}") for note in planner.project.notes]
    return PlanResult(given.ranks, given.idle_share, fits, changes, crossing, "\n".join(lines))
