"""Checking that micro-batches which overlap use what they share in their own order, as if each had run alone."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from lightning_pp.replay import iterators
from lightning_pp.replay.attributes import Attributes
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.state import Edit, HeldIterator, State, identity, nodes_of, part_of
from lightning_pp.replay.tracking import TrackedState
from lightning_pp.utils.trees import Path


class AccessOrder:
    """For one batch on one rank. It hears of the reads that this rank computes, and of all writes.

    Attributes:
        violation: What a micro-batch changed too late, or too early, for another one.
        lasting: By their identities, the places that the model reached when the batch began.
        watched: Those of them in which a step may keep settings of its own, and the generators.
    """

    def __init__(self, local: LocalModel) -> None:
        self.violation: str | None = None
        state = State(local.roots_of(None), local.scopes)
        self.lasting = {identity(container): container for _, container, _ in state.places}
        self.watched = TrackedState(state.mappings() + state.generators(), local.scopes, nodes_of)
        self.iterators = state.held_iterators()
        self._reads: dict[Hashable, int] = {}  # The highest serial for each key.
        self._writes: dict[Hashable, tuple[int, str]] = {}
        self._tensors: dict[int, weakref.ref[Tensor]] = {}

    def note_violation(self, name: str | None) -> None:
        self.violation = self.violation or name

    def key_of(self, tensor: Tensor) -> int:
        """Its `id`, which a tensor that has been freed may have had before."""
        known = self._tensors.get(key := id(tensor))
        if known is None or known() is not tensor:
            self._tensors[key] = weakref.ref(tensor)
            self._reads.pop(key, None)
            self._writes.pop(key, None)
        return key

    def lasting_parts(self, places: dict[int, list[Hashable]]) -> list[Hashable]:
        """The parts of those `places`, by their identities, that last."""
        return [part for place in places.keys() & self.lasting.keys() for part in places[place]]

    def read(self, key: Hashable, serial: int) -> None:
        if (write := self._writes.get(key)) is not None and write[0] > serial:
            self.note_violation(write[1])
        if self._reads.get(key, -1) < serial:
            self._reads[key] = serial

    def write(self, key: Hashable, serial: int, name: str) -> None:
        if self._reads.get(key, -1) > serial:
            self.note_violation(name)
        self._writes[key] = max((serial, name), self._writes.get(key, (-1, "")))

    def written(self, key: Hashable) -> str | None:
        """Its name, if it has been written."""
        return self._writes[key][1] if key in self._writes else None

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

    def _key(self, tensor: Tensor) -> Hashable:
        ref = self._local.refs.get(id(tensor))
        root = tensor if ref is None or ref.root is None else ref.root
        weight = self._local.weight_indices.get(id(root))
        return self._order.key_of(root) if weight is None else ("weight", weight)

    def read_tensor(self, tensor: Tensor) -> None:
        self._order.read(self._key(tensor), self._serial)

    def write_tensor(self, tensor: Tensor) -> None:
        self._order.update(self._key(tensor), self._serial, self._local.name_tensor(tensor))

    def write_weight(self, index: int) -> None:
        weight = self._local.model_blocks.weights[index]
        for key in (("weight", index), *(("block", block) for block in weight.blocks)):
            self._order.write(key, self._serial, f"`{weight.name}`")

    def read_attribute(self, module: nn.Module, name: str) -> None:
        if (key := (id(module), name)) not in self._attributes.writes:
            self._order.read(key, self._serial)
            self.carried = self.carried or self._order.written(key)

    def is_premature(self, tensors: list[Tensor]) -> bool:
        """For tensors of which another micro-batch has made some: whether that is a later one."""
        self.carried = self.carried or "a list or an object that outlives the step"
        refs = (self._local.refs.get(id(tensor)) for tensor in tensors)
        return any(ref is not None and ref.serial > self._serial and ref.root is None for ref in refs)

    def blame_carried(self) -> None:
        self._order.note_violation(self.carried)

    def read_block(self, block: int, states: list[TrackedState], tensors: list[Tensor]) -> None:
        """An opaque block is taken to read all that it can reach."""
        order, serial, refs = self._order, self._serial, self._local.refs
        order.read(("block", block), serial)
        for state in states:
            for key in order.lasting_parts(state.parts):
                order.read(key, serial)
        for tensor in tensors:
            if id(tensor) not in refs:
                self.read_tensor(tensor)

    def write_place(self, container: Any, path: Path, key: Any) -> None:
        if identity(container) in self._order.lasting:
            self._order.write(part_of(container, key), self._serial, self._local.name_state(path, key))

    def _advance(self, held: HeldIterator) -> None:
        self._order.update(("advance", held.identity), self._serial, self._local.name_state(held.path, held.key))

    @contextlib.contextmanager
    def stage(self) -> Iterator[None]:
        """Around each stretch of the step. What it sets in the lasting mappings is its own, like a module attribute."""
        order, attributes = self._order, self._attributes
        order.watched.refresh()
        with iterators.watching(order.iterators, self._advance) if order.iterators else contextlib.nullcontext():
            yield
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
