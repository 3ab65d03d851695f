"""A plan in words and tables."""

from __future__ import annotations

from lightning_pp.commands.estimates import Estimate, may_be_cut
from lightning_pp.commands.memory import RankMemory
from lightning_pp.commands.text import paragraph, size, table
from lightning_pp.pipeline.schedules import build_schedule, most_suspended
from lightning_pp.strategy import summary

_WORKSPACE = 32 * 2**20  # What torch gives cuBLAS for each thread on an H100.


def describe_run(estimate: Estimate, optimizers: str) -> list[str]:
    planner, dims, split = estimate.planner, estimate.dims, estimate.split
    parameters = list(planner.model.parameters())
    total, frozen = (sum(p.numel() for p in parameters if all_ or not p.requires_grad) for all_ in (True, False))
    lines = [
        f"{type(planner.model).__name__}: {summary.count(total)} parameters"
        + (f" ({summary.count(frozen)} frozen)" if frozen else "")
        + f", {optimizers}, precision {estimate.precision}",
        f"{planner.world_size} device(s): {dims.pipeline_size} pipeline rank(s) x {dims.replica_count} "
        f"replica(s), sharding stage {estimate.options.sharding_stage}",
        *summary.stage_lines(split.model_blocks, split.placement),
        "",
        *_memory_table(estimate.ranks),
        paragraph(_basis(estimate)),
    ]
    if dims.pipeline_size == 1:
        return lines
    if planner.project.on_gpu:
        counts = {estimate.microbatches, max(estimate.microbatches - 1, 1)}  # The very first micro-batch runs alone.
        schedules = (build_schedule(split.schedule, split.route.ranks, count) for count in counts)
        threads = max(most_suspended(order) for schedule in schedules for order in schedule)
        text = f"A rank also runs steps on up to {threads} thread(s), whose cuBLAS workspaces take "
        lines.append(paragraph(f"{text}{size(threads * _WORKSPACE)} on an H100."))
    text = (
        f"Schedule {split.schedule} with {estimate.microbatches} micro-batch(es): ranks are idle "
        f"{estimate.idle_share:.1%} of the time, simulated without communication."
    )
    if planner.workload is None:
        text += " A batch needs a row for each of its micro-batches."
    if planner.workload is None and estimate.options.split_points is None:
        text += (
            " The strategy balances again once it has seen a step, so its split and schedule may differ "
            "slightly; `split_points` and `schedule` fix them."
        )
    return [*lines, "", paragraph(text)]


def _basis(estimate: Estimate) -> str:
    workload, options = estimate.planner.workload, estimate.options
    if workload is None:
        return "Activations are not included. For those, give the data (`--data`) or a batch's shapes (`--batch`)."
    text = f"Activations are for batches of {workload.rows} row(s)"
    if estimate.parts > 1:
        text += f", in micro-batches of {workload.part_rows(estimate.parts)}."
        if may_be_cut(options, estimate.dims):
            whole = estimate.planner.estimate({"num_microbatches": 1}).peak
            text += f" If `check` finds that batches stay whole, the fullest rank needs {size(whole)}."
        return text
    obstacle = estimate.planner.obstacle(options, estimate.dims)
    return f"{text}, which stay whole because {obstacle}." if obstacle else f"{text}."


def _memory_table(ranks: tuple[RankMemory, ...]) -> list[str]:
    titles = {"weights": "weights", "gradients": "gradients", "optimizer": "optimizer", "in_transit": "in transit"}
    titles.update(activations="activations", total="total", host="on the host")
    unused = [name for name in ("in_transit", "activations", "host") if not any(getattr(r, name) for r in ranks)]
    names = [name for name in titles if name not in unused]
    rows = [[str(number), *(size(getattr(rank, name)) for name in names)] for number, rank in enumerate(ranks)]
    return table([["pipeline rank", *(titles[name] for name in names)], *rows])


def describe_traffic(estimate: Estimate, crossing: dict[str, int]) -> list[str]:
    partial = estimate.planner.workload is None and estimate.dims.pipeline_size > 1
    rows = [
        [order + " (as configured)" * (order == estimate.options.rank_order), size(n)] for order, n in crossing.items()
    ]
    return table([["rank_order", "between nodes in a step" + ", without activations" * partial], *rows])


def advice(given: Estimate, best: Estimate, budget: int) -> list[str]:
    traced = given.planner.workload is not None

    def room(estimate: Estimate) -> str:
        left, use = budget - estimate.peak, "free" if traced else "for activations"
        return f"needs {size(estimate.peak)}" + (f", which leaves {size(left)} {use}" if left >= 0 else "")

    changes = ", ".join(f"{key}={value!r}" for key, value in best.changes.items())
    lines = [f"For {size(budget)} a device: as configured, the fullest rank {room(given)}."]
    if best.peak > budget:
        least = f" With {changes} it still {room(best)}." if changes else ""
        batches = " or smaller batches" if traced and best.least_peak <= budget else ""
        lines.append(f"No options fit.{least} Use more devices{batches}, or train fewer parameters.")
    elif changes:
        host = max(rank.host for rank in best.ranks)
        lines.append(
            f"Recommended: {changes}. Then it {room(best)}"
            + (f", and {size(host)} of host memory" if host else "")
            + (f"; ranks are idle {best.idle_share:.1%} of the time." if best.dims.pipeline_size > 1 else ".")
        )
        before, after = (estimate.dims.replica_count * estimate.dims.lanes for estimate in (given, best))
        if after != before:
            lines.append(f"A step then takes {after} batch(es) where it took {before}. Accumulate to make up for that.")
        if {"precision", "grad_dtype"} & set(best.changes):
            lines.append("A lower precision changes the numbers that you train with.")
    else:
        lines.append("It fits without changes.")
    if best.peak <= budget and not traced and not given.options.activation_checkpointing:
        lines.append("If the activations need more, set activation_checkpointing=True.")
    return [paragraph(line) for line in lines]
