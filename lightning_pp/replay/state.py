"""The Python state that a block can reach, and what a stretch of the step has changed in it.

It copies no tensor. Modules' own attributes are not compared: `attributes.py` sees those being set.
"""

from __future__ import annotations

import enum
import functools
import io
import itertools
import operator
import random
import types
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_pp.replay.scopes import CALLABLES, Scopes, is_ours
from lightning_pp.tensors.storageless import StoragelessTensor
from lightning_pp.utils.contents import LONG
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.python_state import (
    ATOMS,
    FOLLOWED,
    FOREIGN,
    Fields,
    accessors,
    equal_states,
    is_same,
    put,
)
from lightning_pp.utils.torch_compat import BUFFERS, version_of
from lightning_pp.utils.trees import Path

_cached: Callable[[Callable[[Any], Any]], Callable[[Any], Any]] = functools.lru_cache(maxsize=4096)
_DEPTH = 5
_HOST_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_TORCH_FIELDS = frozenset(vars(nn.Module())) - {BUFFERS}
_UNFOLLOWED = (*FOREIGN, "lightning.", "lightning_fabric", "pytorch_lightning", "torch.")


class _Kind(enum.Enum):
    LEAF = enum.auto()
    TENSOR = enum.auto()
    MODULE = enum.auto()
    MAPPING = enum.auto()
    COLLECTION = enum.auto()
    TUPLE = enum.auto()
    OBJECT = enum.auto()
    FUNCTION = enum.auto()
    ITERATOR = enum.auto()
    NATIVE = enum.auto()  # A generator or an array.
    BUFFERS = enum.auto()  # A module's table of them.


_LEAF, _TENSOR, _MODULE, _MAPPING, _COLLECTION, _TUPLE, _OBJECT, _FUNCTION, _ITERATOR, _NATIVE, _BUFFERS = _Kind
_KINDS: tuple[tuple[Any, _Kind], ...] = (
    ((*ATOMS, type, types.ModuleType, enum.Enum, io.IOBase), _LEAF),
    (Tensor, _TENSOR),
    (nn.Module, _MODULE),
    ((dict, Fields), _MAPPING),
    ((list, deque, set), _COLLECTION),
    (tuple, _TUPLE),
    (CALLABLES, _FUNCTION),
    ((*_HOST_GENERATORS, np.ndarray, torch.Generator), _NATIVE),
)


@_cached
def _kind_of(cls: Any) -> _Kind:
    if issubclass(cls, dict) and cls.__module__.startswith(FOREIGN):  # Reading one of ours may be a collective.
        return _LEAF
    for classes, kind in _KINDS:
        if issubclass(cls, classes):
            return kind
    has_fields = cls.__dictoffset__ or _slots_of(cls)
    if issubclass(cls, Iterator) and (not has_fields or cls.__module__.startswith(_UNFOLLOWED)):
        return _ITERATOR
    return _OBJECT if has_fields and not str(cls.__module__).startswith(_UNFOLLOWED) else _LEAF


@_cached
def _is_hidden_iterator(cls: Any) -> bool:
    return _kind_of(cls) is _ITERATOR


@_cached
def _slots_of(cls: Any) -> list[str]:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


class Edit(enum.IntEnum):
    """How a container has changed."""

    ITEM = 0  # `key` now has the `value`.
    REMOVAL = 1  # `key` has gone.
    GROWTH = 2  # `value` lists what was appended or added.
    TAIL = 3  # `value` lists all that follows the first `key` items.
    NATIVE = 4  # `value` is the state of a generator or an array.


_ITEM, _REMOVAL, _GROWTH, _TAIL, _NATIVE_STATE = Edit


class Change(NamedTuple):
    path: Path
    container: Any
    edit: Edit
    key: Any = None
    value: Any = MISSING
    old: Any = MISSING

    @property
    def overwrites(self) -> bool:
        """Filling a cache or a log does not. Those come out the same whichever micro-batch is first."""
        return self.edit is not _GROWTH and (self.edit is not _ITEM or self.old is not MISSING)


class HeldTensor(NamedTuple):
    """The last key of its `path` is that in its `container`."""

    path: Path
    container: Any
    tensor: Tensor
    version: int


class HeldIterator(NamedTuple):
    """`path` leads to the mapping in which it is, under `key`. `identity` is its `id` when it was found."""

    path: Path
    container: Any
    key: Any
    identity: int


Place = tuple[Path, Any, Any]
"""A container, a generator or an array: its path, itself, and what it held."""


class Node:
    """One thing that can be reached, as it was when `read` was last called.

    Attributes:
        container: Through which it is entered, such as an object's `__dict__`.
        place: None if it cannot change, or is a module.
        tensors: Those among its items, with their keys.
        inner: Its other items that have something inside, with their keys and kinds.
    """

    __slots__ = ("container", "depth", "inner", "kind", "path", "place", "tensors", "value")

    def __init__(self, path: Path, value: Any, kind: _Kind, depth: int) -> None:
        self.path, self.value, self.kind, self.depth = path, value, kind, depth

    def read(self, scopes: Scopes) -> None:
        kind, container, place = self.kind, self.value, None
        items: Any = ()
        if kind is _MODULE:
            container = vars(container)
            items = [item for item in container.items() if item[0] not in _TORCH_FIELDS]
        elif kind is _NATIVE:
            place = (self.path, container, access[0]()) if (access := accessors(container)) else None
        elif kind is _FUNCTION:
            items = (container := scopes.of_function(container)).items()
        elif kind is _TUPLE:
            items = enumerate(container[:FOLLOWED])
        elif kind is _BUFFERS:
            items = container.items()
        elif kind is not _ITERATOR:
            container = _fields_of(container) if kind is _OBJECT else container
            place = self.path, container, (before := _copy(container))
            if type(before) is not int and not isinstance(container, set):
                items = itertools.islice(before.items() if type(before) is dict else enumerate(before), FOLLOWED)
        self.container, self.place = container, place
        self.tensors: list[tuple[Any, Tensor]] = []
        self.inner: list[tuple[Any, Any, _Kind]] = []
        for key, item in items:
            if type(item) in ATOMS or (inner := _kind_of(type(item))) is _LEAF:
                continue
            if inner is _TENSOR:
                self.tensors.append((key, item))
            elif kind is _MODULE and key == BUFFERS:
                self.inner.append((key, item, _BUFFERS))
            elif self.depth and not (inner is _FUNCTION and is_ours(item)):
                self.inner.append((key, item, inner))
        if kind is _FUNCTION and not self.tensors and not self.inner:
            self.container = {}  # A weak reference's referent that is not followed is not kept alive.

    @property
    def is_mutable(self) -> bool:
        """Whether all that `read` depends on is in its `container`, and may change. A native state is not."""
        return self.kind not in (_FUNCTION, _TUPLE, _ITERATOR, _NATIVE)

    @property
    def holds_settings(self) -> bool:
        """Whether it is a mapping in which a step may keep settings of its own, or one of the host's generators."""
        if self.place is None or self.kind is _NATIVE:
            return self.place is not None and isinstance(self.container, _HOST_GENERATORS)
        return type(before := self.place[2]) is dict and len(before) <= FOLLOWED

    def held_iterators(self) -> list[HeldIterator]:
        """Those in attributes, dicts and globals whose state is hidden, as a generator's or a loader's is."""
        if self.kind not in (_MODULE, _MAPPING, _OBJECT) or self.is_long:
            return []
        if not any(map(_is_hidden_iterator, map(type, self.container.values()))):
            return []
        items = self.container.items()
        return [HeldIterator(self.path, self.container, k, id(v)) for k, v in items if _is_hidden_iterator(type(v))]

    @property
    def is_long(self) -> bool:
        return self.place is not None and type(self.place[2]) is int

    @property
    def is_native(self) -> bool:
        return self.kind is _NATIVE


def walk(roots: Mapping[Any, Any], scopes: Scopes) -> list[Node]:
    """All that can be reached from `roots`. Each thing comes once, with a path of keys that begins with a root's."""
    nodes: list[Node] = []
    seen = {id(root) for root in roots.values()}
    for key, root in roots.items():
        _enter(Node((key,), root, _kind_of(type(root)), _DEPTH), scopes, seen, nodes)
    return nodes


def nodes_of(places: list[tuple[Path, Any]], scopes: Scopes) -> list[Node]:
    """These places alone, without what is inside them."""
    nodes = [Node(path, container, _kind_of(type(container)), 0) for path, container in places]
    for node in nodes:
        node.read(scopes)
    return nodes


def _enter(node: Node, scopes: Scopes, seen: set[int], nodes: list[Node]) -> None:
    node.read(scopes)
    nodes.append(node)
    for key, item, kind in node.inner:
        if id(item) not in seen:
            seen.add(id(item))
            _enter(Node((*node.path, key), item, kind, node.depth - 1), scopes, seen, nodes)


class State:
    """What can be reached from some `roots` now.

    Attributes:
        iterators: Those whose state cannot be seen.
    """

    def __init__(self, roots: Mapping[Any, Any], scopes: Scopes) -> None:
        nodes = walk(roots, scopes)
        self.places = [node.place for node in nodes if node.place]
        self.iterators = [(node.path, node.value) for node in nodes if node.kind is _ITERATOR]
        self.tensors = [
            HeldTensor((*node.path, key), node.container, tensor, version_of(tensor))
            for node in nodes
            for key, tensor in node.tensors
            if not isinstance(tensor, StoragelessTensor) and not tensor.is_inference()
        ]

    def changes(self) -> list[Change]:
        return [change for place in self.places for change in differences(*place)]


def _fields_of(value: Any) -> Any:
    """The container through which an object or a module is entered."""
    slots = _slots_of(type(value))
    return Fields(value, slots) if slots else object.__getattribute__(value, "__dict__")


def _copy(container: Any) -> Any:
    """For a long one, its length."""
    if len(container) > LONG and type(container) is not Fields:
        return len(container)
    if isinstance(container, dict):  # A subclass may compute its items, so they are taken as they are stored.
        return container.copy() if type(container) is dict else dict(dict.items(container))
    return dict(zip(container, container.values(), strict=True)) if type(container) is Fields else list(container)


def note_place(path: Path, container: Any) -> Place:
    """A place as it is now, for `differences`."""
    return path, container, access[0]() if (access := accessors(container)) else _copy(container)


def differences(path: Path, container: Any, before: Any) -> Iterator[Change]:
    if (kind := _kind_of(type(container))) is _NATIVE:
        if (access := accessors(container)) and not equal_states(now := access[0](), before):
            yield Change(path, container, _NATIVE_STATE, value=now)
    elif type(before) is int:
        if kind is _MAPPING:
            for key, value in itertools.islice(reversed(container.items()), max(len(container) - before, 0)):
                yield Change(path, container, _ITEM, key, value)
        elif len(container) > before and isinstance(container, list):
            yield Change(path, container, _GROWTH, value=container[before:])
    elif kind is _MAPPING:
        now = _copy(container) if type(container) is Fields else container
        if dict.keys(now) != before.keys() or not all(map(operator.is_, dict.values(now), before.values())):
            for key in {**before, **dict.fromkeys(dict.keys(now))}:
                old, new = before.get(key, MISSING), dict.get(now, key, MISSING)
                if old is not new and not is_same(old, new):
                    yield Change(path, container, _REMOVAL if new is MISSING else _ITEM, key, new, old)
    elif len(container) != len(before) or not all(map(operator.is_, container, before)):
        if isinstance(container, set) and container.issuperset(before):
            yield Change(path, container, _GROWTH, value=list(container.difference(before)))
            return
        pairs = () if isinstance(container, set) else map(is_same, before, container)
        kept = sum(itertools.takewhile(bool, pairs))
        if kept < max(len(before), len(container)):
            yield Change(path, container, _GROWTH if kept == len(before) else _TAIL, kept, [*container][kept:])


def follow(roots: Mapping[Any, Any], path: Path, scopes: Scopes) -> Any:
    """The place or the tensor that has this path here, or `MISSING`."""
    value: Any = roots
    try:
        for key in path:
            kind = _kind_of(type(value := value[key]))
            if kind is _MODULE or kind is _OBJECT:
                value = _fields_of(value)
            elif kind is _FUNCTION:
                value = scopes.of_function(value)
    except (LookupError, TypeError):
        return MISSING
    return value


def takes(container: Any, edit: Edit) -> bool:
    """Whether it is a place in which such a change can be made."""
    kind = _NATIVE if edit is _NATIVE_STATE else _MAPPING if edit in (_ITEM, _REMOVAL) else _COLLECTION
    return _kind_of(type(container)) is kind


def repeat(container: Any, edit: Edit, key: Any, value: Any) -> None:
    """Make a change that was made on another rank, or once before."""
    if edit is _NATIVE_STATE:
        if access := accessors(container):
            access[1](value)
    elif edit in (_ITEM, _REMOVAL):
        put(container, key, value if edit is _ITEM else MISSING)
    else:
        while edit is _TAIL and len(container) > key:
            container.pop()
        (container.update if isinstance(container, set) else container.extend)(value)


def restore(path: Path, container: Any, before: Any) -> None:
    """Put back what a place held. A long one only loses what it has gained."""
    for change in list(differences(path, container, before)):
        if change.edit is _NATIVE_STATE:
            repeat(container, _NATIVE_STATE, None, before)
        elif change.edit in (_ITEM, _REMOVAL):
            put(container, change.key, change.old)
        else:
            repeat(container, _TAIL, *((before, []) if type(before) is int else (0, before)))


def identity(container: Any) -> int:
    """Equal for all ways to one place."""
    return id(container.owner if type(container) is Fields else container)


def part_of(container: Any, key: Any) -> Hashable:
    """The smallest part of a place that a block is known to use. Code names the globals that it uses, but no items."""
    return "place", identity(container), key if type(container) is Fields else None


def parts_of(container: Any) -> list[Hashable]:
    return [part_of(container, key) for key in (container if type(container) is Fields else [None])]
