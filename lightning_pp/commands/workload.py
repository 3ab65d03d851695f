"""The batch that a plan is made for, and the traces of the model's step on parts of it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_pp.commands.batches import as_given_to_step, first_batches
from lightning_pp.commands.memory import WEIGHT_DTYPES
from lightning_pp.commands.project import DATA_MODULES, Project, describe
from lightning_pp.commands.step_trace import StepTrace, StepTracer
from lightning_pp.errors import PipelineError
from lightning_pp.microbatch.cutter import Cutter, UncuttableError, sizes_of, tensors
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.pipeline import microbatch_count
from lightning_pp.replay.profiler import StepProfile
from lightning_pp.strategy import lightning_compat


class Workload:
    """`owner` has the hooks that change a batch on its way to the step, if any do.

    Attributes:
        rows: Those of the batch, or 1 if it cannot be cut.
    """

    def __init__(self, tracer: StepTracer, precision: str, batch: Any, owner: Any = None) -> None:
        self._tracer, self._precision, self._batch, self._owner = tracer, precision, batch, owner
        self._traces: dict[object, StepTrace] = {}
        self.rows = 1
        with contextlib.suppress(UncuttableError):
            self.rows = sum(Cutter().cut(batch, 2)[1])
        # Whether batches are cut is not known yet, and a step need not work on a part.
        self._first = self.trace(1, self._precision, [])
        self._obstacles: list[str | None] = []

    def part_rows(self, parts: int) -> int:
        return sizes_of(self.rows, parts)[0]

    def obstacle(self, parts: int) -> str | None:
        """Why the strategy will not cut batches, as far as shapes show. The first `parts` asked about decide."""
        if not self._obstacles:
            self._obstacles.append(self._find_obstacle(parts))
        return self._obstacles[0]

    def _find_obstacle(self, parts: int) -> str | None:
        if self._first.has_batch_norm:
            return "the step has batch norm"
        try:
            part = self.trace(parts, self._precision, []).largest_storages()
        except WorkloadError as error:
            return str(error)
        whole, rows = self._first.largest_storages(), self.part_rows(parts)
        squares = (a * rows**2 == b * self.rows**2 for a, b in zip(whole, part, strict=False) if a > b)
        return "the step pairs rows with each other" if len(whole) == len(part) and any(squares) else None

    def work(self, parameters: int) -> microbatch_count.Workload:
        calls = self._first.calls
        return microbatch_count.Workload(sum(call.cost for call in calls), len(calls), parameters)

    def size(self, precision: str) -> int:
        dtype = WEIGHT_DTYPES.get(precision)
        dtypes = [(t, dtype if dtype and t.is_floating_point() else t.dtype) for t in tensors(self._batch)]
        return sum(tensor.numel() * dtype.itemsize for tensor, dtype in dtypes)

    def profile(self, model_blocks: ModelBlocks, parts: int) -> StepProfile:
        return self._first.profile(model_blocks, self.part_rows(parts) / self.rows)

    def trace(self, parts: int, precision: str, recomputed: Sequence[nn.Module]) -> StepTrace:
        """Of the largest micro-batch, when the batch is cut into `parts`."""

        def microbatch() -> Any:
            part, owner = Cutter().cut(self._batch, parts)[0][0] if parts > 1 else self._batch, self._owner
            part = as_given_to_step(part, WEIGHT_DTYPES.get(precision))
            return (
                owner.on_after_batch_transfer(owner.on_before_batch_transfer(part, 0), 0) if owner is not None else part
            )

        if (key := (self.part_rows(parts), precision, *map(id, recomputed))) not in self._traces:
            try:
                self._traces[key] = self._tracer.trace(microbatch, precision, recomputed)
            except Exception as error:
                rows = f" on {self.part_rows(parts)} row(s)" * (parts > 1)
                raise WorkloadError(
                    f"`training_step` fails{rows} without the weights' values: {describe(error)}"
                ) from error
        return self._traces[key]


class WorkloadError(PipelineError):
    """The data cannot be read, or the step cannot be traced."""


def find_workload(project: Project, model: Any, optimizers: list[Optimizer], data: Any, batch: Any) -> Workload | None:
    """That of `batch`, or of the first batch of `data`, of the yaml's data or of the model's own loader."""
    tracer = StepTracer(model, optimizers, on_gpu=project.on_gpu)
    if batch is not None:
        return Workload(tracer, project.precision, batch)
    try:
        data = project.find_data()() if data is None else data
        if data is None and not lightning_compat.overrides(model, "train_dataloader"):
            return None
        owner = data if isinstance(data, DATA_MODULES) else model
        if owner is data:
            data.trainer, model.trainer.datamodule = model.trainer, data
            data.setup("fit")
        loader = owner.train_dataloader() if data is None or owner is data else data
        (batch,) = first_batches(loader, 1, lightning_compat.package_of(model))
    except Exception as error:
        raise WorkloadError(
            f"the data cannot be read: {describe(error)}. A plan does not run `prepare_data`. With `--batch` and the "
            "batch's shapes, it needs no data"
        ) from error
    return Workload(tracer, project.precision, batch, owner)
