"""The record of a step, and finding a call in it."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from torch import Tensor

Key = tuple[Any, ...]
"""A call's name, then its arguments with each tensor replaced by its slot number. A block's name is its index."""

Entry = tuple[Key, Any, Any]
"""A call's key, its encoded result, and None or its `Effects`."""

Effects = tuple[list[int], list[tuple[Any, ...]]]
"""The slots that a call changed in place, and the older tensors and generators that it changed. Each of the latter is
its position among the arguments, the position of its new value in the segment's tensors, and any slot numbers that it
and its base get because they now have a gradient."""

PENDING: Any = object()
RETURN = "the step's end"
ABANDONED = "the step's failure"


class Segment(NamedTuple):
    """What one stage adds to the tape.

    Attributes:
        rank: The pipeline rank that ran the stage.
        entries: Its calls.
        pending: The call at which it stopped, or None if the step ended.
        counter: The next slot number.
        withheld: The slots that were alive at the cut but not sent, and whether each requires a gradient.
        spoiled: The slots whose copy missed an in-place change made through an alias.
        delivered: For the last segment, each slot that outlives the step and the position of its value in `tensors`.
        tensors: The values that `entries` and `delivered` refer to.
    """

    rank: int
    entries: list[Entry]
    pending: Key | None
    counter: int
    withheld: list[tuple[int, bool]]
    spoiled: list[int]
    delivered: list[tuple[int, int]]
    tensors: list[Tensor]


class Tape:
    """The segments known to this rank, and how far it has replayed them."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.pending: Key | None = None
        self._entries: list[Entry] = []
        self._cursor = 0

    @property
    def complete(self) -> bool:
        return bool(self.segments) and self.segments[-1].pending is None

    @property
    def abandoned(self) -> bool:
        return self.complete and [entry[0] for entry in self.segments[-1].entries[-1:]] == [(ABANDONED,)]

    def extend(self, segment: Segment, *, replay: bool) -> None:
        self.segments.append(segment)
        self.pending = segment.pending
        if not replay:
            return
        if not segment.tensors:
            self._entries += segment.entries
            return
        for key, result, effects in segment.entries:
            if effects is not None:
                effects = effects[0], [(at, segment.tensors[index], *rest) for at, index, *rest in effects[1]]
            self._entries.append((key, result, effects))

    def match(self, key: Key, known: Container[int]) -> Any:
        """The entry of a call, `PENDING` if the tape stops at it, or None if the recording rank did not make it.

        Calls that only the recording rank made, such as a logger's, are passed over, unless they changed an older
        tensor or one of the `known` slots. That is safe because keys name their inputs: if the blocks and the step's
        result match, so did all their causes.
        """
        entries = self._entries
        for index in range(self._cursor, len(entries)):
            entry = entries[index]
            if entry[0] == key:
                self._cursor = index + 1
                return entry
            effects = entry[2]
            if type(entry[0][0]) is int or (effects and (effects[1] or any(ref in known for ref in effects[0]))):
                return None
        if key != self.pending:
            return None
        self._cursor = len(entries)
        return PENDING

    def has(self, key: Key) -> bool:
        return any(entry[0] == key for entry in self._entries[self._cursor :])

    def expected(self) -> Key | None:
        return self._entries[self._cursor][0] if self._cursor < len(self._entries) else self.pending


def pack_segments(segments: list[Segment], tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    """Make plain values of segments, appending their tensors to `tensors`."""
    packed = []
    for segment in segments:
        packed.append((*segment[:-1], len(tensors), len(segment.tensors)))
        tensors += segment.tensors
    return packed


def unpack_segment(packed: tuple[Any, ...], tensors: list[Tensor]) -> Segment:
    *fields, start, count = packed
    return Segment._make([*fields, tensors[start : start + count]])
