"""Where the executor puts this rank's gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import UnsupportedError
from lightning_pp.pipeline.executor import Run, Sink
from lightning_pp.pipeline.merged_products import MergedProducts
from lightning_pp.pipeline.weight_operations import MatrixProduct, Product
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.replay.tape import uses_in
from lightning_pp.sharding.first_step import FirstStepReducer
from lightning_pp.sharding.optimizer import ShardedOptimizer


class GradientSink(Sink):
    """Passes gradients to the `receiver`, if any. With `last`, buckets are reduced as the final pass completes them."""

    def __init__(
        self, model: PartitionedModel, receiver: ShardedOptimizer | FirstStepReducer | None = None, last: bool = False
    ) -> None:
        if model.lone_edits is not None and model.lone_edits.is_lent:
            raise UnsupportedError("Training cannot go on inside `full_weights`. Leave the context first.")
        self._model, self._receiver, self._last = model, receiver, last
        self._indices = {chunk: index for index, chunk in enumerate(model.chunks())}
        self._products = MergedProducts(receiver.add_product) if isinstance(receiver, ShardedOptimizer) else None
        self._may_wait = False

    @contextlib.contextmanager
    def backward_pass(
        self, chunks: Sequence[int] = (), final: bool = False, expected: Sequence[Tensor] | None = None
    ) -> Iterator[None]:
        self._may_wait = not final and not self._model.lockstep.binding  # Sharded gradients are reduced in each pass.
        with self._model.tied_weights.backward_pass():
            if self._receiver is None:
                yield
                return
            indices = [self._indices[chunk] for chunk in chunks]
            with self._receiver.backward_pass(indices, last=final and self._last, expected=expected):
                yield

    def forward_pass(self) -> contextlib.AbstractContextManager[None]:
        return self._model.forward_pass()

    def take_product(self, product: Product) -> bool:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self.take_product(product)
        if self._products is None or not isinstance(self._receiver, ShardedOptimizer):
            return False
        product.check_unchanged()
        weight, operation, output_grad, inputs, options, _ = product
        if isinstance(operation, MatrixProduct):
            self._products.add(weight, *operation.factors(output_grad, inputs), may_wait=self._may_wait)
        else:
            self._receiver.add(weight, operation.addend(output_grad, inputs, weight.shape, options))
        return True

    @torch.no_grad()
    def end_batch(self) -> None:
        """Add the products that have waited for a weight that the last micro-batch did not use."""
        if self._products is not None:
            self._products.flush()

    def before_backward(self, run: Run) -> None:
        if isinstance(run, MicrobatchRun):
            own = [segment for segment in run.tape.segments if segment.rank == self._model.mesh.pipeline_rank]
            if len(own) > 1:
                self._model.tied_weights.hold_if_split(lambda: map(uses_in, own))

    def after_backward(self, microbatch: int) -> None:
        self._model.tied_weights.collect(microbatch)
