"""Keeps track of which of this rank's parameters are trained, as groups and `requires_grad` change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.buckets import Bucket, BucketParam, plan
from lightning_pp.sharding.config import ShardingConfig, is_elementwise
from lightning_pp.sharding.groups import listed
from lightning_pp.sharding.master_weights import MasterWeights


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
        optimizers: Sequence[Optimizer],
        chunks: list[dict[str, nn.Parameter]],
        late: set[str],
        weights: MasterWeights,
        mesh: Mesh,
        config: ShardingConfig,
        model: nn.Module | None,
    ) -> None:
        self.buckets: list[Bucket] = []
        self.params: dict[int, BucketParam] = {}
        self.unbucketed: dict[int, nn.Parameter] = {}
        self.positions: dict[str, int] = {}
        self._owned: dict[int, _Owned] = {}
        self._late: set[str] = set()
        self._optimizers = optimizers
        self._model = model
        self._dropped_here: set[int] = set()
        self._dropped: set[int] = set()  # On any rank.
        self.own(chunks, late)
        self._weights = weights
        self._mesh = mesh
        self._config = config
        self._loads = [0] * mesh.shard_count
        self._groups: dict[int, dict[str, Any]] = {}
        self._unflattened: list[Bucket] = []  # New buckets, into which the weights have not been copied yet.

    def own(self, chunks: list[dict[str, nn.Parameter]], late: set[str]) -> None:
        """Take up those of the parameters that are new."""
        self._late |= late
        self._everyones = [] if self._model is None else list(self._model.parameters())
        for chunk, parameters in enumerate(chunks):
            for name, tensor in parameters.items():
                if id(tensor) not in self._owned:
                    self.unbucketed[id(tensor)], self._owned[id(tensor)] = tensor, _Owned(name, chunk)
                    self.positions.setdefault(name, len(self.positions))

    def suits(self, optimizer: Optimizer) -> bool:
        params = filter(None, map(self.params.get, listed(optimizer)))
        return is_elementwise(optimizer) or all(param.bucket.whole for param in params)

    def use(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    def _param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def refresh(self, masters: dict[str, Tensor]) -> None:
        self.refresh_buckets()
        if self._unflattened:
            buckets, self._unflattened = self._unflattened, []
            self._weights.add(buckets[::-1], masters)
        if masters:
            for name in self.positions:
                masters.pop(name, None)

    def refresh_buckets(self) -> None:
        """The part of `refresh` that gradients need. Safe before a backward pass, as it moves no weights."""
        self._groups = {id(tensor): group for group in self._param_groups() for tensor in group["params"]}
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
        return refrozen + self.listed_unbucketed()

    def listed_unbucketed(self) -> list[nn.Parameter]:
        return [tensor for key, tensor in self.unbucketed.items() if key in self._groups]

    def group(self, tensor: Tensor) -> dict[str, Any]:
        return self._groups.get(id(tensor)) or self._optimizers[0].defaults

    def name(self, tensor: Tensor) -> str:
        return self._owned[id(tensor)].name

    def current_names(self) -> dict[int, str]:
        """By `id`. A parameter that has left both the model and the optimizer has none."""
        names = {key: name for key, (name, _) in self._owned.items() if self._model is None or key in self._groups}
        return names | {
            id(tensor): name for name, tensor in (self._model.named_parameters() if self._model is not None else ())
        }

    def clear_unbucketed_grads(self) -> None:
        for tensor in self.unbucketed.values():
            if tensor.grad is not None:
                self.note_dropped(tensor)
                tensor.grad = None

    def note_dropped(self, tensor: Tensor) -> None:
        """It has got a gradient, which nothing keeps."""
        self._dropped_here.add(id(tensor))

    def agree_on_dropped(self) -> None:
        """Collective over the world, if the optimizer leaves out a trainable parameter."""
        keys = [id(tensor) for tensor in self._everyones if id(tensor) not in self._groups and tensor.requires_grad]
        keys = [key for key in keys if key not in self._dropped]
        self._dropped.update(
            compress(keys, any_rank([key in self._dropped_here for key in keys], self._mesh.world_host))
        )

    def is_dropped(self, tensor: Tensor) -> bool:
        """Whether it is left out of the optimizer, but has a gradient under DDP."""
        return id(tensor) in self._dropped and id(tensor) not in self._groups and tensor.requires_grad

    def visible(self) -> dict[str, nn.Parameter]:
        """The parameters whose gradients hooks may look at, as all ranks name them."""
        if self._model is not None:
            return dict(self._model.named_parameters())
        return {
            f"param_groups[{number}][{index}]": tensor
            for number, group in enumerate(self._param_groups())
            for index, tensor in enumerate(group["params"])
        }

    def close(self) -> None:
        self.buckets.clear()
        self.params.clear()
        self.unbucketed.clear()
        self._unflattened.clear()

    def _register(self, tensors: list[nn.Parameter]) -> None:
        everyone = [*self.unbucketed.values(), *(param.tensor for param in self.params.values())]
        unit_of = self._weights.unit_of
        addresses = Counter(tensor.data_ptr() for tensor in everyone if tensor.numel() and unit_of(tensor) is None)
        params = []
        for tensor in tensors:
            name, chunk = self._owned[id(tensor)]
            if not tensor.is_floating_point():
                raise UnsupportedError(f"`{name}` is {tensor.dtype}. Store it as a real tensor (`torch.view_as_real`).")
            if (unit := unit_of(tensor)) is None and addresses[tensor.data_ptr()] > 1:
                raise UnsupportedError(
                    f"`{name}` shares its memory with another parameter, and sharding would untie them. "
                    "Tie weights by assigning the same Parameter object to both modules."
                )
            position, late = self.positions[name], name in self._late
            params.append(BucketParam(name, tensor, chunk=chunk, position=position, late=late, unit=unit))
        slices = self._mesh.shard_count > 1 and self._config.sharding_layout != "parameter"
        whole = {key for each in self._optimizers if not (slices and is_elementwise(each)) for key in listed(each)}
        for flat in (False, True):
            alike = [param for param in params if (id(param.tensor) not in whole) == flat]
            for bucket in plan(alike, self._loads, flat=flat, mesh=self._mesh, config=self._config):
                self._unflattened.append(bucket)
                self.buckets.append(bucket)
        self.buckets.sort(key=Bucket.order)
        for param in params:
            key = id(param.tensor)
            self.params[key] = param
            del self.unbucketed[key]
