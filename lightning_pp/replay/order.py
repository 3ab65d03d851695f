"""Checking that micro-batches which overlap use what they share in their own order, as if each had run alone."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from operator import not_
from typing import Any

from torch import Tensor, nn

from lightning_pp.replay import iterators
from lightning_pp.replay.attributes import Attributes
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.state import Edit, HeldIterator, identity, part_of
from lightning_pp.replay.tracking import Places, TrackedState
from lightning_pp.utils.trees import Path


class AccessOrder:
    """For one batch on one rank. It hears of the reads that this rank computes, and of all writes.

    Attributes:
        violation: What a micro-batch changed too late, or too early, for another one.
        lasting: By their identities, the places that the model reached when the batch began.
        watched: Those of them in which a step may keep settings of its own, and the generators.
        writes: For each key, the highest serial that has written it, and its name.
    """

    def __init__(self, local: LocalModel) -> None:
        self.violation: str | None = None
        state = local.lasting_state()
        self.lasting, self.watched, self.iterators = state.places, state.watched, state.iterators()
        self.writes: dict[Hashable, tuple[int, str]] = {}
        self._reads: dict[int, set[Hashable]] = {}  # By serial.
        self._highest = -1
        self._tensors: dict[int, tuple[weakref.ref[Tensor], object]] = {}

    def release(self) -> None:
        """Once the batch has ended, so that what the user drops after it is freed."""
        self.lasting, self.watched, self.iterators = Places(), self.watched.emptied(), []

    def note_violation(self, name: str | None) -> None:
        self.violation = self.violation or name

    def key_of(self, tensor: Tensor) -> Hashable:
        """Not its `id`, which a tensor that has been freed may have had before."""
        known = self._tensors.get(id(tensor))
        if known is None or known[0]() is not tensor:
            known = self._tensors[id(tensor)] = weakref.ref(tensor), object()
        return known[1]

    def reads_of(self, serial: int) -> set[Hashable]:
        """A step adds the keys that it reads, and passes those that are in `writes` to `check_read`."""
        return self._reads.setdefault(serial, set())

    def note_running(self, serial: int) -> None:
        self._highest = max(self._highest, serial)

    def check_read(self, key: Hashable, serial: int) -> None:
        if (write := self.writes.get(key)) is not None and write[0] > serial:
            self.note_violation(write[1])

    def read(self, key: Hashable, serial: int) -> None:
        self.reads_of(serial).add(key)
        self.check_read(key, serial)

    def write(self, key: Hashable, serial: int, name: str) -> None:
        if any(key in self._reads.get(later, ()) for later in range(serial + 1, self._highest + 1)):
            self.note_violation(name)
        self.writes[key] = max((serial, name), self.writes.get(key, (-1, "")))

    def update(self, key: Hashable, serial: int, name: str) -> None:
        """A write whose value depends on the one before."""
        self.read(key, serial)
        self.write(key, serial, name)


class StepAccesses:
    """Tells the batch's `order` what one step reads and writes.

    Attributes:
        carried: What the step read after another micro-batch had set it, as it may not have on all ranks.
    """

    def __init__(self, order: AccessOrder, local: LocalModel, serial: int, attributes: Attributes) -> None:
        self._order, self._local, self._serial, self._attributes = order, local, serial, attributes
        self.carried: str | None = None
        self._reads = order.reads_of(serial)

    def _read(self, keys: Sequence[Hashable]) -> None:
        self._reads.update(keys)
        for key in self._order.writes.keys() & keys if self._order.writes else ():
            self._order.check_read(key, self._serial)

    def _key(self, tensor: Tensor) -> Hashable:
        ref = self._local.refs.get(id(tensor))
        root = tensor if ref is None or ref.root is None else ref.root
        weight = self._local.weight_indices.get(id(root))
        return self._order.key_of(root) if weight is None else ("weight", weight)

    def read_tensor(self, tensor: Tensor) -> None:
        self._read((self._key(tensor),))

    def write_tensor(self, tensor: Tensor) -> None:
        self._order.update(self._key(tensor), self._serial, self._local.name_tensor(tensor))

    def write_weight(self, index: int) -> None:
        weight = self._local.model_blocks.weights[index]
        for key in (("weight", index), *(("block", block) for block in weight.blocks)):
            self._order.write(key, self._serial, f"`{weight.name}`")

    def read_attribute(self, module: nn.Module, name: str) -> None:
        if (key := (id(module), name)) not in self._attributes.writes:
            self._reads.add(key)
            if (write := self._order.writes.get(key)) is not None:
                self._order.check_read(key, self._serial)
                self.carried = self.carried or write[1]

    def is_premature(self, tensors: list[Tensor]) -> bool:
        """For tensors of which another micro-batch has made some: whether that is a later one."""
        self.carried = self.carried or "a list or an object that outlives the step"
        refs = (self._local.refs.get(id(tensor)) for tensor in tensors)
        return any(ref is not None and ref.serial > self._serial and ref.root is None for ref in refs)

    def blame_carried(self) -> None:
        self._order.note_violation(self.carried)

    def read_block(self, block: int, states: list[TrackedState], tensors: list[Tensor]) -> None:
        """An opaque block is taken to read all that it can reach."""
        keys: list[Hashable] = [("block", block)]
        for state in states:
            keys += state.parts_among(self._order.lasting)
        if tensors:
            keys += map(self._key, compress(tensors, map(not_, map(self._local.refs.__contains__, map(id, tensors)))))
        self._read(keys)

    def write_place(self, container: Any, path: Path, key: Any) -> None:
        if identity(container) in self._order.lasting:
            self._order.write(part_of(container, key), self._serial, self._local.name_state(path, key))

    def _advance(self, held: HeldIterator) -> None:
        self._order.update(("advance", held.identity), self._serial, self._local.name_state(held.path, held.key))

    def run_stage(self, resume: Callable[[], None]) -> None:
        """Run a stretch of the step. What it sets in the lasting mappings is its own, like a module attribute."""
        order, attributes = self._order, self._attributes
        order.note_running(self._serial)
        order.watched.refresh()
        if order.iterators:
            with iterators.watching(order.iterators, self._advance):
                resume()
        else:
            resume()
        for change in order.watched.changes():
            label = self._local.name_state(change.path, change.key)
            if change.edit is Edit.NATIVE:
                order.update(("draw", id(change.container)), self._serial, label)
            else:
                attributes.note(change.container, change.key, label, change.old, change.value)
        for key, label, old in attributes.replaced() if attributes.writes else ():
            order.write(key, self._serial, label)
            if id(old) in self._local.refs:
                order.write(self._key(old), self._serial, label)
        order.note_violation(attributes.interrupted)
