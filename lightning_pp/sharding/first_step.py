"""Stage 2 for the backward pass that comes before the weights have their final ranks, and so before the optimizer.

Each gradient is summed whole on one replica. In that form it can follow its weight to another rank of the pipeline.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from torch import Tensor, nn

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.sharding.buckets import BucketParam, plan
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.sharding.grad_accumulator import GradAccumulator
from lightning_pp.sharding.zero2 import Zero2Reducer


class FirstStepReducer:
    """Captures the gradients of the trainable `parameters` from its construction until `sums` or `close`."""

    def __init__(self, parameters: dict[str, nn.Parameter], mesh: Mesh, config: ShardingConfig) -> None:
        slots = [
            BucketParam(name, param, chunk=0, position=position, late=False)
            for position, (name, param) in enumerate(parameters.items())
            if param.requires_grad and param.is_floating_point() and param.numel()
        ]
        buckets = plan(slots, [0] * mesh.shard_count, flat=False, mesh=mesh, config=config)
        self._reduction = Zero2Reducer(buckets, Collectives(mesh, config), mesh, release=True)
        self._capture = GradAccumulator(self._reduction, release=True)
        self._capture.begin()

    def backward_pass(
        self, chunks: Sequence[int], *, last: bool, expected: Iterable[Tensor] | None = None
    ) -> AbstractContextManager[None]:
        """The order of the gradients is not known yet, so no pass has a round."""
        return self._capture.backward_pass((), last=False)

    def sums(self) -> dict[str, Tensor]:
        """This replica's share of the sums, for `ShardedOptimizer.take_sums`. Collective over the replicas."""
        self._capture.end()
        self._reduction.end_batch()
        return {slot.name: total for slot, total in self._reduction.hand_over().items()}

    def close(self) -> None:
        self._capture.abort()
        self._reduction.close()
