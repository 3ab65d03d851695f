"""Seeing where a step advances the iterators that the model holds. Their state cannot be compared."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from lightning_pp.replay.state import HeldIterator


class _Counted:
    __slots__ = ("_inner", "_note")

    def __init__(self, inner: Iterator[Any], note: Callable[[], None]) -> None:
        self._inner, self._note = inner, note

    def __iter__(self) -> _Counted:
        return self

    def __next__(self) -> Any:
        self._note()
        return next(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


@contextlib.contextmanager
def watching(held: Sequence[HeldIterator], note: Callable[[HeldIterator], None]) -> Iterator[None]:
    """Around a stretch of a step. It may keep what it has found in the iterator's place, and that goes on counting."""
    standing = []
    for each in held:
        if isinstance(found := each.container.get(each.key), Iterator):
            each.container[each.key] = counted = _Counted(found, partial(note, each))
            standing.append((each, counted, found))
    try:
        yield
    finally:
        for each, counted, found in standing:
            if each.container.get(each.key) is counted:
                each.container[each.key] = found
