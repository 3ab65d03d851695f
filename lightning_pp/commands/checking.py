"""`check`: the user's own model, with and without the strategy."""

from __future__ import annotations

import functools
import math
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_pp.commands.check_run import CheckRun, Gradients, RunResult
from lightning_pp.commands.project import Project, Source, open_project
from lightning_pp.commands.text import paragraph
from lightning_pp.commands.workers import CannotCheckError, WorkerError, run_workers
from lightning_pp.engine.config import check_devices
from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.strategy.summary import decision
from lightning_pp.utils import parsing
from lightning_pp.utils.dtypes import HALF

# For full and for half precision: the largest relative difference that rounding explains, and the share of the
# model's typical gradient below which a parameter's own is measured against that instead. Some are only rounding.
_TOLERANCE = {False: 1e-4, True: 3e-2}
_FLOOR = {False: 1e-2, True: 0.5}
_NOTABLE = 1e-3
_JITTERS = 2  # Runs that measure the rounding in a gradient.
_NOISE_SPREAD = 10  # By how much one draw of that rounding may exceed them.
_DTYPES = ("grad_dtype", "all_reduce_dtype", "reduce_scatter_dtype")
_ONE_RANK = {
    "pipeline_parallel_size": 1,
    "schedule": "auto",
    "stages_per_rank": "auto",
    "split_points": None,
    "sharding_group_size": None,
}


@dataclass(frozen=True, repr=False)
class CheckResult:
    """Print it for the verdicts and their remedies.

    Attributes:
        agrees: Whether the strategy's gradients are those of plain PyTorch: on whole batches or, if the options ask
            for a cut that may change them, on the same micro-batches.
        difference: The largest relative difference between the two, which is that of `worst_parameter`.
        cutting_effect: How much cutting the batch changes the whole gradient, relative to its norm.
    """

    agrees: bool
    difference: float
    worst_parameter: str
    cutting_effect: float
    _text: str = field(compare=False)

    @property
    def cutting_matters(self) -> bool:
        """Whether the configured cutting changes the gradients, which `--strict` does not let pass."""
        return not self.cutting_effect < _NOTABLE

    def __repr__(self) -> str:
        return self._text


def check(
    source: Source,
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
        source: The path of a LightningCLI yaml, a list of those, or a LightningModule, which is left unchanged.
        data: A LightningDataModule, a loader or a list of batches. None: the yaml's, or the module's own.
        devices: Processes to start. None: the yaml's devices, and at least 2. The next two also override the yaml's.
        steps: Optimizer steps to compare.
        time_limit: Seconds for the whole check.
        model_class: The model's import path, if the yaml has only its arguments. Likewise `data_class`.
        options: Those of `PipelineShardingStrategy`. They override the yaml's.

    Raises:
        UnsupportedError: The strategy refuses the model. The message has the remedy.
        PipelineError: The model fails, or the time is up.
    """
    steps, limit = parsing.count("steps", steps), parsing.count("time_limit", time_limit)
    trainer = {"devices": devices, "precision": precision, "accumulate_grad_batches": accumulate_grad_batches}
    classes = {"model_class": model_class, "data_class": data_class}
    with (
        open_project(source, **classes, trainer=trainer, options=options) as project,
        tempfile.TemporaryDirectory() as folder,
    ):
        make_data = project.find_data() if data is None else lambda: data
        count, size = project.devices or 2, project.options.pipeline_parallel_size
        if count == 1 and devices is None:
            count = 2 if size == "auto" else max(size, 2)
            project.notes.append(f"The yaml has one device, so {count} were used in order to test a pipeline.")
        try:
            check_devices(project.options, count)
        except ValueError as error:
            raise ValueError(f"{error} `check` starts {count} process(es); `--devices` changes that.") from None
        try:
            return _check(project, make_data, Path(folder), count, steps, time.monotonic() + limit)
        except TimeoutError:
            raise PipelineError(
                f"The check did not finish in {limit} s. Raise `--time-limit`, or check a smaller model or batch: "
                "it runs on the CPU, and half precision is slow there."
            ) from None


def _check(
    project: Project, data: Callable[[], Any], folder: Path, count: int, steps: int, deadline: float
) -> CheckResult:
    precision = project.precision if project.precision.startswith(("32", "64", "bf")) else f"bf{project.precision}"
    if precision != project.precision:
        project.notes.append(f"{precision} stood in for {project.precision}, whose loss scale skips the first steps.")
    new_run = partial(CheckRun, project, data, folder, steps=steps)

    def plain(name: str, precision: str, microbatches: int, jitter: int | None = None) -> RunResult:
        ready = new_run(name, precision=precision, microbatches=microbatches, jitter=jitter)
        try:
            run_workers(ready, 1, deadline)
        except WorkerError as error:
            raise PipelineError(f"The model fails without the strategy, on the CPU: {error}") from None
        return ready.result()

    def partitioned(name: str, precision: str, ranks: int, **changes: Any) -> RunResult:
        ready = new_run(name, precision=precision, changes=changes)
        try:
            run_workers(ready, ranks, deadline)
        except CannotCheckError:
            raise
        except UnsupportedError as error:
            raise UnsupportedError(f"The strategy refuses this project. {error}") from None
        except WorkerError as error:
            plain("whole", precision, 1)
            raise PipelineError(
                f"The model trains on whole batches without the strategy, but fails under it: {error}\n"
                "If the step needs whole batches, set `num_microbatches=1`."
            ) from None
        return ready.result()

    dtypes = {name: getattr(project.options, name) for name in _DTYPES}
    half = "16" in precision or any(dtype in HALF for dtype in dtypes.values())
    ours = partitioned("strategy", precision, count)
    parts, inexact, size = ours.parts, ours.inexact, ours.pipeline_size
    reference = f"plain PyTorch on {'the same micro-batches' if inexact else 'whole batches'}"
    theirs = plain("reference", precision, parts if inexact else 1)
    rounding: set[str] = set()

    @functools.cache
    def noise() -> dict[str, float]:
        again = [
            plain(f"jitter {seed}", precision, parts if inexact else 1, seed).gradients for seed in range(_JITTERS)
        ]
        return _noise_of_zero_gradients(theirs.gradients, again)

    def compare(actual: RunResult, expected: RunResult) -> tuple[float, str]:
        found = _worst_parameter(actual.gradients, expected.gradients, _FLOOR[half])
        if found[0] <= _TOLERANCE[half]:
            return found
        distances = _distances(actual.gradients, expected.gradients)
        excused = {name for name, size in noise().items() if distances[name] <= _NOISE_SPREAD * size}
        rounding.update(excused)
        return _worst_parameter(actual.gradients, expected.gradients, _FLOOR[half], excused)

    difference, worst = compare(ours, theirs)
    if inexact and difference > _TOLERANCE[half] and project.options.microbatch_weight is None:
        # Plain PyTorch weighs micro-batches by their rows, and the strategy by what the loss counts.
        alone = partitioned("alone", precision, 1, **_ONE_RANK, num_microbatches=parts)
        if compare(alone, theirs)[0] > _TOLERANCE[half]:
            reference = "one rank on the same micro-batches, weighted as the loss counts"
            difference, worst = compare(ours, alone)

    effect = 0.0
    if parts > 1:  # In full precision, since rounding would drown it.
        full = "32-true" if "16" in precision else precision
        cut = partitioned("full", full, count, **dict.fromkeys(dtypes)) if half else ours
        whole = plain("whole", full, 1) if half or inexact else theirs
        effect = _overall(cut.gradients, whole.gradients)

    agrees = difference <= _TOLERANCE[half]
    largest = f"The largest difference is {difference:.1e}, in `{worst}`; the limit is {_TOLERANCE[half]:.0e}."
    lines = [
        f"{len(ours.gradients)} step(s) on the CPU: {size} pipeline rank(s) x {count // size} replica(s), "
        f"{parts} micro-batch(es), precision {precision}",
        "",
        f"(a) The gradients {'agree with' if agrees else 'DIFFER from'} {reference}.",
        paragraph(largest if difference else "They are identical.", "    "),
        *([paragraph(_only_rounding(sorted(rounding)), "    ")] if rounding else []),
        *([] if agrees else [paragraph(_suspects(theirs.unfixed_draws), "    ")]),
        *_cutting(effect, parts, ours.whole, inexact),
        "",
        "Dropout was turned off, and other random draws in the step were replaced by fixed values.",
        *(paragraph(f"Note: {note}") for note in project.notes),
    ]
    return CheckResult(agrees, difference, worst, effect, "\n".join(lines))


def _norm(tensor: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(tensor.double()))
    return math.inf if math.isnan(norm) else norm


def _distances(ours: Gradients, theirs: Gradients) -> dict[str, float]:
    """For each parameter, over all steps."""
    found: dict[str, float] = {}
    for actual, expected in zip(ours, theirs, strict=True):
        for name, gradient in expected.items():
            found[name] = math.hypot(found.get(name, 0.0), _norm(actual[name].double() - gradient))
    return found


def _noise_of_zero_gradients(reference: Gradients, jittered: list[Gradients]) -> dict[str, float]:
    """The size of the rounding in each gradient that is nothing else, as that of a bias before batch norm is.

    Its terms cancel, so its own norm says nothing of their size. It shows itself by changing altogether when the
    weights move by their rounding error.
    """
    zeros = [{name: torch.zeros(()) for name in step} for step in reference]
    norms, changes = _distances(reference, zeros), [_distances(again, reference) for again in jittered]
    largest = {name: max(change[name] for change in changes) for name in norms}
    return {name: max(size, norms[name]) for name, size in largest.items() if norms[name] / 2 < size < math.inf}


def _only_rounding(names: list[str]) -> str:
    more = f" and {len(names) - 1} more" if names[1:] else ""
    return f"Not counted: `{names[0]}`{more}, whose gradient is zero but for rounding on both sides."


def _worst_parameter(
    ours: Gradients, theirs: Gradients, floor: float, excused: Collection[str] = ()
) -> tuple[float, str]:
    found = []
    for actual, expected in zip(ours, theirs, strict=True):
        norms = {name: _norm(gradient) for name, gradient in expected.items()}
        if broken := [name for name, norm in norms.items() if norm == math.inf]:
            raise PipelineError(
                f"Without the strategy, the gradient of `{broken[0]}` is not finite, so there is nothing to compare "
                "with. Check the loss and the data."
            )
        total = math.hypot(*norms.values())
        typical = total / math.sqrt(max(sum(gradient.numel() for gradient in expected.values()), 1))
        for name, gradient in expected.items():
            scale = max(norms[name], floor * typical * math.sqrt(gradient.numel()))
            distance = _norm(actual[name].double() - gradient)
            if (scale or distance) and name not in excused:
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


def _cutting(effect: float, parts: int, whole: str | None, inexact: str | None) -> list[str]:
    lines = [f"(b) {decision(parts, inexact is None)}"]
    if parts == 1:
        details = ["They are not cut, so the model sees them as it does under DDP."]
    elif effect < _NOTABLE:
        details = [f"Cutting a batch into {parts} does not change this model's gradients ({effect:.1e})."]
    else:
        details = [f"Cutting a batch into {parts} CHANGES this model's gradients by {effect:.1%}."]
    if whole:
        details.append(f"The cause: {whole}.")
        details.append('With `accumulate_grad_batches`, `overlap_accumulation` ("auto" or True) fills the pipeline.')
    if inexact:
        details.append(f"What stands against cutting: {inexact}.")
        details.append(
            "Without `num_microbatches` and `microbatch_weight`, the result is that of whole batches. If they then "
            "stay whole, `overlap_accumulation` fills the pipeline with `accumulate_grad_batches` of them."
        )
    return lines + [paragraph(detail, "    ") for detail in details]
