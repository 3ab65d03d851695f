"""Runs the user's optimizer on this rank's master shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.distributed import Work
from torch.optim import Optimizer

from lightning_pp.sharding.buckets import Bucket, BucketParam
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.config import is_elementwise
from lightning_pp.sharding.gradients import ReducedGrads
from lightning_pp.sharding.master_weights import MasterWeights
from lightning_pp.sharding.param_shard import unshared
from lightning_pp.tensors.storageless import Args, Kwargs
from lightning_pp.utils.torch_compat import step_hooks


class _GroupIndex(NamedTuple):
    """Where a parameter is in the optimizer: `param_groups[group]["params"][position]`."""

    group: int
    position: int


class Updater:
    """Swaps the shards into the optimizer's groups for the length of each call to its `step`."""

    def __init__(
        self, optimizer: Optimizer, weights: MasterWeights, gradients: ReducedGrads, collectives: Collectives
    ) -> None:
        self._elementwise = is_elementwise(optimizer)
        self._optimizer = optimizer
        self._weights = weights
        self._gradients = gradients
        self._collectives = collectives

    def pre_hooks(self) -> list[Callable[..., Any]]:
        return [hook for registry in step_hooks(self._optimizer)[0] for hook in registry.values()]

    def post_hooks(self) -> list[Callable[..., Any]]:
        return [hook for registry in step_hooks(self._optimizer)[1] for hook in registry.values()]

    def update(self, args: Args, kwargs: Kwargs) -> dict[Bucket, list[Work]]:
        """Update the weights, without calling the step hooks, and start to gather them in the order of their use."""
        reducer = self._gradients.reducer
        indices = {
            id(tensor): _GroupIndex(number, index)
            for number, group in enumerate(self._optimizer.param_groups)
            for index, tensor in enumerate(group["params"])
        }
        used = dict.fromkeys(reversed(reducer.used_buckets()))
        # Any other optimizer may count its calls, so it gets exactly one, even with nothing to update.
        calls = [[bucket] for bucket in used] if self._elementwise else [reducer.buckets[::-1]]
        gathers: dict[Bucket, list[Work]] = {}
        with self._hooks_muted():
            for call in calls:
                for bucket in call:
                    self._weights.take_edits(bucket)
                params = [param for bucket in call for param in bucket.local if id(param.tensor) in indices]
                params.sort(key=lambda param: indices[id(param.tensor)])
                if params or not self._elementwise:
                    with self._swapped_in(params, indices):
                        self._step(params, args, kwargs)
                for bucket in call:
                    if bucket in used:
                        self._weights.publish(bucket)
                        gathers[bucket] = self._collectives.gather(bucket, self._weights.flat[bucket])
        return gathers

    def _step(self, params: list[BucketParam], args: Args, kwargs: Kwargs) -> None:
        state = self._optimizer.state
        given, shards = {}, {}
        try:
            for param in params:
                if param in self._gradients.reducer.used:
                    master = self._weights.masters[param]
                    if (bucket := param.bucket) not in shards:
                        shards[bucket] = self._weights.beside_masters(bucket, self._gradients.shard(bucket))
                    given[master] = master.grad = param.within_shard(shards[bucket]).to(master.dtype)
            self._optimizer.step(*args, **kwargs)
        finally:
            for master in given:
                master.grad = None
        if not self._elementwise:
            for master, gradient in given.items():
                if master in state:
                    state[master] = unshared(state[master], gradient)

    @contextmanager
    def _swapped_in(self, params: list[BucketParam], indices: dict[int, _GroupIndex]) -> Iterator[None]:
        optimizer = self._optimizer
        groups = optimizer.param_groups
        members: dict[int, list[BucketParam]] = {} if self._elementwise else {n: [] for n in range(len(groups))}
        for param in params:
            members.setdefault(indices[id(param.tensor)].group, []).append(param)
        keys: list[str] = ["params", "param_names"]
        originals = {n: {key: groups[n][key] for key in keys if key in groups[n]} for n in members}
        try:
            # The group dicts themselves stay, so that what the optimizer writes into them survives.
            for number, chosen in members.items():
                groups[number]["params"] = [self._weights.masters[param] for param in chosen]
                if names := originals[number].get("param_names"):
                    groups[number]["param_names"] = [names[indices[id(param.tensor)].position] for param in chosen]
            if self._elementwise:
                optimizer.param_groups = [groups[number] for number in members]
            yield
        finally:
            if self._elementwise:
                optimizer.param_groups = groups
            for number, original in originals.items():
                groups[number].update(original)

    @contextmanager
    def _hooks_muted(self) -> Iterator[None]:
        registries = [registry for side in step_hooks(self._optimizer) for registry in side]
        saved = [dict(registry) for registry in registries]
        for registry in registries:
            registry.clear()
        try:
            yield
        finally:
            for registry, hooks in zip(registries, saved, strict=True):
                registry.update(hooks)
