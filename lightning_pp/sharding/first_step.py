"""ZeRO-2 for the first backward pass, when the weights may still change rank and there is no sharded optimizer yet.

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
    """Accumulates the gradients of the trainable `parameters` from its construction until `sums` or `close`."""

    def __init__(self, parameters: dict[str, nn.Parameter], mesh: Mesh, config: ShardingConfig) -> None:
        params = [
            BucketParam(name, tensor, chunk=0, position=position, late=False)
            for position, (name, tensor) in enumerate(parameters.items())
            if tensor.requires_grad and tensor.is_floating_point() and tensor.numel()
        ]
        buckets = plan(params, [0] * mesh.shard_count, flat=False, mesh=mesh, config=config)
        self._reducer = Zero2Reducer(buckets, Collectives(mesh, config), mesh, release=True)
        self._accumulator = GradAccumulator(self._reducer, release=True)
        self._accumulator.begin()

    def backward_pass(
        self, chunks: Sequence[int], *, last: bool, expected: Iterable[Tensor] | None = None
    ) -> AbstractContextManager[None]:
        """The order of the gradients is not known yet, so no bucket is opened: all are reduced by vote."""
        return self._accumulator.backward_pass((), last=False)

    def sums(self) -> dict[str, Tensor]:
        """This replica's share of the sums, for `ShardedOptimizer.take_sums`. Collective over the replicas."""
        self._accumulator.end()
        self._reducer.end_batch()
        return {param.name: total for param, total in self._reducer.pop_sums().items()}

    def close(self) -> None:
        self._accumulator.abort()
        self._reducer.close()
