"""`check`: the user's own model, with and without the strategy."""

from __future__ import annotations

import math
import os
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_pp.commands.config import parse_count
from lightning_pp.commands.project import Project, open_project
from lightning_pp.commands.text import paragraph
from lightning_pp.commands.trials import Trial
from lightning_pp.commands.workers import WorkerError, run_workers
from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.sharding.buckets import HALF
from lightning_pp.strategy.options import check_devices

Gradients = list[dict[str, Tensor]]

# For full and for half precision: the largest relative difference that rounding explains, and the share of the
# model's typical gradient below which a parameter's own is measured against that instead. Some are zero but for noise.
_TOLERANCE = {False: 1e-4, True: 3e-2}
_FLOOR = {False: 1e-2, True: 0.5}
_NOTABLE = 1e-3
_KEEP_WHOLE = (
    "set `num_microbatches=1`, and fill the pipeline with `overlap_accumulation=True` and `accumulate_grad_batches`"
)


@dataclass(frozen=True, repr=False)
class CheckResult:
    """Print it for the verdicts and their remedies.

    Attributes:
        agrees: Whether the strategy's gradients are those of plain PyTorch on the same micro-batches.
        difference: The largest relative difference between the two, which is that of `worst_parameter`.
        cutting_effect: How much cutting the batch changes the whole gradient, relative to its norm.
    """

    agrees: bool
    difference: float
    worst_parameter: str
    cutting_effect: float
    _text: str = field(compare=False)

    def __repr__(self) -> str:
        return self._text


def check(
    source: Any | str | os.PathLike[str],
    data: Any = None,
    *,
    devices: int | None = None,
    precision: str | None = None,
    accumulate_grad_batches: int | None = None,
    steps: int = 3,
    time_limit: int = 600,
    model_class: str | None = None,
    data_class: str | None = None,
    **options: Any,
) -> CheckResult:
    """Compare a few steps' gradients with plain PyTorch's, in CPU processes that this call starts and ends.

    Args:
        source: The path of a LightningCLI yaml, or a LightningModule, which is left unchanged.
        data: A LightningDataModule, a loader or a list of batches. None: the yaml's, or the module's own.
        devices: Processes to start. None: the yaml's devices, or 2. The next two also override the yaml's.
        steps: Optimizer steps to compare.
        time_limit: Seconds for the whole check.
        model_class: The model's import path, if the yaml has only its arguments. Likewise `data_class`.
        options: Those of `PipelineShardingStrategy`. They override the yaml's.

    Raises:
        UnsupportedError: The strategy refuses the model. The message has the remedy.
        PipelineError: The model fails, or the time is up.
    """
    steps, limit = parse_count("steps", steps), parse_count("time_limit", time_limit)
    trainer = {"devices": devices, "precision": precision, "accumulate_grad_batches": accumulate_grad_batches}
    classes = {"model_class": model_class, "data_class": data_class}
    with (
        open_project(source, **classes, with_data=data is None, trainer=trainer, options=options) as project,
        tempfile.TemporaryDirectory() as folder,
    ):
        if data is not None:
            project.data = lambda: data
        count = project.devices or 2
        try:
            check_devices(project.options, count)
        except ValueError as error:
            raise ValueError(f"{error} `check` starts {count} process(es); `--devices` changes that.") from None
        try:
            return _check(project, Path(folder), count, steps, time.monotonic() + limit)
        except TimeoutError:
            raise PipelineError(
                f"The check did not finish in {limit} s. Raise `--time-limit`, or check a smaller model or batch: "
                "it runs on the CPU, and half precision is slow there."
            ) from None


def _check(project: Project, folder: Path, count: int, steps: int, deadline: float) -> CheckResult:
    precision = project.precision if project.precision.startswith(("32", "64", "bf")) else f"bf{project.precision}"
    if precision != project.precision:
        project.notes.append(f"{precision} stood in for {project.precision}, whose loss scale skips the first steps.")
    trial = partial(Trial, project, folder, steps=steps)

    def plain(name: str, precision: str, microbatches: int) -> dict[str, Any]:
        ready = trial(name, precision=precision, microbatches=microbatches)
        try:
            run_workers(ready, 1, deadline)
        except WorkerError as error:
            raise PipelineError(f"The model fails without the strategy, on the CPU: {error}") from None
        return ready.result()

    divided = trial("strategy", precision=precision)
    try:
        run_workers(divided, count, deadline)
    except UnsupportedError as error:
        raise UnsupportedError(f"The strategy refuses this project. {error}") from None
    except WorkerError as error:
        plain("whole", precision, 1)
        raise PipelineError(
            f"The model trains on whole batches without the strategy, but fails under it: {error}\n"
            f"If the step needs whole batches, {_KEEP_WHOLE}."
        ) from None
    ours = divided.result()
    theirs = cut = whole = plain("cut", precision, ours["microbatches"])
    if theirs["parts"] > 1:
        if "16" in precision:  # Its rounding would drown the effect of cutting.
            cut = plain("exact", "32-true", ours["microbatches"])
        whole = plain("whole", "32-true" if "16" in precision else precision, 1)

    dtypes = (project.options.grad_dtype, project.options.all_reduce_dtype, project.options.reduce_scatter_dtype)
    half = "16" in precision or any(dtype in HALF for dtype in dtypes)
    difference, worst = _worst_parameter(ours["gradients"], theirs["gradients"], _FLOOR[half])
    agrees, effect = difference <= _TOLERANCE[half], _overall(cut["gradients"], whole["gradients"])
    size = ours["pipeline_size"]
    largest = f"The largest difference is {difference:.1e}, in `{worst}`; the limit is {_TOLERANCE[half]:.0e}."
    lines = [
        f"{len(ours['gradients'])} step(s) on the CPU: {size} pipeline rank(s) x {count // size} replica(s), "
        f"{theirs['parts']} micro-batch(es), precision {precision}",
        "",
        f"(a) The gradients {'agree with' if agrees else 'DIFFER from'} plain PyTorch on the same micro-batches.",
        paragraph(largest if difference else "They are identical.", "    "),
        *([] if agrees else [paragraph(_suspects(theirs["unfixed_draws"]), "    ")]),
        *_cutting(effect, theirs["parts"], theirs["norms"]),
        "",
        "Dropout was turned off, and other random draws in the step were replaced by fixed values.",
        *(paragraph(f"Note: {note}") for note in project.notes),
    ]
    return CheckResult(agrees, difference, worst, effect, "\n".join(lines))


def _norm(tensor: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(tensor.double()))
    return math.inf if math.isnan(norm) else norm


def _worst_parameter(ours: Gradients, theirs: Gradients, floor: float) -> tuple[float, str]:
    found = []
    for actual, expected in zip(ours, theirs, strict=True):
        norms = {name: _norm(gradient) for name, gradient in expected.items()}
        if broken := [name for name, norm in norms.items() if norm == math.inf]:
            raise PipelineError(
                f"Without the strategy, the gradient of `{broken[0]}` is not finite on these micro-batches, so there "
                "is nothing to compare with. If one of them has no valid target, set `microbatch_weight`."
            )
        total = math.hypot(*norms.values())
        typical = total / math.sqrt(max(sum(gradient.numel() for gradient in expected.values()), 1))
        for name, gradient in expected.items():
            scale = max(norms[name], floor * typical * math.sqrt(gradient.numel()))
            distance = _norm(actual[name].double() - gradient)
            if scale or distance:
                found.append((distance / scale if scale else math.inf, name))
    if not found:
        raise PipelineError("All gradients are zero, so there is nothing to compare. Check the loss and the data.")
    return max(found)


def _overall(cut: Gradients, whole: Gradients) -> float:
    effects = [0.0]
    for actual, expected in zip(cut, whole, strict=True):
        distance = math.hypot(*(_norm(actual[name].double() - gradient) for name, gradient in expected.items()))
        scale = math.hypot(*map(_norm, expected.values()))
        if distance:
            effects.append(distance / scale if 0 < scale < math.inf else math.inf)
    return max(effects)


def _suspects(unfixed_draws: bool) -> str:
    if unfixed_draws:
        return (
            "The step draws from a distribution of torch's that could not be fixed, which may be the whole cause. "
            "Check again with that draw replaced by a constant."
        )
    return (
        "Look for something in the step that depends on the rank, the number of ranks, the time or a generator of its "
        "own. If there is nothing, this is a fault of the strategy: do not train this model with it, and report it."
    )


def _cutting(effect: float, parts: int, norms: list[str]) -> list[str]:
    if parts == 1:
        return ["(b) Batches are not cut, so the model sees them as it does under DDP."]
    if effect < _NOTABLE:
        return [f"(b) Cutting a batch into {parts} does not change this model's gradients ({effect:.1e})."]
    counted = (
        "If the loss is divided by a count of valid targets (masked or padded tokens, class weights), set "
        "`microbatch_weight` to a function that gives that count for a micro-batch."
    )
    coupled = f"If the loss is a sum, or couples rows (contrastive, mixup, a router's balance), {_KEEP_WHOLE}."
    if norms:
        layers = f"`{norms[0]}`" + (f" and {len(norms) - 1} more" if len(norms) > 1 else "")
        remedies = [f"BatchNorm ({layers}) sees one micro-batch at a time. To keep batches whole, {_KEEP_WHOLE}."]
    else:
        remedies = [counted, coupled]
    return [
        f"(b) Cutting a batch into {parts} CHANGES this model's gradients by {effect:.1%}, as accumulation would.",
        *(paragraph(remedy, "    ") for remedy in remedies),
    ]
