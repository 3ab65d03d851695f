"""Following the Python state that a block can reach from call to call, without walking it each time.

Only a container that has changed is read again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import chain, filterfalse, repeat
from operator import is_
from typing import Any

from torch import Tensor, nn

from lightning_pp.replay.refs import RemoteTensor
from lightning_pp.replay.scopes import Scopes
from lightning_pp.replay.state import Change, Node, differences, identity, parts_of, walk
from lightning_pp.tensors.storageless import StoragelessTensor
from lightning_pp.utils.contents import Contents
from lightning_pp.utils.python_state import ATOMS
from lightning_pp.utils.trees import Path

ARGUMENTS = "the arguments"
"""Among the roots of a block's state."""

_INERT = frozenset({*ATOMS, Tensor, RemoteTensor, nn.Parameter})
_DICT = repeat("__dict__")
_is_storageless = StoragelessTensor.__instancecheck__


class Places(dict[int, Any]):
    """Containers by their identities. Unlike a dict, it can be referred to weakly."""


class TrackedState:
    """What `find` finds from `roots`. Call `refresh` before a stretch of the step, and `changes` after it.

    Attributes:
        nodes: Those of the last walk.
        referents: What they reach through weak references, and so keep alive.
        stale: The next `refresh` has to walk again.
    """

    def __init__(self, roots: Any, scopes: Scopes, find: Callable[[Any, Scopes], list[Node]] = walk) -> None:
        self._roots, self._scopes, self._find = roots, scopes, find
        self._walk()

    def _walk(self) -> None:
        self.nodes = nodes = self._find(self._roots, self._scopes)
        self.stale = False
        weak = (node for node in nodes if issubclass(type(node.value), weakref.ref))
        self.referents = [referent for node in weak for referent in node.container.values()]
        self._natives = [node for node in nodes if node.place and node.is_native]
        self._mutable = mutable = [node for node in nodes if node.is_mutable]
        unkeyed = {index for index, node in enumerate(mutable) if node.place is None}
        self._contents = Contents([node.container for node in mutable], unkeyed)
        entered = [node for node in mutable if node.container is not node.value and type(node.container) is dict]
        self._objects, self._dicts = [node.value for node in entered], [node.container for node in entered]
        self._held = {node: [tensor for _, tensor in node.tensors] for node in nodes if node.tensors}
        self._parts: tuple[Callable[[], Places | None], list[Hashable]] = lambda: None, []

    def emptied(self) -> TrackedState:
        return TrackedState({}, self._scopes)

    def _read_again(self, nodes: list[Node]) -> None:
        """If a container now leads to other things, paths may have changed anywhere."""
        for node in nodes:
            inner, was_long = node.inner, node.is_long
            node.read(self._scopes)
            self.stale |= was_long != node.is_long or (bool(inner or node.inner) and _ways(inner) != _ways(node.inner))
            if node.tensors:
                self._held[node] = [tensor for _, tensor in node.tensors]
            else:
                self._held.pop(node, None)

    def refresh(self) -> list[Node]:
        """Returns the containers that have changed or, after a new walk, `nodes`."""
        changed = []
        if not self.stale and (indices := self._contents.changed()):
            self._read_again(changed := [self._mutable[index] for index in indices])
        if self.stale or not all(map(is_, map(object.__getattribute__, self._objects, _DICT), self._dicts)):
            self._walk()
            return self.nodes
        for node in self._natives:
            node.read(self._scopes)
        return changed

    def changes(self) -> list[Change]:
        if not (indices := self._contents.changed()) and not self._natives:
            return []
        nodes = [self._mutable[index] for index in indices]
        found = [change for node in (*nodes, *self._natives) if node.place for change in differences(*node.place)]
        self._read_again(nodes)
        return found

    def tensors(self) -> list[Tensor]:
        """Those that have values here."""
        return [*filterfalse(_is_storageless, chain.from_iterable(self._held.values()))] if self._held else []

    def holds_any(self, ids: Mapping[int, object]) -> bool:
        return bool(self._held) and not ids.keys().isdisjoint(map(id, chain.from_iterable(self._held.values())))

    def paths(self) -> Iterator[tuple[Path, Tensor]]:
        return (((*node.path, key), tensor) for node in self._held for key, tensor in node.tensors)

    def parts_among(self, places: Places) -> list[Hashable]:
        """The parts of its places whose identities are among these, which must not change."""
        if self._parts[0]() is not places:
            containers = [node.container for node in self.nodes if node.place]
            parts = [part for each in containers if identity(each) in places for part in parts_of(each)]
            self._parts = weakref.ref(places), parts
        return self._parts[1]


class TrackedArguments:
    """Layer after layer is given the same cache, so the state of a block's arguments is kept for the next one."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._last: tuple[object, TrackedState] | None = None

    def track(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TrackedState | None:
        """None if they are only tensors and plain values."""
        items = (*enumerate(args), *kwargs.items())
        if not (found := [item for item in items if type(item[1]) not in _INERT and not _is_inert_tuple(item[1])]):
            return None
        key = [(place, id(value)) for place, value in found]
        if self._last is not None and self._last[0] == key:
            self._last[1].refresh()
        else:
            arguments = tuple({place: value for place, value in found if type(place) is kind} for kind in (int, str))
            self._last = key, TrackedState({ARGUMENTS: arguments}, self._scopes)
        return self._last[1]

    def forget(self) -> None:
        self._last = None


def _is_inert_tuple(value: Any) -> bool:
    return type(value) is tuple and _INERT.issuperset(map(type, value))


def _ways(inner: list[tuple[Any, Any, Any]]) -> list[tuple[int, int]]:
    return [(key if type(key) is int else id(key), id(item)) for key, item, _ in inner]
