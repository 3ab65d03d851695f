"""Noticing which of some containers have changed, in loops that run in C."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Collection, Container, Sequence
from itertools import chain, compress, count, repeat
from operator import is_, ne, not_
from typing import Any

LONG = 4096  # Items, beyond which a container is not compared item by item.

# Up to Python 3.12 a dict has a version, which every change renews (PEP 509). It follows the count of its items.
HAS_VERSIONS = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize > 2**32
_VERSION_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)

_flatten = chain.from_iterable


class Contents:
    """Of mappings and collections. Items are compared by identity, and of a long container perhaps only their number.

    Args:
        unkeyed: The indices of mappings whose keys need not be compared.
    """

    def __init__(self, containers: Sequence[Any], unkeyed: Container[int] = ()) -> None:
        self.containers = containers  # They must stay alive, since their memory is read.
        self._dicts: list[int] = []
        self._others: list[int] = []
        self._views: list[Collection[Any]] = []
        for index, container in enumerate(containers):
            if HAS_VERSIONS and isinstance(container, dict):
                self._dicts.append(index)
            else:
                self._views += (views := _views_of(container, keyed=index not in unkeyed))
                self._others += [index] * len(views)
        self._versions = [ctypes.c_uint64.from_address(id(containers[i]) + _VERSION_OFFSET) for i in self._dicts]
        self._seen = b"".join(self._versions)
        self._sized = [containers[index] for index in self._others]
        self._sizes, self._items = list(map(len, self._sized)), list(map(tuple, self._views))
        self._flat = list(_flatten(self._items))

    def changed(self) -> list[int]:
        """The indices of those that have changed since the last call. One may have been changed back."""
        found: list[int] = []
        if (versions := b"".join(self._versions)) != self._seen:
            found += compress(self._dicts, map(ne, memoryview(versions).cast("Q"), memoryview(self._seen).cast("Q")))
            self._seen = versions
        if not self._views:
            return found
        if (sizes := list(map(len, self._sized))) != self._sizes:
            found += [self._take(at) for at in compress(count(), map(ne, sizes, self._sizes))]
            self._sizes = sizes
        if not all(map(is_, _flatten(self._views), self._flat)):
            alike = map(all, map(map, repeat(is_), self._views, self._items))
            found += [self._take(at) for at in compress(count(), map(not_, alike))]
        return found and sorted(set(found))

    def _take(self, at: int) -> int:
        start, items = sum(map(len, self._items[:at])), tuple(self._views[at])
        self._flat[start : start + len(self._items[at])] = items
        self._items[at] = items
        return self._others[at]


def _views_of(container: Any, *, keyed: bool) -> list[Collection[Any]]:
    """Live ones. A subclass of dict may compute its items, so they are taken as they are stored."""
    if len(container) > LONG:
        return [()]
    if isinstance(container, dict):
        return [dict.values(container), *[dict.keys(container)] * keyed]
    return [container.values() if hasattr(container, "keys") else container]
