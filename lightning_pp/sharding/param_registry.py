"""Keeps track of which of this rank's parameters are trained, as groups and `requires_grad` change."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.buckets import Bucket, BucketParam, plan
from lightning_pp.sharding.config import ShardingConfig, is_elementwise
from lightning_pp.sharding.master_weights import MasterWeights
from lightning_pp.sharding.param_shard import ParamShard, ParamState, StateReader, copied_for, offloaded, sliced


class _Owned(NamedTuple):
    name: str
    chunk: int


class ParamRegistry:
    """Puts a parameter into a bucket when it first becomes trainable. If frozen again, it stays, with its state.

    Attributes:
        buckets: In the order of reduction.
        params: The parameters in them, by their tensor's `id`.
        unbucketed: This rank's other parameters, by `id`.
        positions: Each owned name's place in forward order.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        chunks: list[dict[str, nn.Parameter]],
        late: set[str],
        weights: MasterWeights,
        mesh: Mesh,
        config: ShardingConfig,
    ) -> None:
        self.buckets: list[Bucket] = []
        self.params: dict[int, BucketParam] = {}
        self.unbucketed: dict[int, nn.Parameter] = {}
        self.positions: dict[str, int] = {}
        self._owned: dict[int, _Owned] = {}
        for chunk, parameters in enumerate(chunks):
            for name, tensor in parameters.items():
                self.unbucketed[id(tensor)] = tensor
                self._owned.setdefault(id(tensor), _Owned(name, chunk))
                self.positions.setdefault(name, len(self.positions))
        self._optimizer = optimizer
        self._late = set(late)
        self._weights = weights
        self._mesh = mesh
        self._config = config
        self._flat = config.sharding_layout == "flat" or (
            config.sharding_layout == "auto" and mesh.shard_count > 1 and is_elementwise(optimizer)
        )
        self._loads = [0] * mesh.shard_count
        self._groups: dict[int, dict[str, Any]] = {}
        self._frozen_state: dict[int, ParamState] = {}
        self._unflattened: list[Bucket] = []  # New buckets, into which the weights have not been copied yet.

    def refresh(self, masters: dict[str, Tensor]) -> None:
        self.refresh_buckets()
        while self._unflattened:
            self._weights.add(bucket := self._unflattened.pop(), masters)
            for param in bucket.params:
                if id(param.tensor) in self._frozen_state:
                    self._give_state(param, self._frozen_state.pop(id(param.tensor)))
        if masters:
            for name in self.positions:
                masters.pop(name, None)
        self._take_state()

    def refresh_buckets(self) -> None:
        """The part of `refresh` that gradients need. Safe before a backward pass, as it moves no weights."""
        self._groups = {id(tensor): group for group in self._optimizer.param_groups for tensor in group["params"]}
        for key, param in self.params.items():
            param.refresh(listed=key in self._groups)
        if unfrozen := [tensor for tensor in self.unbucketed.values() if self.is_unfrozen(tensor)]:
            self._register(unfrozen)

    def trained(self, tensor: nn.Parameter) -> BucketParam | None:
        param = self.params.get(id(tensor))
        return param if param is not None and param.listed and (param.trainable or tensor.requires_grad) else None

    def is_unfrozen(self, tensor: nn.Parameter) -> bool:
        """Whether the parameter is to be trained but is in no bucket yet."""
        key = id(tensor)
        return key in self.unbucketed and key in self._groups and tensor.requires_grad and tensor.numel() > 0

    def has_unfrozen(self) -> bool:
        """Whether a step has unfrozen a parameter since `refresh`."""
        return bool(self._unflattened) or any(map(self.is_unfrozen, self.unbucketed.values()))

    def frozen(self) -> list[nn.Parameter]:
        """The optimizer's parameters that were frozen at the last `refresh`."""
        refrozen = [param.tensor for param in self.params.values() if param.listed and not param.trainable]
        return refrozen + [tensor for key, tensor in self.unbucketed.items() if key in self._groups]

    def clear_unbucketed_grads(self) -> None:
        for tensor in self.unbucketed.values():
            tensor.grad = None

    def listed_by_name(self) -> dict[str, nn.Parameter]:
        """The optimizer's parameters. Those of other ranks are named by their place in it."""
        return {
            self._owned[id(tensor)].name if id(tensor) in self._owned else f"param_groups[{number}][{index}]": tensor
            for number, group in enumerate(self._optimizer.param_groups)
            for index, tensor in enumerate(group["params"])
        }

    def frozen_shards(self) -> dict[int, ParamShard]:
        """The optimizer's parameters that are in no bucket yet, with any state that is kept for them, by `id`."""
        return {
            key: ParamShard(
                self._owned[key].name, 0, tensor.numel(), True, tensor.detach(), self._frozen_state.get(key, {})
            )
            for key, tensor in self.unbucketed.items()
            if key in self._groups and tensor.numel()
        }

    def updated_shards(self) -> dict[BucketParam, ParamShard]:
        """What this rank updates, in forward order."""
        self.refresh({})
        for bucket in self.buckets:
            self._weights.take_edits(bucket)
        state = self._optimizer.state
        return {
            param: ParamShard(
                param.name, param.start, param.stop, param.bucket.whole, master.detach(), state.get(master, {})
            )
            for param, master in sorted(self._weights.masters.items(), key=lambda item: item[0].position)
        }

    def load_state(self, reader: StateReader) -> None:
        updated = self.updated_shards()
        for key, shard in self.frozen_shards().items():
            if saved := reader(shard):
                state = copied_for(saved, shard.master.float(), self._groups[key])
                self._frozen_state[key] = offloaded(state, self.unbucketed[key])
        for param, shard in updated.items():
            if saved := reader(shard):
                self._set_state(param, saved)
            elif shard.has_stepped:  # Initial state stays, as the optimizer may create it only in its constructor.
                self._optimizer.state.pop(self._weights.masters[param], None)

    def close(self) -> None:
        self.buckets.clear()
        self.params.clear()
        self.unbucketed.clear()
        self._frozen_state.clear()
        self._unflattened.clear()

    def _register(self, tensors: list[nn.Parameter]) -> None:
        everyone = [*self.unbucketed.values(), *(param.tensor for param in self.params.values())]
        addresses = Counter(tensor.data_ptr() for tensor in everyone if tensor.numel())
        params = []
        for tensor in tensors:
            name, chunk = self._owned[id(tensor)]
            if not tensor.is_floating_point():
                raise UnsupportedError(f"`{name}` is {tensor.dtype}. Store it as a real tensor (`torch.view_as_real`).")
            if addresses[tensor.data_ptr()] > 1:
                raise UnsupportedError(
                    f"`{name}` shares its memory with another parameter, and sharding would untie them. "
                    "Tie weights by assigning the same Parameter object to both modules."
                )
            param = BucketParam(name, tensor, chunk=chunk, position=self.positions[name], late=name in self._late)
            params.append(param)
        for bucket in plan(params, self._loads, flat=self._flat, mesh=self._mesh, config=self._config):
            self._unflattened.append(bucket)
            self.buckets.append(bucket)
        self.buckets.sort(key=Bucket.order)
        for param in params:
            key = id(param.tensor)
            self.params[key] = param
            del self.unbucketed[key]

    def _take_state(self) -> None:
        """Move state that is keyed by a whole parameter, from a constructor or `load_state_dict`, to the shard."""
        state = self._optimizer.state
        for tensor in [key for key in state if id(key) in self._groups]:
            whole = state.pop(tensor)
            if not whole:
                continue
            if id(tensor) in self.params:
                self._give_state(self.params[id(tensor)], whole)
            elif id(tensor) in self.unbucketed and tensor.numel():
                self._frozen_state[id(tensor)] = offloaded(whole, tensor)

    def _give_state(self, param: BucketParam, whole: ParamState) -> None:
        if param in self._weights.masters:
            self._set_state(param, sliced(whole, param))

    def _set_state(self, param: BucketParam, state: ParamState) -> None:
        master, group = self._weights.masters[param], self._groups.get(id(param.tensor), self._optimizer.defaults)
        self._optimizer.state[master] = copied_for(state, master, group)
