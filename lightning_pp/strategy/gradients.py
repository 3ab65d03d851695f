"""Where the executor puts this rank's gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_pp.sharding import ShardedOptimizer
from lightning_pp.strategy.split import SplitModel


class GradientSink:
    """Passes gradients to the engine. Without one, they stay in `.grad`.

    Attributes:
        last: Whether the optimizer steps after this batch.
        rounds: Whether reductions may start during the batch, for which all replicas must run the same schedule.
    """

    def __init__(self, split: SplitModel, engine: ShardedOptimizer | None, *, last: bool = False) -> None:
        self._engine: Any = engine
        self._positions = {chunk: position for position, chunk in enumerate(split.chunks())}
        self.chunks: Sequence[int] = split.chunks()[::-1]
        self.frugal = split.options.sharding_stage == 2 and split.mesh.shard_count > 1
        self.after_backward = split.ties.collect
        self.last, self.rounds = last, False

    def arm(self, chunk: int, final: bool, expected: Sequence[Tensor] | None = None) -> None:
        if self.rounds:
            self._engine.arm(self._positions[chunk], last=final and self.last, expected=expected)

    def flush(self, chunk: int, final: bool) -> None:
        if self.rounds:
            self._engine.flush(self._positions[chunk], last=final and self.last)

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        self._engine.add(parameter, gradient)

    def add_product(self, parameter: Tensor, left: Tensor, right: Tensor) -> None:
        self._engine.add_product(parameter, left, right)
