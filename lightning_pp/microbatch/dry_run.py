"""Running the step's Python on the whole batch without computing, to see whether its size leads down another path.

The trial has two or three rows, so it would miss `if len(x) >= 16` or `min(len(x), 4)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import Tensor

from lightning_pp.microbatch.calls import Args, Function, Kwargs, Obstacle, Proceed, TorchCall, numbers_in, plain
from lightning_pp.microbatch.survey import Survey
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.utils.torch_compat import DisableTorchFunction
from lightning_pp.utils.trees import map_leaves


class _Inconclusive(Exception):
    """From here on the step needs real values."""


class DryRun(Watcher):
    """Answers each call with tensors of the shapes that two surveys let one expect for `rows` rows.

    Attributes:
        deviation: Where the step left the path that the surveys took.
    """

    computes = False

    def __init__(self, whole: Survey, probe: Survey, rows: int) -> None:
        super().__init__(tolerant=True)
        self.deviation: str | None = None
        self._whole, self._probe, self._rows = whole, probe, rows
        self._unseen = dict(whole.records)
        self._metric_results = iter(whole.metric_results)

    def run(self, step: Callable[[], Any]) -> None:
        try:
            super().run(step)
        except _Inconclusive:
            return
        except Exception as error:
            self.deviation = self.deviation or f"the step raises {type(error).__name__}"
        for record in self._unseen.values():
            self.deviation = self.deviation or f"{record.call.place()} is left out"

    def _metric(self, method: Function, args: Args, kwargs: Kwargs) -> Any:
        return next(self._metric_results, None)

    def _read(self, call: TorchCall, read: Callable[[], Any]) -> Any:
        if call.address not in self._whole.reads:
            raise _Inconclusive
        return self._whole.reads[call.address]

    def _operate(self, call: TorchCall, function: Function, proceed: Proceed) -> Any:
        return self._answer(call)

    def _enclosed(self, call: TorchCall, proceed: Callable[[], Any]) -> Any:
        return self._answer(call)

    def _block(self, call: TorchCall, index: int, proceed: Callable[[], Any]) -> Any:
        self._unseen.pop(call.address, None)
        return proceed()

    def _answer(self, call: TorchCall) -> Any:
        record, other = self._unseen.pop(call.address, None), self._probe.records.get(call.address)
        if record is None:
            self._deviate(f"{call.place()} is reached")
        if other is None or record.result is Survey.UNKNOWN or len(other.shapes) != len(record.shapes):
            raise _Inconclusive
        calls = (plain((each.args, tuple(each.kwargs.values()))) for each in (call, record.call, other.call))
        for ours, large, small in zip(*map(numbers_in, calls), strict=False):
            if not any(math.isclose(ours, value) or ours != ours for value in self._extrapolate(large, small)):
                self._deviate(f"{call.place()} takes a number that does not follow from that of the rows")
        if call.in_place:
            return None if record.result is None else call.args[0]
        shapes = iter(zip(record.shapes, other.shapes, strict=True))

        def expanded(example: Tensor) -> Tensor:
            sizes = [round(next(self._extrapolate(a, b))) for a, b in zip(*next(shapes), strict=False)]
            return example.expand([max(size, 0) for size in sizes])

        with DisableTorchFunction():
            result = map_leaves(record.result, Tensor, expanded)
        return record.tuple_type(result) if isinstance(result, tuple) else result

    def _extrapolate(self, large: float, small: float) -> Iterator[float]:
        """A number that is linear in the rows, or goes with their inverse."""
        rows, fewer = self._whole.rows, self._probe.rows
        yield large if large == small else large + (large - small) / (rows - fewer) * (self._rows - rows)
        if large != small:
            yield large * rows / self._rows

    def _deviate(self, how: str) -> NoReturn:
        self.deviation = self.deviation or how
        raise Obstacle(how)
