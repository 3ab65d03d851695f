"""Each rank's lists, deques and sets of plain values, on all ranks of its pipeline. Only changed items are sent."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.utils.python_state import SMALL, refill

Place = tuple[str, int]
"""A container: its name, and how many before it have the same."""
Edits = dict[Place, tuple[int, dict[int, Any]] | None]
"""A container's length and its new items by position. With None, each rank uses its own."""


class Sequences:
    """One of more than `SMALL` items is sent once it has changed."""

    def __init__(self, rank: int, size: int, is_plain: Callable[[Any], bool]) -> None:
        self._rank, self._is_plain = rank, is_plain
        self._items: list[dict[Place, list[Any]]] = [{} for _ in range(size)]
        self._read: dict[Place, tuple[Any, list[Any]]] = {}  # The container, and its items when last read.
        self._varying: set[Place] = set()

    def changes(self, snapshot: Snapshot) -> Edits:
        """What the other ranks do not know yet. The snapshot must be fresh."""
        before, self._read, counts, edits = self._read, {}, Counter[str](), Edits()
        for location, items in snapshot.sequences():
            if location.owned:
                place = location.name, counts[location.name]
                counts[location.name] += 1
                self._read[place] = location.container, items
                if items is not (old := before.get(place, (None, None))[1]):
                    edits[place] = self._edit(place, items, old)
        edits.update(dict.fromkeys(before.keys() - self._read.keys()))
        _apply(edits, self._items[self._rank])
        return edits

    def _edit(self, place: Place, items: list[Any], old: list[Any] | None) -> tuple[int, dict[int, Any]] | None:
        sent = self._items[self._rank].get(place)
        if sent is None and len(items) > SMALL and (old is None or _is_identical(items, old)):
            return None
        sent, new = sent or [], {}
        replaced = itertools.compress(itertools.count(), map(operator.is_not, items, sent))
        for index in itertools.chain(replaced, range(len(sent), len(items))):
            if not self._is_plain(item := items[index]):
                return None
            new[index] = item
        return len(items), new

    def take(self, edits: list[Edits]) -> None:
        """Every rank's, this one's included."""
        for rank, each in enumerate(edits):
            if rank != self._rank:
                _apply(each, self._items[rank])
        for place in {place for each in edits for place in each} - self._varying:
            if any(lists.get(place) != self._items[0].get(place) for lists in self._items):
                self._varying.add(place)

    def sent(self) -> set[int]:
        """The `id`s of the containers that all ranks have this rank's items of."""
        return {id(container) for place, (container, _) in self._read.items() if place in self._items[self._rank]}

    def overlay(self, rank: int) -> Iterator[Callable[[], object]]:
        """The changes that turn this rank's containers into another's."""
        for place in self._varying & self._read.keys() & self._items[rank].keys():
            yield partial(refill, self._read[place][0], self._items[rank][place])


def _apply(edits: Edits, lists: dict[Place, list[Any]]) -> None:
    for place, edit in edits.items():
        if edit is None:
            lists.pop(place, None)
            continue
        items, (length, new) = lists.setdefault(place, []), edit
        items[length:] = [None] * (length - len(items))
        for index, item in new.items():
            items[index] = item


def _is_identical(items: list[Any], old: list[Any]) -> bool:
    return len(items) == len(old) and all(map(operator.is_, items, old))
