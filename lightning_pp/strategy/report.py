"""The plan, as rank 0 prints it."""

from __future__ import annotations

from torch import nn

from lightning_pp.partition.blocks import Anatomy
from lightning_pp.partition.placement import Placement
from lightning_pp.pipeline.runner import Plan
from lightning_pp.strategy.split import SplitModel


def count(number: float) -> str:
    return next(
        (f"{number / size:.1f} {unit}" for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "K")) if number >= size),
        f"{number:.0f}",
    )


def stage_lines(anatomy: Anatomy, placement: Placement) -> list[str]:
    lines = []
    for rank in sorted(set(placement.ranks)):
        stages = []
        for chunk in (chunk for chunk, holder in enumerate(placement.ranks) if holder == rank):
            names = [anatomy.blocks[block].name for block in placement.order if placement.chunk_of[block] == chunk]
            stages.append(f"stage {chunk} ({' .. '.join(dict.fromkeys(names[:1] + names[-1:])) or 'no blocks'})")
        held = zip(anatomy.weights, placement.holders, strict=True)
        size = sum(weight.tensor.numel() for weight, holders in held if weight.is_parameter and rank in holders)
        lines.append(f"  pipeline rank {rank}: {count(size)} parameters, {', '.join(stages)}")
    return lines


def describe_plan(split: SplitModel, plan: Plan | None, rows: int | None, parts: int, accumulation: int) -> str:
    mesh, options = split.mesh, split.options
    schedule = f"schedule {plan.schedule}, " if plan else ""
    lines = [
        f"lightning_pp: {mesh.pipeline_size} pipeline rank(s) x {mesh.replica_count} replica(s), {schedule}"
        f"sharding stage {options.sharding_stage}",
        *stage_lines(split.anatomy, split.placement),
        f"  {parts} micro-batch(es) per batch",
    ]
    if rows is not None:
        total = rows * mesh.replica_count * accumulation
        lines[-1] += (
            f"; global batch size {total} = {rows} rows x {mesh.replica_count} replica(s) x {accumulation} accumulated"
        )
    if mesh.pipeline_size > 1:
        lines.append("  A dataset that divides itself between ranks must go by `trainer.strategy.data_parallel_rank`.")
    if parts > 1:
        lines.append(
            "  A loss or layer that couples rows sees one micro-batch at a time, as under gradient accumulation."
        )
    return "\n".join(lines)


def plan_warnings(split: SplitModel, plan: Plan | None, parts: int, accumulation: int) -> list[str]:
    warnings = []
    norms = [
        name
        for name, module in split.model.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
    ]
    if norms and parts > 1:
        warnings.append(
            f"BatchNorm (`{norms[0]}` and {len(norms) - 1} more) will see micro-batches of 1/{parts} of a batch. "
            "To keep batches whole, use `num_microbatches=1`, `overlap_accumulation=True` and "
            "`accumulate_grad_batches`."
        )
    if 1 < (size := split.mesh.pipeline_size) > (blocks := len(split.anatomy.blocks)):
        warnings.append(f"{blocks} block(s) leave some of {size} pipeline ranks idle. Lower `pipeline_parallel_size`.")
    if plan is not None and plan.serial:
        warnings.append(
            f"Micro-batches run one after another, because {plan.serial}, with a cut between stages in the way. The "
            "result is right and memory is divided, but there is no speed-up. Move that work to a hook or one stage."
        )
    elif plan is not None and parts < 2 * split.mesh.pipeline_size and not split.options.overlap_accumulation:
        remedy = "`overlap_accumulation=True`" + ("" if accumulation > 1 else " with `accumulate_grad_batches`")
        warnings.append(f"{parts} micro-batch(es) leave the pipeline's ranks idle much of the time. {remedy} fills it.")
    return warnings
