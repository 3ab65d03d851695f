"""The plan, as rank 0 prints it."""

from __future__ import annotations

from typing import NamedTuple

from lightning_pp.engine.config import Options
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.pipeline.planner import Plan

SHARDED_CHECKPOINTS = (
    "lightning_pp: checkpoints are folders. `ckpt_path` takes one, and so does `load_from_checkpoint` after "
    "`import lightning_pp`. For any other reader, make a file of it: `lightning-pp consolidate FOLDER FILE`."
)


def count(number: float) -> str:
    return next(
        (f"{number / size:.1f} {unit}" for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "K")) if number >= size),
        f"{number:.0f}",
    )


def stage_lines(model_blocks: ModelBlocks, placement: Placement) -> list[str]:
    lines = []
    for rank in sorted(set(placement.ranks)):
        stages = []
        for chunk in (chunk for chunk, holder in enumerate(placement.ranks) if holder == rank):
            names = [model_blocks.blocks[block].name for block in placement.order if placement.chunk_of[block] == chunk]
            stages.append(f"stage {chunk} ({' .. '.join(dict.fromkeys(names[:1] + names[-1:])) or 'no blocks'})")
        held = zip(model_blocks.weights, placement.holders, strict=True)
        size = sum(weight.tensor.numel() for weight, holders in held if weight.is_parameter and rank in holders)
        lines.append(f"  pipeline rank {rank}: {count(size)} parameters, {', '.join(stages)}")
    return lines


class Batching(NamedTuple):
    """How batches go through the pipeline. `whole` is why they are not cut."""

    rows: int | None
    parts: int
    accumulation: int
    whole: str | None
    exact: bool
    overlap: bool
    overlap_obstacle: str | None
    growing: list[str]
    shuffled: bool


def describe_plan(model: PartitionedModel, plan: Plan | None, run: Batching) -> str:
    mesh, options = model.mesh, model.options
    schedule = f"schedule {plan.schedule}, " if plan else ""
    lines = [
        f"lightning_pp: {mesh.pipeline_size} pipeline rank(s) x {mesh.replica_count} replica(s), {schedule}"
        f"sharding stage {options.sharding_stage}",
        *stage_lines(model.model_blocks, model.placement),
    ]
    if model.dims.lanes > 1:
        size = f" {run.rows * mesh.world_size * run.accumulation} = {run.rows} rows x" if run.rows else ":"
        factors = f"{mesh.world_size} ranks x {run.accumulation} accumulated"
        return "\n".join([*lines, f"  A whole batch from each rank, as under DDP; global batch size{size} {factors}"])
    lines += [
        f"  {run.parts} micro-batch(es) per batch",
        f"  {decision(run.parts, run.exact)}",
    ]
    rows, total = (run.rows, run.rows * mesh.replica_count * run.accumulation) if run.rows else (None, None)
    factors = f"{mesh.replica_count} replica(s) x {run.accumulation} accumulated"
    lines[-2] += f"; global batch size {total} = {rows} rows x {factors}" if rows else f"; global batch size: {factors}"
    if run.growing and run.parts > 1:
        lines.append(f"  Unlike a list of the module's, {' and '.join(run.growing)} gets items from each micro-batch.")
    if run.overlap and run.accumulation > 1:
        lines.append(f"  The {run.accumulation} batches of an accumulation window go through the pipeline together.")
    if run.shuffled:
        lines.append("  Lightning's sampler shuffles the training data as under DDP, even if the loader does not.")
    if mesh.pipeline_size > 1:
        lines.append("  A dataset that divides itself between ranks must go by `trainer.strategy.data_parallel_rank`.")
        lines.append('  For a batch on each rank, as under DDP and FSDP, use `strategy="pp_sharding_ddp"`.')
    return "\n".join(lines)


def decision(parts: int, exact: bool) -> str:
    if parts == 1:
        return "Batches stay whole."
    return "Batches are cut, " + ("and the result is that of whole batches." if exact else "as the options ask.")


def plan_warnings(model: PartitionedModel, plan: Plan | None, run: Batching) -> list[str]:
    warnings = []
    if 1 < (size := model.mesh.pipeline_size) > (blocks := len(model.model_blocks.blocks)):
        warnings.append(f"{blocks} block(s) leave some of {size} pipeline ranks idle. Lower `pipeline_parallel_size`.")
    if plan is None or run.whole is not None:
        return warnings
    if plan.serial and (run.parts > 1 or run.overlap or model.dims.lanes > 1):
        warnings.append(
            f"Micro-batches run one after another, because {plan.serial}, and a stage ends in between. "
            "Memory is divided, but there is no speed-up. Move that work to a hook or one stage."
        )
    elif model.dims.lanes == 1 and run.parts < size and not (run.overlap and run.accumulation > 1):
        warnings.append(f"{run.parts} micro-batch(es) leave the pipeline's ranks idle much of the time. {_remedy(run)}")
    return warnings


def whole_warning(run: Batching, from_start: bool) -> str:
    start = "Batches stay whole" if from_start else "From here on batches stay whole"
    return f"{start}, so that training is as under stock Lightning: {run.whole}. {_remedy(run)}"


def _remedy(run: Batching) -> str:
    if run.overlap and run.accumulation > 1:
        return "The batches of an `accumulate_grad_batches` window fill the pipeline instead."
    if run.parts > 1:
        return "Larger batches fill it, and so does `overlap_accumulation=True` with `accumulate_grad_batches`."
    if run.overlap_obstacle:
        return (
            f"The batches of an `accumulate_grad_batches` window go through the pipeline one at a time, because "
            f"{run.overlap_obstacle}. If that does not matter, `overlap_accumulation=True` fills it with them."
        )
    return (
        "Meanwhile one rank of the pipeline works at a time. To fill it, set the Trainer's `accumulate_grad_batches` "
        'and leave `overlap_accumulation` at "auto", or set it to True. Or use `strategy="pp_sharding_ddp"`, which '
        "fills it with a batch from each rank."
    )


def cutting_warning(options: Options, reason: str, difference: float | None) -> str:
    names = ["`num_microbatches`"] * (options.num_microbatches != "auto")
    names += ["`microbatch_weight`"] * (options.microbatch_weight is not None)
    if difference is None:
        measured = "The difference could not be measured."
    else:
        measured = f"On a few rows, cutting changed the gradient by {difference:.1%} of its norm."
    return (
        f"Batches are cut because of {' and '.join(names)}, so training may differ from that on whole batches: "
        f"{reason}. {measured} Remove {' and '.join(names)} to get stock Lightning's result."
    )


def report_warning(name: str) -> str:
    return (
        f"{name} cannot be computed from its values in the micro-batches, so it is their mean, or they are joined. "
        "Training is not affected. For the whole batch's value, compute it with torch's functions from sums or means "
        "over rows, use a torchmetrics metric, or set `num_microbatches=1`."
    )
