"""Where the executor puts this rank's gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from lightning_pp.engine.model import PartitionedModel
from lightning_pp.sharding.first_step import FirstStepReducer
from lightning_pp.sharding.optimizer import ShardedOptimizer


class GradientSink:
    """Passes gradients to the `receiver`. Without one, they stay in `.grad`.

    With `last`, buckets are reduced as the final pass completes them. With `trial`, tied copies keep theirs too.
    """

    def __init__(
        self,
        model: PartitionedModel,
        receiver: ShardedOptimizer | FirstStepReducer | None = None,
        *,
        last: bool = False,
        trial: bool = False,
    ) -> None:
        self.takes_products = isinstance(receiver, ShardedOptimizer)
        self._receiver, self._last = receiver, last
        self._tied_weights = None if trial else model.tied_weights
        self._indices = {chunk: index for index, chunk in enumerate(model.chunks())}

    def backward_pass(
        self, chunks: Sequence[int] = (), final: bool = False, expected: Sequence[Tensor] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        if self._receiver is None:
            return contextlib.nullcontext()
        indices = [self._indices[chunk] for chunk in chunks]
        return self._receiver.backward_pass(indices, last=final and self._last, expected=expected)

    def add(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        cast(ShardedOptimizer, self._receiver).add(parameter, gradient)

    def add_product(self, parameter: nn.Parameter, left: Tensor, right: Tensor) -> None:
        cast(ShardedOptimizer, self._receiver).add_product(parameter, left, right)

    def after_backward(self) -> None:
        if self._tied_weights is not None:
            self._tied_weights.collect()
