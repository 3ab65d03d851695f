"""Each rank's attributes, on all ranks of its pipeline: the numbers, strings, tensors, arrays and generators in them.

A rank sends what has changed with each batch. So wherever its step runs, the step finds that rank's counters, running
sums and carried state. Globals, large constant tensors, long dicts and lists of tensors are not sent: `lane.py` and
`unsent.py` check what is read of them.
"""

from __future__ import annotations

import enum
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pp.microbatch.side_effects import Change, Snapshot
from lightning_pp.multibatch.sequences import Edits, Place, Sequences
from lightning_pp.replay import codec
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.python_state import accessors, put
from lightning_pp.utils.torch_compat import own_buffers, version_of
from lightning_pp.utils.trees import leaves, tensors_in

_MOST_ITEMS = 256  # Of a dict or a tuple.
_TINY = 1 << 12  # Elements. Up to so many are sent with every batch, since a write through `.data` leaves no trace.
_SMALL = 1 << 16  # A larger tensor is sent once it has changed, or if it is a buffer.
_ATOMS = (type(None), bool, int, float, complex, bytes, torch.dtype, torch.device, np.number, np.bool_)
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_MUTABLE = (Tensor, np.ndarray)
_TORCH_FIELDS = frozenset(vars(nn.Module())) - {"training"}

Slot = tuple[Place, str | int | None]
"""A key in a dict, or an attribute of an object. With None, the slot says that a rank has the place."""
Update = dict[Slot, Any]


class _Mark(enum.Enum):
    ABSENT = enum.auto()
    UNSENT = enum.auto()  # Each rank uses its own value.


class _Weight(NamedTuple):
    number: int


class _Generator(NamedTuple):
    state: Any


codec.encode((*_Mark, _Weight(0), _Generator(None)), id)


class Mirror:
    def __init__(self, local: LocalModel) -> None:
        self._local = local
        self._values: list[Update] = [{} for _ in range(local.size)]
        self._places: dict[Place, tuple[Any, dict[Any, Any]]] = {}  # The container, and its items when last read.
        self._sequences = Sequences(local.rank, local.size, self._is_plain)
        self._mutable: dict[Slot, tuple[Any, list[int]]] = {}  # This rank's value, and its tensors' versions.
        self._varying: set[Slot] = set()  # Those that are mutable, or have differed between the ranks.
        self._buffers = {id(own_buffers(module)) for module in local.modules}

    def changes(self, snapshot: Snapshot) -> tuple[Update, Edits]:
        """What the other ranks do not know yet. The snapshot must be fresh."""
        first, own = not self._places, self._values[self._local.rank]
        update: Update = {}
        before, self._places, counts = self._places, {}, Counter[str]()
        for location, items in snapshot.mappings():
            if location.owned and len(items) <= _MOST_ITEMS:
                place = location.name, counts[location.name]
                counts[location.name] += 1
                self._places[place] = location.container, items
                if items is not (old := before.get(place, (None, None))[1]):
                    update.update(self._read(place, items, old, first and id(location.container) not in self._buffers))
        for place in before.keys() - self._places.keys():
            update.update({(place, key): _Mark.ABSENT for key in (None, *before[place][1]) if (place, key) in own})
        for slot, (value, versions) in list(self._mutable.items()):
            if slot in update and update[slot] is _Mark.ABSENT:
                del self._mutable[slot]
            elif slot not in update and (_size(value) <= _TINY or versions != _versions(value)):
                update[slot] = value
        for slot, value in update.items():
            if isinstance(value, _GENERATORS) and (access := accessors(value)):
                update[slot] = _Generator(access[0]())
        own.update(update)
        return update, self._sequences.changes(snapshot)

    def _read(self, place: Place, items: dict[Any, Any], old: dict[Any, Any] | None, new: bool) -> Iterator[Any]:
        if old is None:
            yield (place, None), True
        for key in {**(old or {}), **items}:
            value, slot = items.get(key, MISSING), (place, key)
            if type(key) not in (str, int) or key in _TORCH_FIELDS or str(key).startswith("__"):
                continue
            if old is not None and value is old.get(key, MISSING):
                continue
            self._mutable.pop(slot, None)
            if value is MISSING:
                yield slot, _Mark.ABSENT
            elif (weight := self._local.weight_indices.get(id(value))) is not None:
                yield slot, _Weight(weight)
            elif type(value) in _GENERATORS:
                self._mutable[slot] = value, []
                yield slot, value
            elif not self._is_data(value):
                yield slot, _Mark.UNSENT
            else:
                if leaves(value, _MUTABLE):
                    self._mutable[slot] = value, _versions(value)
                yield slot, _Mark.UNSENT if new and _size(value) > _SMALL else value

    def unsent(self, changes: Iterable[Change]) -> Iterator[Change]:
        """Those of the `changes` that the other ranks do not hear of."""
        lists = self._sequences.sent()
        for change in changes:
            container = change.location.container
            if change.key is MISSING:
                sent = id(container) in lists
            else:
                sent = change.location.owned and len(container) <= _MOST_ITEMS and type(change.key) in (str, int)
                sent = sent and (change.new is MISSING or self._is_data(change.new))
            if not sent:
                yield change

    def sent_tensors(self) -> set[int]:
        """By `id`."""
        own = self._values[self._local.rank]
        values = [value for slot, (value, _) in self._mutable.items() if own.get(slot) is not _Mark.UNSENT]
        return set(map(id, tensors_in(values)))

    def _is_plain(self, value: Any) -> bool:
        return self._is_data(value) and not leaves(value, _MUTABLE)

    def _is_data(self, value: Any) -> bool:
        if type(value) is tuple:
            return len(value) <= _MOST_ITEMS and all(map(self._is_data, value))
        if type(value) is Tensor:
            plain = value.layout is torch.strided and not (value.requires_grad or value.is_meta or value.is_inference())
            return plain and id(value) not in self._local.weight_indices
        if type(value) is np.ndarray:
            return not value.dtype.hasobject and value.size <= _SMALL
        if type(value) is str:
            return not value.startswith("cuda")  # It names this rank's device.
        return isinstance(value, _ATOMS)

    def take(self, changes: Sequence[tuple[Update, Edits]]) -> None:
        """Every rank's, this one's included."""
        updates = [update for update, _ in changes]
        self._sequences.take([edits for _, edits in changes])
        for values, update in zip(self._values, updates, strict=True):
            values.update(update)
        for slot in {slot for update in updates for slot in update if slot[1] is not None} - self._varying:
            first, *others = found = [values.get(slot, _Mark.ABSENT) for values in self._values]
            if leaves(found, _MUTABLE) or any(type(other) is not type(first) or other != first for other in others):
                self._varying.add(slot)

    def settle(self) -> None:
        """After the steps. All ranks have repeated what those wrote into tensors."""
        self._mutable = {slot: (value, _versions(value)) for slot, (value, _) in self._mutable.items()}

    def distrust(self) -> None:
        """The steps are taken back, which the other ranks cannot do for this one's tensors."""
        own = self._values[self._local.rank]
        self._mutable.update({s: (v, [-1]) for s, (v, _) in self._mutable.items() if own.get(s) is not _Mark.UNSENT})

    def overlay(self, rank: int) -> Iterator[Callable[[], object]]:
        """The changes that turn this rank's state into another's."""
        values = self._values[rank]
        yield from self._sequences.overlay(rank)
        for slot in self._varying:
            place, key = slot
            value = values.get(slot, _Mark.ABSENT)
            if value is _Mark.UNSENT or place not in self._places or values.get((place, None)) is not True:
                continue
            if type(value) is _Weight:
                value = self._local.model_blocks.weights[value.number].tensor
            container = self._places[place][0]
            if type(value) is not _Generator:
                yield partial(put, container, key, MISSING if value is _Mark.ABSENT else value)
            elif access := accessors(container.get(key)):
                yield partial(access[1], value.state)

    def mirrored(self, rank: int) -> list[Tensor]:
        """The tensors of a rank whose values all ranks have."""
        return tensors_in([self._values[rank].get(slot) for slot in self._varying])

    def broadcast_buffers(self) -> None:
        """As DDP does, give all the values of the first rank's buffers."""
        for slot in self._varying:
            if id(self._places.get(slot[0], [None])[0]) in self._buffers:
                first, *others = (values.get(slot) for values in self._values)
                for other in others:
                    if type(first) is type(other) is Tensor and first.shape == other.shape:
                        other.data.copy_(first)


def _size(value: Any) -> int:
    arrays: list[Any] = leaves(value, _MUTABLE)
    return sum(array.numel() if isinstance(array, Tensor) else array.size for array in arrays)


def _versions(value: Any) -> list[int]:
    return list(map(version_of, tensors_in(value)))
