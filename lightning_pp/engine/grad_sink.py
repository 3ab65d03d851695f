"""Where the executor puts this rank's gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_pp.engine.model import PartitionedModel
from lightning_pp.sharding.first_step import FirstStepReducer
from lightning_pp.sharding.optimizer import ShardedOptimizer


class GradientSink:
    """Passes gradients to the `receiver`. Without one, they stay in `.grad`. With `last`, an update follows."""

    def __init__(
        self, split: PartitionedModel, receiver: ShardedOptimizer | FirstStepReducer | None, *, last: bool = False
    ) -> None:
        self._receiver: Any = receiver
        self._last = last
        self._positions = {chunk: position for position, chunk in enumerate(split.chunks())}
        self.lockstep = split.lockstep
        self.after_backward = split.ties.collect

    def backward_pass(
        self, chunks: Sequence[int] = (), final: bool = False, expected: Sequence[Tensor] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        if self._receiver is None:
            return contextlib.nullcontext()
        positions = [self._positions[chunk] for chunk in chunks]
        return self._receiver.backward_pass(positions, last=final and self._last, expected=expected)

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        self._receiver.add(parameter, gradient)

    def add_product(self, parameter: Tensor, left: Tensor, right: Tensor) -> None:
        self._receiver.add_product(parameter, left, right)
