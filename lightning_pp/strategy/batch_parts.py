"""Into how many micro-batches `num_microbatches="auto"` cuts a batch."""

from __future__ import annotations

import math

from lightning_pp.engine.model import PartitionedModel
from lightning_pp.microbatch.cutter import Cutter, UncuttableError, tensors
from lightning_pp.microbatch.survey import RowCost
from lightning_pp.pipeline.microbatch_count import Workload, choose_count


class BatchParts:
    """A batch's work is taken to grow with its elements. The result is the same on all ranks of a pipeline."""

    def __init__(self, model: PartitionedModel, cutter: Cutter) -> None:
        self._model, self._cutter = model, cutter
        self._parameters = sum(weight.tensor.numel() for weight in model.model_blocks.weights if weight.is_parameter)
        self._element_cost, self._calls = 2.0 * self._parameters, 0  # Until a trial: each element meets each weight.
        self._counts: dict[tuple[int, int], int] = {}

    def learn(self, batch: object, cost: RowCost) -> None:
        """From a trial on rows of `batch`."""
        rows, elements = self._size(batch)
        self._element_cost, self._calls, self._counts = cost.operations * rows / max(elements, 1), cost.calls, {}

    def count(self, batch: object, most: int) -> int:
        if not (elements := self._size(batch)[1]):
            return most
        rounded = math.ceil(4 * math.log2(elements))  # To a quarter of a doubling, so that few sizes are simulated.
        if (rounded, most) not in self._counts:
            work = Workload(self._element_cost * 2 ** (rounded / 4), self._calls, self._parameters)
            device = self._model.mesh.device
            self._counts[rounded, most] = choose_count(self._model.dims.candidates, work, most, device.type)
        return self._counts[rounded, most]

    def _size(self, batch: object) -> tuple[int, int]:
        """The rows, and the elements of the tensors that are cut. Without any, the work is unknown."""
        try:
            rows = self._cutter.rows(batch)
        except UncuttableError:
            return 0, 0
        return rows, sum(tensor.numel() for tensor in tensors(batch) if tensor.shape[:1] == (rows,))
