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
from lightning_pp.sharding.param_shard import ParamShard, ParamState, StateReader, parked, placed, sliced


class _Owned(NamedTuple):
    name: str
    chunk: int


class ParamRegistry:
    """Gives a parameter a slot when it first becomes trainable. It keeps the slot, and its state, if frozen again.

    Attributes:
        buckets: In the order of reduction.
        slots: By the parameter's `id`.
        idle: The owned parameters without a slot, by `id`.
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
        self.slots: dict[int, BucketParam] = {}
        self.idle: dict[int, nn.Parameter] = {}
        self.positions: dict[str, int] = {}
        self._owned: dict[int, _Owned] = {}
        for chunk, parameters in enumerate(chunks):
            for name, param in parameters.items():
                self.idle[id(param)] = param
                self._owned.setdefault(id(param), _Owned(name, chunk))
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
        self._parked: dict[int, ParamState] = {}
        self._unplaced: list[Bucket] = []  # Those whose weights are not in them yet.

    def refresh(self, masters: dict[str, Tensor]) -> None:
        self.refresh_slots()
        while self._unplaced:
            self._weights.add(bucket := self._unplaced.pop(), masters)
            for slot in bucket.slots:
                if id(slot.param) in self._parked:
                    self._give_state(slot, self._parked.pop(id(slot.param)))
        if masters:
            for name in self.positions:
                masters.pop(name, None)
        self._take_state()

    def refresh_slots(self) -> None:
        """The part of `refresh` that gradients need. It copies no weights, of which a graph would keep the old."""
        self._groups = {id(param): group for group in self._optimizer.param_groups for param in group["params"]}
        for key, slot in self.slots.items():
            slot.refresh(listed=key in self._groups)
        if thawed := [param for param in self.idle.values() if self.is_thawed(param)]:
            self._enrol(thawed)

    def trained(self, param: nn.Parameter) -> BucketParam | None:
        slot = self.slots.get(id(param))
        return slot if slot is not None and slot.listed and (slot.trainable or param.requires_grad) else None

    def is_thawed(self, param: nn.Parameter) -> bool:
        """Whether the parameter is to be trained but has no slot yet."""
        return id(param) in self.idle and id(param) in self._groups and param.requires_grad and param.numel() > 0

    def has_thawed(self) -> bool:
        """Whether a step has unfrozen a parameter since `refresh`."""
        return bool(self._unplaced) or any(map(self.is_thawed, self.idle.values()))

    def dormant(self) -> list[nn.Parameter]:
        """The optimizer's parameters that were frozen at the last `refresh`."""
        refrozen = [slot.param for slot in self.slots.values() if slot.listed and not slot.trainable]
        return refrozen + [param for key, param in self.idle.items() if key in self._groups]

    def clear_idle_grads(self) -> None:
        for param in self.idle.values():
            param.grad = None

    def listed_by_name(self) -> dict[str, nn.Parameter]:
        """The optimizer's parameters. Those of other ranks are named by their place in it."""
        return {
            self._owned[id(param)].name if id(param) in self._owned else f"param_groups[{number}][{index}]": param
            for number, group in enumerate(self._optimizer.param_groups)
            for index, param in enumerate(group["params"])
        }

    def frozen_pieces(self) -> dict[int, ParamShard]:
        """The optimizer's parameters that have no slot yet, with any state that waits for them to thaw."""
        return {
            key: ParamShard(self._owned[key].name, 0, param.numel(), True, param.detach(), self._parked.get(key, {}))
            for key, param in self.idle.items()
            if key in self._groups and param.numel()
        }

    def updated_pieces(self) -> dict[BucketParam, ParamShard]:
        """What this rank updates, in forward order."""
        self.refresh({})
        for bucket in self.buckets:
            self._weights.take_edits(bucket)
        state = self._optimizer.state
        return {
            slot: ParamShard(
                slot.name, slot.start, slot.stop, slot.bucket.whole, master.detach(), state.get(master, {})
            )
            for slot, master in sorted(self._weights.masters.items(), key=lambda item: item[0].position)
        }

    def load_state(self, reader: StateReader) -> None:
        updated = self.updated_pieces()
        for key, piece in self.frozen_pieces().items():
            if saved := reader(piece):
                self._parked[key] = parked(placed(saved, piece.master.float(), self._groups[key]), self.idle[key])
        for slot, piece in updated.items():
            if saved := reader(piece):
                self._set_state(slot, saved)
            elif piece.has_stepped:  # Initial state stays, as the optimizer may create it only in its constructor.
                self._optimizer.state.pop(self._weights.masters[slot], None)

    def close(self) -> None:
        self.buckets.clear()
        self.slots.clear()
        self.idle.clear()
        self._parked.clear()
        self._unplaced.clear()

    def _enrol(self, params: list[nn.Parameter]) -> None:
        everyone = [*self.idle.values(), *(slot.param for slot in self.slots.values())]
        addresses = Counter(param.data_ptr() for param in everyone if param.numel())
        slots = []
        for param in params:
            name, chunk = self._owned[id(param)]
            if not param.is_floating_point():
                raise UnsupportedError(f"`{name}` is {param.dtype}. Store it as a real tensor (`torch.view_as_real`).")
            if addresses[param.data_ptr()] > 1:
                raise UnsupportedError(
                    f"`{name}` shares its memory with another parameter, and sharding would untie them. "
                    "Tie weights by assigning the same Parameter object to both modules."
                )
            slots.append(BucketParam(name, param, chunk=chunk, position=self.positions[name], late=name in self._late))
        for bucket in plan(slots, self._loads, flat=self._flat, mesh=self._mesh, config=self._config):
            self._unplaced.append(bucket)
            self.buckets.append(bucket)
        self.buckets.sort(key=Bucket.order)
        for slot in slots:
            key = id(slot.param)
            self.slots[key] = slot
            del self.idle[key]

    def _take_state(self) -> None:
        """Move state that is keyed by a whole parameter, from a constructor or `load_state_dict`, to the shard."""
        state = self._optimizer.state
        for param in [key for key in state if id(key) in self._groups]:
            whole = state.pop(param)
            if not whole:
                continue
            if id(param) in self.slots:
                self._give_state(self.slots[id(param)], whole)
            elif id(param) in self.idle and param.numel():
                self._parked[id(param)] = parked(whole, param)

    def _give_state(self, slot: BucketParam, whole: ParamState) -> None:
        if slot in self._weights.masters:
            self._set_state(slot, sliced(whole, slot))

    def _set_state(self, slot: BucketParam, state: ParamState) -> None:
        master, group = self._weights.masters[slot], self._groups.get(id(slot.param), self._optimizer.defaults)
        self._optimizer.state[master] = placed(state, master, group)
