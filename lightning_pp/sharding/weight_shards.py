"""ZeRO-3's weights: where each lies in a slab, and how it gets there and out again.

A weight starts in a slab of its own, where it can be converted or moved to another pipeline rank. `pack` joins those of
a unit, and `adopt` lays the trained ones out as the optimizer's buckets are, so that it updates the shards in place.

Unless it says otherwise, a method is collective over the sharding group. No shard changes before all ranks have come to
the change, and no rank goes on before all have made it. So a rank that reads by itself gets no mix of old and new.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.buckets import Bucket, BucketParam, plan
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.sharding.shard_server import ShardServer
from lightning_pp.sharding.slab import Slab, precise
from lightning_pp.sharding.unsharding import Unsharder
from lightning_pp.tensors.fingerprint import fingerprint
from lightning_pp.tensors.placeholder import fill
from lightning_pp.tensors.sharded_weight import Source, shard, source_of
from lightning_pp.tensors.swap import unobserved
from lightning_pp.utils.dtypes import HALF

_SAME_WRITES = (
    "With `sharding_stage=3` the replicas have one copy of the weights between them. Change them on every rank, with "
    "the same values: call `seed_everything` before you draw new ones."
)


class Slot(Source):
    """A weight's place in a slab.

    Attributes:
        edited: On the host, the values that this rank has given it by itself.
    """

    __slots__ = ("_shards", "device", "edited", "param", "slab")
    slab: Slab
    param: BucketParam

    def __init__(self, name: str, tensor: Tensor, like: Tensor, shards: WeightShards) -> None:
        super().__init__(name, tensor, like)
        self._shards, self.device = shards, like.device
        self.edited: Tensor | None = None

    def hold(self, whole: Tensor | None) -> None:
        self.whole = whole

    def note_write(self, edited: Tensor | None = None) -> None:
        self.edited, self.writes = edited, self.writes + 1

    def follow(self, old: Slot) -> None:
        self.slab, self.param, self.writes = old.slab, old.param, old.writes

    def retire(self, whole: Tensor) -> None:
        """The weight has left it, with these values."""
        self.whole, self.tensor, self.edited = whole, None, None
        del self.slab, self.param

    def gather(self) -> Tensor:
        return self._shards.read(self) if self.edited is None else self.edited.to(self.device)

    def store(self, whole: Tensor) -> None:
        self._shards.store(self, whole)

    def assign(self, value: Tensor) -> None:
        self._shards.assign(self, value)

    def untrained_part(self) -> tuple[int, int, Tensor] | None:
        slab, param = self.slab, self.param
        if slab.is_trained or param.start == param.stop:
            return None
        values = param.within_shard(slab.shard)
        return (
            param.start,
            param.stop,
            values if slab.masters is None else precise(values, param.within_shard(slab.masters)),
        )


class WeightShards:
    """For one model, on one rank. `is_anyone_busy` gives None between runs, when there is nobody to ask."""

    def __init__(self, mesh: Mesh, config: ShardingConfig, is_anyone_busy: Callable[[], bool | None]) -> None:
        self._is_between_runs = self._keeps_masters = self._is_updating = False
        self._config, self._is_anyone_busy = config, is_anyone_busy
        self._slots: dict[int, Slot] = {}  # By the weight's `id`.
        self._units: dict[int, list[Slab]] = {}
        self._aliases: list[tuple[Slot, Source]] = []
        self._connect(mesh)

    def begin_run(self, mesh: Mesh) -> None:
        """After a failure has closed the connections, the mesh is a new one of the same shape."""
        self._is_between_runs = False
        if mesh is not self.mesh:
            self._connect(mesh)

    def end_run(self) -> None:
        """Until the next, a write changes a copy on this rank alone, and is not collective: see `lone_edits`."""
        self._is_between_runs = True

    def _connect(self, mesh: Mesh) -> None:
        def is_busy() -> bool:
            return self._server.is_any_peer_busy() if (known := self._is_anyone_busy()) is None else known

        self.mesh, self._server = mesh, ShardServer.of(mesh)
        self.unsharder = Unsharder(self._units, mesh, self._config, is_busy)
        for slab in self._slabs():
            self._server.offer(slab)

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._slots

    def slots(self) -> list[Slot]:
        """Not collective."""
        return list(self._slots.values())

    def unit_of(self, tensor: Tensor) -> int | None:
        """Not collective."""
        return slot.slab.unit if (slot := self._slots.get(id(tensor))) else None

    def has_masters(self, tensor: Tensor) -> bool:
        """Not collective."""
        return id(tensor) in self._slots and self._slots[id(tensor)].slab.masters is not None

    # Single weights.

    @unobserved()
    def take(self, name: str, tensor: Tensor, unit: int, masters: Tensor | None = None) -> None:
        """Keep only this rank's part of a weight that is the same on all replicas."""
        with self._changing(f"the sharding of `{name}`"):
            slot, value = Slot(name, tensor, tensor, self), tensor.detach()
            self._slots[id(tensor)] = slot
            self._lay_alone(slot, unit, value, masters)
            shard(tensor, slot, slot.device)

    @unobserved()
    def release(self, tensor: Tensor) -> Tensor | None:
        """Make a weight whole and plain again. Returns its masters, if it has any."""
        slot = self._slots[id(tensor)]
        whole, masters = slot.read().clone(), self.masters_of(tensor)
        with self._changing(f"the gathering of `{slot.name}`"):
            del self._slots[id(tensor)]
            self._note_vacancy(slot.slab)
        slot.retire(whole)
        fill(tensor, whole)
        return masters

    @unobserved()
    def masters_of(self, tensor: Tensor) -> Tensor | None:
        """Not collective."""
        if not self.has_masters(tensor):
            return None
        slot = self._slots[id(tensor)]
        return slot.param.within(self._server.fetch(slot.slab, masters=True)).clone()

    def read(self, slot: Slot) -> Tensor:
        """Not collective."""
        if self._is_updating:
            raise UnsupportedError(
                f"The optimizer reads `{slot.name}` while it updates other weights, but with `sharding_stage=3` that "
                "one is not on this rank. Read it in a hook, or use `sharding_stage=2`."
            )
        return slot.param.within(self.unsharder.read(slot.slab))

    @unobserved()
    def store(self, slot: Slot, whole: Tensor) -> None:
        if self._is_between_runs:
            slot.note_write(torch.empty_like(slot.like, device="cpu").copy_(whole))
        else:
            slot.note_write()
            self._put(slot, whole)

    @unobserved()
    def assign(self, slot: Slot, value: Tensor) -> None:
        other = source_of(value)
        value = value.detach() if type(value) is Tensor else value.clone()
        self.store(slot := self._rebind(slot, value), value)
        if other is not None:
            self._aliases.append((slot, other))

    def settle(self, slot: Slot, value: Tensor) -> None:
        """Give a weight that ranks have changed by themselves its final values."""
        like = slot.like
        if (value.shape, value.stride(), value.dtype, value.device) != (
            like.shape,
            like.stride(),
            like.dtype,
            slot.device,
        ):
            slot = self._rebind(slot, value)
        slot.edited = None
        self._put(slot, value)

    def _rebind(self, slot: Slot, like: Tensor) -> Slot:
        """Give the weight a new source, in the same place. Its views keep the old one, and its present values."""
        tensor, old = slot.tensor, slot.read().clone()
        assert tensor is not None
        new = self._slots[id(tensor)] = Slot(slot.name, tensor, like, self)
        new.follow(slot)
        slot.retire(old)
        shard(tensor, new, new.device)
        return new

    def _put(self, slot: Slot, whole: Tensor) -> None:
        """Write to the shards. A weight that no longer fits its place gets a slab of its own."""
        param, slab, like, what = slot.param, slot.slab, slot.like, f"a write to `{slot.name}`"
        layout = param.shape, param.strides, slab.shard.dtype, slab.shard.device
        if (like.shape, like.stride(), like.dtype, slot.device) == layout:
            with self._changing(what, whole):
                _keep_part(param, slab.shard, whole)
                if (held := self.unsharder.held(slab)) is not None:
                    param.within(held).copy_(whole)
            return
        masters = None
        rounds = self._keeps_masters and param.tensor.requires_grad and slab.shard.dtype == torch.float32
        if like.dtype in HALF and like.shape == param.shape and (rounds or slab.masters is not None):
            masters = param.within(self._server.fetch(slab, masters=True))
        with self._changing(what, whole):
            self._lay_alone(slot, slab.unit, whole, masters)
            self._note_vacancy(slab)

    def _lay_alone(self, slot: Slot, unit: int, value: Tensor, masters: Tensor | None) -> None:
        (bucket,) = self._plan([slot], unit)
        slab = self._new_slab(bucket, slot.device, with_masters=masters is not None)
        slot.slab, slot.param = slab, bucket.params[0]
        _keep_part(slot.param, slab.shard, value)
        if masters is not None and slab.masters is not None:
            _keep_part(slot.param, slab.masters, masters)

    def _note_vacancy(self, slab: Slab) -> None:
        slab.note_vacancy()
        self.unsharder.drop()
        if not self._slots_in(slab):
            self._units[slab.unit].remove(slab)

    def _changing(self, what: str, values: Tensor | None = None) -> contextlib.AbstractContextManager[None]:
        detail = "" if values is None else f" (checksum {fingerprint(values) % 2**32:08x})"
        return self.unsharder.changing(what, detail, _SAME_WRITES)

    # Whole units.

    @contextlib.contextmanager
    def converting(self, keep_masters: bool) -> Iterator[None]:
        """With `keep_masters`, trainable weights that are converted from fp32 to half keep their values as masters."""
        self._keeps_masters = keep_masters
        try:
            yield
        finally:
            self._keeps_masters = False
        self.pack()

    def pack(self) -> None:
        """Join the weights of each unit that the optimizer does not have."""
        for unit, slabs in list(self._units.items()):
            if not all(slab.is_packed or slab.is_trained for slab in slabs):
                self._lay_out(unit, [])

    def adopt(self, buckets: list[Bucket]) -> Iterator[Slab]:
        """Lay the buckets' weights out as they say, one unit after another."""
        by_unit: dict[int | None, list[Bucket]] = {}
        for bucket in buckets:
            by_unit.setdefault(bucket.unit, []).append(bucket)
        for unit, alike in by_unit.items():
            assert unit is not None
            yield from self._lay_out(unit, alike)

    @unobserved()
    def _lay_out(self, unit: int, trained: list[Bucket]) -> list[Slab]:
        """Returns the slabs of the `trained` buckets."""
        taken, slabs = {id(param.tensor) for bucket in trained for param in bucket.params}, self._units[unit]
        rest = [slot for slab in slabs if not slab.is_trained for slot in self._slots_in(slab)]
        buckets = [*trained, *self._plan([slot for slot in rest if id(slot.tensor) not in taken], unit)]
        made = []
        with self._changing("the packing of weights"):
            self.unsharder.drop()
            old = dict.fromkeys(self._slots[id(p.tensor)].slab for bucket in buckets for p in bucket.params)
            weights = {slab: self._gathered(slab, masters=False) for slab in old}
            masters = {slab: self._gathered(slab, masters=True) for slab in old if slab.masters is not None}
            for bucket in buckets:
                slots = [self._slots[id(param.tensor)] for param in bucket.params]
                slab = self._new_slab(bucket, self.mesh.device, with_masters=any(s.slab in masters for s in slots))
                slab.note_packed(is_trained=bucket in trained)
                for param, slot in zip(bucket.params, slots, strict=True):
                    _keep_part(param, slab.shard, slot.param.within(weights[slot.slab]))
                    if slab.masters is not None:
                        _keep_part(param, slab.masters, slot.param.within(masters.get(slot.slab, weights[slot.slab])))
                    slot.slab, slot.param = slab, param
                made.append(slab)
            slabs[:] = filter(self._slots_in, slabs)
        return made[: len(trained)]

    def _gathered(self, slab: Slab, *, masters: bool) -> Tensor:
        full, works = self.unsharder.start_gather(slab, masters=masters)
        for work in works:
            work.wait()
        return full

    def _plan(self, slots: Iterable[Slot], unit: int) -> list[Bucket]:
        params = [
            BucketParam(slot.name, slot.tensor, chunk=0, position=position, late=False, unit=unit)  # type: ignore[arg-type]
            for position, slot in enumerate(slots)
        ]
        count = self.mesh.shard_count
        loads = [(rank - unit) % count for rank in range(count)]  # Whole tensors go to each rank in turn.
        return plan(params, loads, flat=True, mesh=self.mesh, config=self._config)

    def _new_slab(self, bucket: Bucket, device: torch.device, *, with_masters: bool) -> Slab:
        size = bucket.stop - bucket.start
        masters = torch.zeros(size, dtype=torch.float32, device="cpu") if with_masters else None
        slab = Slab(bucket, torch.zeros(size, dtype=bucket.dtype, device=device), masters)
        self._server.offer(slab)
        self._units.setdefault(slab.unit, []).append(slab)
        return slab

    def _slots_in(self, slab: Slab) -> list[Slot]:
        slots = (self._slots.get(id(param.tensor)) for param in slab.bucket.params)
        return [slot for slot in slots if slot is not None and slot.slab is slab]

    # For the optimizer and checkpoints.

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Inside, the optimizer may write to the shards."""
        for slot, other in self._aliases:
            if slot.tensor is not None and other.tensor is not None:
                raise UnsupportedError(
                    f"`{other.name}` was assigned to `.data` of `{slot.name}`, but sharded weights cannot share their "
                    "memory. Assign a `.clone()` of it, or tie the two by assigning the Parameter itself before `fit`."
                )
        self._aliases.clear()
        torch.clear_autocast_cache()  # It has references to the weights.
        with self._changing("the optimizer step"):
            self.unsharder.drop()
            self._is_updating = True
            try:
                yield
            finally:
                self._is_updating = False

    def forget_masters(self) -> None:
        """Not collective."""
        for slab in self._slabs():
            slab.keep_masters(None)

    def gather_all(self) -> Iterator[tuple[Slot, Tensor]]:
        """Each weight's values, one slab after another."""
        with self._changing("the gathering of all weights"):
            self.unsharder.drop()
            for slab in self._slabs():
                full = self._gathered(slab, masters=False)
                yield from ((slot, slot.param.within(full)) for slot in self._slots_in(slab))

    def _slabs(self) -> list[Slab]:
        return [slab for slabs in self._units.values() for slab in slabs]


def _keep_part(param: BucketParam, shard: Tensor, whole: Tensor) -> None:
    if param.start < param.stop:
        param.within_shard(shard).copy_(param.part_of(whole))
