"""Following the Python state that a block can reach from call to call, without walking it each time.

All items are compared by identity, in loops that run in C. Only a container that has changed is read again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import chain, compress, count, repeat
from operator import is_, ne, not_
from typing import Any

from torch import Tensor, nn

from lightning_pp.replay.refs import RemoteTensor
from lightning_pp.replay.scopes import Scopes
from lightning_pp.replay.state import Change, Node, differences, identity, parts_of, walk
from lightning_pp.tensors.storageless import StoragelessTensor
from lightning_pp.utils.python_state import ATOMS
from lightning_pp.utils.trees import Path

ARGUMENTS = "the arguments"
"""Among the roots of a block's state."""

_INERT = frozenset({*ATOMS, Tensor, RemoteTensor, nn.Parameter})
_DICT = repeat("__dict__")
_flatten = chain.from_iterable


class TrackedState:
    """What `find` finds from `roots`. Call `refresh` before a stretch of the step, and `changes` after it.

    Attributes:
        parts: Those of each place, by its identity.
        stale: The next `refresh` has to walk again.
    """

    def __init__(self, roots: Any, scopes: Scopes, find: Callable[[Any, Scopes], list[Node]] = walk) -> None:
        self._roots, self._scopes, self._find = roots, scopes, find
        self._walk()

    def _walk(self) -> None:
        nodes = self._find(self._roots, self._scopes)
        self.stale = False
        self.parts: dict[int, list[Hashable]] = {}
        for container in (node.container for node in nodes if node.place):
            self.parts.setdefault(identity(container), []).extend(parts_of(container))
        self._natives = [node for node in nodes if node.is_native and node.place]
        pairs = [(node, view) for node in nodes for view in node.views()]
        self._nodes, self._views = [node for node, _ in pairs], [view for _, view in pairs]
        self._sized = [node.container for node in self._nodes]
        self._sizes, self._items = list(map(len, self._sized)), list(map(tuple, self._views))
        entered = [node for node in self._nodes if node.container is not node.value and type(node.container) is dict]
        self._objects, self._dicts = [node.value for node in entered], [node.container for node in entered]
        self._flat = list(_flatten(self._items))
        self._holders = {node: None for node in nodes if node.tensors}

    def _differing(self) -> list[Node]:
        """The containers that have changed since this was last called."""
        found = []
        if (sizes := list(map(len, self._sized))) != self._sizes:
            found += [self._take(index) for index in compress(count(), map(ne, sizes, self._sizes))]
            self._sizes = sizes
        if not all(map(is_, _flatten(self._views), self._flat)):
            alike = map(all, map(map, repeat(is_), self._views, self._items))
            found += [self._take(index) for index in compress(count(), map(not_, alike))]
        return found and list(dict.fromkeys(found))

    def _take(self, index: int) -> Node:
        start, items = sum(map(len, self._items[:index])), tuple(self._views[index])
        self._flat[start : start + len(self._items[index])] = items
        self._items[index] = items
        return self._nodes[index]

    def _read_again(self, nodes: list[Node]) -> None:
        """If a container now leads to other things, paths may have changed anywhere."""
        for node in nodes:
            inner, was_long = node.inner, node.is_long
            node.read(self._scopes)
            self.stale |= was_long != node.is_long or (bool(inner or node.inner) and _ways(inner) != _ways(node.inner))
            if node.tensors:
                self._holders[node] = None

    def refresh(self) -> None:
        if not self.stale and (nodes := self._differing()):
            self._read_again(nodes)
        if self.stale or not all(map(is_, map(object.__getattribute__, self._objects, _DICT), self._dicts)):
            self._walk()
        for node in self._natives:
            node.read(self._scopes)

    def changes(self) -> list[Change]:
        if not (nodes := self._differing()) and not self._natives:
            return []
        found = [change for node in (*nodes, *self._natives) if node.place for change in differences(*node.place)]
        self._read_again(nodes)
        return found

    def tensors(self) -> list[Tensor]:
        """Those that have values here."""
        return [t for node in self._holders for _, t in node.tensors if not isinstance(t, StoragelessTensor)]

    def holds_any(self, ids: Mapping[int, object]) -> bool:
        return bool(self._holders) and any(id(tensor) in ids for _, tensor in self.paths())

    def paths(self) -> Iterator[tuple[Path, Tensor]]:
        return (((*node.path, key), tensor) for node in self._holders for key, tensor in node.tensors)


class TrackedArguments:
    """Layer after layer is given the same cache, so the state of a block's arguments is kept for the next one."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._last: tuple[object, TrackedState] | None = None

    def track(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[TrackedState]:
        """Empty if they are only tensors and plain values."""
        if not (found := [item for item in (*enumerate(args), *kwargs.items()) if _has_state(item[1])]):
            return []
        key = [(place, id(value)) for place, value in found]
        if self._last is not None and self._last[0] == key:
            self._last[1].refresh()
        else:
            arguments = tuple({place: value for place, value in found if type(place) is kind} for kind in (int, str))
            self._last = key, TrackedState({ARGUMENTS: arguments}, self._scopes)
        return [self._last[1]]

    def forget(self) -> None:
        self._last = None


def _has_state(value: Any) -> bool:
    return type(value) not in _INERT and not (type(value) is tuple and _INERT.issuperset(map(type, value)))


def _ways(inner: list[tuple[Any, Any, Any]]) -> list[tuple[int, int]]:
    return [(key if type(key) is int else id(key), id(item)) for key, item, _ in inner]
