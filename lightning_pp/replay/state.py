"""The Python state that a block can reach, and what a stretch of the step has changed in it.

This runs around every call of an opaque block, so it copies no tensor. Modules' own attributes are not compared:
`attributes.py` sees those being set.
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

from lightning_pp.replay.refs import is_here
from lightning_pp.replay.scopes import Scopes
from lightning_pp.tensors.storageless import StoragelessTensor
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.python_state import (
    ATOMS,
    FOLLOWED,
    FOREIGN,
    LONG,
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


_LEAF, _TENSOR, _MODULE, _MAPPING, _COLLECTION, _TUPLE, _OBJECT, _FUNCTION, _ITERATOR, _NATIVE = _Kind
_KINDS: tuple[tuple[Any, _Kind], ...] = (
    ((*ATOMS, type, types.ModuleType, enum.Enum, io.IOBase), _LEAF),
    (Tensor, _TENSOR),
    (nn.Module, _MODULE),
    ((dict, Fields), _MAPPING),
    ((list, deque, set), _COLLECTION),
    (tuple, _TUPLE),
    (types.FunctionType, _FUNCTION),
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
    if not has_fields and issubclass(cls, Iterator):
        return _ITERATOR
    return _OBJECT if has_fields and not str(cls.__module__).startswith(_UNFOLLOWED) else _LEAF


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
        return self.edit is not Edit.GROWTH and (self.edit is not Edit.ITEM or self.old is not MISSING)


class HeldTensor(NamedTuple):
    """The last key of its `path` is that in its `container`."""

    path: Path
    container: Any
    tensor: Tensor
    version: int


class State:
    """What can be reached from some `roots`. Each thing is known by its path of keys, which begins with a root's.

    Attributes:
        places: The containers, generators and arrays, each with its path and with what it held.
        iterators: Those whose state cannot be seen.
    """

    def __init__(self, roots: Mapping[Any, Any], scopes: Scopes) -> None:
        self.places: list[tuple[Path, Any, Any]] = []
        self.tensors: list[HeldTensor] = []
        self.iterators: list[tuple[Path, Any]] = []
        self._scopes, self._seen = scopes, {id(root) for root in roots.values()}
        for key, root in roots.items():
            self._enter((key,), root, _kind_of(type(root)), _DEPTH)

    def _enter(self, path: Path, value: Any, kind: _Kind, depth: int) -> None:
        items: Any
        if kind is _MODULE:
            items = [item for item in vars(value).items() if item[0] not in _TORCH_FIELDS and item[1] is not None]
            value = vars(value)
        elif kind is _NATIVE:
            if access := accessors(value):
                self.places.append((path, value, access[0]()))
            return
        elif kind is _ITERATOR:
            self.iterators.append((path, value))
            return
        elif kind is _FUNCTION:
            items = (value := self._scopes.of_function(value)).items()
        elif kind is _TUPLE:
            items = enumerate(value[:FOLLOWED])
        else:
            value = _fields_of(value) if kind is _OBJECT else value
            self.places.append((path, value, before := _copy(value)))
            if type(before) is int or isinstance(value, set):
                return
            items = itertools.islice(before.items() if type(before) is dict else enumerate(before), FOLLOWED)
        for key, item in items:
            if kind is _MODULE and key == BUFFERS:
                self._enter_buffers((*path, key), item)
                continue
            if type(item) in ATOMS or (inner := _kind_of(type(item))) is _LEAF or id(item) in self._seen:
                continue
            if inner is _TENSOR:
                if not isinstance(item, StoragelessTensor) and not item.is_inference():
                    self.tensors.append(HeldTensor((*path, key), value, item, version_of(item)))
            elif depth:
                self._seen.add(id(item))
                self._enter((*path, key), item, inner, depth - 1)

    def _enter_buffers(self, path: Path, buffers: Any) -> None:
        for name, buffer in buffers.items():
            if buffer is not None and is_here(buffer) and not buffer.is_inference():
                self.tensors.append(HeldTensor((*path, name), buffers, buffer, version_of(buffer)))

    def mappings(self) -> list[tuple[Path, Any]]:
        """The places in which a step may keep settings of its own."""
        return [
            (path, place)
            for path, place, before in self.places
            if type(before) is dict and _kind_of(type(place)) is _MAPPING and len(before) <= FOLLOWED
        ]

    def generators(self) -> list[tuple[Path, Any]]:
        return [(path, place) for path, place, _ in self.places if isinstance(place, _HOST_GENERATORS)]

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
    return {name: container[name] for name in container} if type(container) is Fields else list(container)


def note_place(path: Path, container: Any) -> tuple[Path, Any, Any]:
    """A place as it is now, for `differences`."""
    return path, container, access[0]() if (access := accessors(container)) else _copy(container)


def differences(path: Path, container: Any, before: Any) -> Iterator[Change]:
    if (kind := _kind_of(type(container))) is _NATIVE:
        if (access := accessors(container)) and not equal_states(now := access[0](), before):
            yield Change(path, container, Edit.NATIVE, value=now)
    elif type(before) is int:
        if kind is _MAPPING:
            for key, value in itertools.islice(reversed(container.items()), max(len(container) - before, 0)):
                yield Change(path, container, Edit.ITEM, key, value)
        elif len(container) > before and isinstance(container, list):
            yield Change(path, container, Edit.GROWTH, value=container[before:])
    elif kind is _MAPPING:
        now = _copy(container) if type(container) is Fields else container
        if len(now) != len(before) or not all(map(operator.is_, dict.values(now), before.values())):
            for key in {**before, **dict.fromkeys(dict.keys(now))}:
                if not is_same(old := before.get(key, MISSING), new := dict.get(now, key, MISSING)):
                    yield Change(path, container, Edit.REMOVAL if new is MISSING else Edit.ITEM, key, new, old)
    elif len(container) != len(before) or not all(map(operator.is_, container, before)):
        if isinstance(container, set) and container.issuperset(before):
            yield Change(path, container, Edit.GROWTH, value=list(container.difference(before)))
            return
        pairs = () if isinstance(container, set) else map(is_same, before, container)
        kept = sum(itertools.takewhile(bool, pairs))
        if kept < max(len(before), len(container)):
            yield Change(path, container, Edit.GROWTH if kept == len(before) else Edit.TAIL, kept, [*container][kept:])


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
    kind = _NATIVE if edit is Edit.NATIVE else _MAPPING if edit in (Edit.ITEM, Edit.REMOVAL) else _COLLECTION
    return _kind_of(type(container)) is kind


def repeat(container: Any, edit: Edit, key: Any, value: Any) -> None:
    """Make a change that was made on another rank, or once before."""
    if edit is Edit.NATIVE:
        if access := accessors(container):
            access[1](value)
    elif edit in (Edit.ITEM, Edit.REMOVAL):
        put(container, key, value if edit is Edit.ITEM else MISSING)
    else:
        while edit is Edit.TAIL and len(container) > key:
            container.pop()
        (container.update if isinstance(container, set) else container.extend)(value)


def restore(path: Path, container: Any, before: Any) -> None:
    """Put back what a place held. A long one only loses what it has gained."""
    for change in list(differences(path, container, before)):
        if change.edit is Edit.NATIVE:
            repeat(container, Edit.NATIVE, None, before)
        elif change.edit in (Edit.ITEM, Edit.REMOVAL):
            put(container, change.key, change.old)
        else:
            repeat(container, Edit.TAIL, *((before, []) if type(before) is int else (0, before)))


def identity(container: Any) -> int:
    """Equal for all ways to one place."""
    return id(container.owner if type(container) is Fields else container)


def part_of(container: Any, key: Any) -> Hashable:
    """The smallest part of a place that a block is known to use. Code names the globals that it uses, but no items."""
    return "place", identity(container), key if type(container) is Fields else None


def parts_of(container: Any) -> list[Hashable]:
    return [part_of(container, key) for key in (container if type(container) is Fields else [None])]
