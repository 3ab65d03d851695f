"""Under ZeRO-3, a rank may change weights by itself between runs and inside `full_weights`. It changes a whole copy.

As when DDP begins a run, the first replica's copy then counts, and goes into the shards.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition import transfer
from lightning_pp.sharding.weight_shards import Slot, WeightShards
from lightning_pp.tensors.fingerprint import fingerprint
from lightning_pp.tensors.placeholder import fill
from lightning_pp.tensors.sharded_weight import shard
from lightning_pp.tensors.swap import unobserved


class LoneEdits:
    """Its methods are collective over the replicas."""

    def __init__(self, shards: WeightShards) -> None:
        self._shards = shards
        self._lent: dict[Slot, int] = {}  # With the fingerprint of the values that the shards have.

    @property
    def is_lent(self) -> bool:
        return bool(self._lent)

    @contextlib.contextmanager
    def lent(self, device: torch.device) -> Iterator[None]:
        """Inside, the weights are whole and plain, on `device`."""
        self.take()
        try:
            with unobserved():
                for slot, whole in self._shards.gather_all():
                    slot.hold(value := whole.to(device, copy=True))
                    fill(_weight(slot), value)
                    self._lent[slot] = fingerprint(value)
            yield
            self._note_changes()
        finally:
            while self._lent:
                slot, _ = self._lent.popitem()
                if slot.tensor is not None:
                    slot.hold(None)
                    shard(slot.tensor, slot, slot.device)
        self.take()

    @unobserved()
    def take(self) -> None:
        """Put the changes into the shards."""
        self._note_changes()
        slots, mesh = self._shards.slots(), self._shards.mesh
        own = [None if s.edited is None else (tuple(s.edited.shape), s.edited.dtype, s.device.type) for s in slots]
        for slot, layouts in zip(slots, zip(*all_gather_values(own, mesh.replicas_host), strict=True), strict=True):
            if not any(layouts):
                continue
            shape, dtype, kind = layouts[0] or (slot.param.shape, slot.slab.shard.dtype, slot.slab.shard.device.type)
            if slot in self._lent and (shape, dtype) != (slot.like.shape, slot.like.dtype):
                continue  # It has been converted, and gets its new shards when it is given back.
            strides = slot.param.strides if shape == slot.param.shape else torch.empty(shape, device="meta").stride()
            value = torch.empty_strided(shape, strides, dtype=dtype, device="cpu" if kind == "cpu" else mesh.device)
            if mesh.replica == 0:
                value.copy_(slot.gather())
            mesh.meet_on_host(mesh.replicas)
            transfer.broadcast([value], mesh)
            self._shards.settle(slot, value)
            if slot in self._lent:
                self._lent[slot] = fingerprint(_weight(slot).copy_(value))

    @unobserved()
    def _note_changes(self) -> None:
        if not self._lent:
            return
        lent = [slot for slot in self._lent if slot.tensor is not None]
        changed = [fingerprint(_weight(slot)) != self._lent[slot] for slot in lent]
        first, *others = all_gather_values(changed, self._shards.mesh.replicas_host)
        for index, slot in enumerate(lent):
            if not first[index] and any(other[index] for other in others):
                raise UnsupportedError(
                    f"Some replicas have changed `{slot.name}` inside `full_weights`, and the first has not. With "
                    "`sharding_stage=3` they have one copy of it between them. Change it on every rank."
                )
            if changed[index]:
                slot.note_write(_weight(slot).detach().cpu())


def _weight(slot: Slot) -> Tensor:
    assert slot.tensor is not None
    return slot.tensor
