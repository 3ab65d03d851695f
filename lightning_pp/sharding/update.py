"""Runs the user's optimizer on this rank's master shards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed import Work
from torch.optim import Optimizer

from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.closure import closure_argument
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.config import is_elementwise
from lightning_pp.sharding.gradients import ReducedGrads
from lightning_pp.sharding.groups import Groups, hooks_muted, state_tables
from lightning_pp.sharding.master_weights import MasterWeights
from lightning_pp.sharding.param_shard import unshared
from lightning_pp.tensors.sharded_weight import made_plain
from lightning_pp.tensors.storageless import Args, Kwargs
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.torch_compat import step_hooks


class Updater:
    """For each call of the optimizer's `step`, the user's own parameters hold this rank's masters and their gradients.

    Args:
        hides_others: The groups have only those parameters meanwhile. Otherwise, the others just have no gradient.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        weights: MasterWeights,
        gradients: ReducedGrads,
        collectives: Collectives,
        *,
        hides_others: bool,
    ) -> None:
        self._elementwise = is_elementwise(optimizer)
        self._hides_others = hides_others or self._elementwise
        self._optimizer = optimizer
        self._weights = weights
        self._gradients = gradients
        self._collectives = collectives

    def pre_hooks(self) -> list[Callable[..., Any]]:
        return [hook for registry in step_hooks(self._optimizer)[0] for hook in registry.values()]

    def post_hooks(self) -> list[Callable[..., Any]]:
        return [hook for registry in step_hooks(self._optimizer)[1] for hook in registry.values()]

    def update(self, args: Args, kwargs: Kwargs) -> None:
        """Update the weights, without calling the step hooks, and gather each bucket behind the update of the next."""
        reducer, groups = self._gradients.reducer, Groups(self._optimizer)
        self._gradients.writes.use(lambda param: param.tensor in groups)
        self._gradients.writes.before_update()
        own = (b for b in reversed(reducer.used_buckets()) if any(param.tensor in groups for param in b.params))
        used = dict.fromkeys(own)
        # Any other optimizer may count its calls, so it gets exactly one, even with nothing to update.
        calls = [[bucket] for bucket in used] if self._elementwise else [reducer.buckets[::-1]]
        gathers: list[Work] = []
        with hooks_muted(self._optimizer), self._weights.updating():
            for call in calls:
                for bucket in call:
                    self._weights.take_edits(bucket)
                params = [param for bucket in call for param in bucket.local if param.tensor in groups]
                if params or not self._elementwise:
                    self._step(params, groups, args, dict(kwargs))
                for bucket in call:
                    if bucket in used:
                        self._weights.publish(bucket)
                        gathers += self._weights.gather(bucket, self._collectives)
        _wait_for(gathers)

    def _step(self, params: list[BucketParam], groups: Groups, args: Args, kwargs: Kwargs) -> None:
        optimizer, loss = self._optimizer, kwargs.pop("closure", None)
        tensors: list[Tensor] = [param.tensor for param in params]
        with (
            groups.only(tensors, hide_empty=self._elementwise) if self._hides_others else contextlib.nullcontext(),
            made_plain(tensors),
            self._as_masters(params) as given,
        ):
            if loss is not None and not self._elementwise:
                kwargs.update(closure_argument(optimizer, tensors, loss))
            optimizer.step(*args, **kwargs)
        for state, _ in () if self._elementwise else state_tables(optimizer):
            for param, gradient in given.items():
                if param.tensor in state:
                    state[param.tensor] = unshared(state[param.tensor], gradient)

    @contextlib.contextmanager
    def _as_masters(self, params: list[BucketParam]) -> Iterator[dict[BucketParam, Tensor]]:
        masters, gradients = self._weights.masters, self._gradients
        shards: dict[Bucket, Tensor] = {}
        given: dict[BucketParam, Tensor] = {}
        weights: dict[BucketParam, Tensor] = {}
        try:
            for param in params:
                tensor, bucket = param.tensor, param.bucket
                weights[param], tensor.data = tensor.data, masters[param]
                if gradients.has(param):
                    if bucket not in shards:
                        shards[bucket] = self._weights.beside_masters(bucket, gradients.shard(bucket))
                    given[param] = tensor.grad = param.within_shard(shards[bucket]).to(tensor.dtype).data
            yield given
        finally:
            for param, weight in weights.items():
                tensor = param.tensor
                tensor.grad, masters[param].data, tensor.data = None, tensor.data, weight


@phase(Phase.ALL_GATHER_WEIGHTS)
def _wait_for(gathers: list[Work]) -> None:
    for work in gathers:
        work.wait()
