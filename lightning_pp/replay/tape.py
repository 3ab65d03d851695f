"""The record of a step, and finding a call in it.

tape     | segment of stage 0 (rank 0)     | segment of stage 1 (rank 1) | ...
segment  | entry | entry | entry | pending |
entry    the call's key, its encoded result, and what it changed in place
"""

from __future__ import annotations

import enum
from collections.abc import Container
from typing import Any, Final, NamedTuple

from torch import Tensor

Name = str | int
"""A torch function's name, or a block's index."""
Key = tuple[Any, ...]
"""A call's `Name`, then its arguments with each tensor replaced by its number. A plain tuple, to be quick."""

Encoded = bytes | tuple[Any, ...]
"""The bytes of `codec.encode` or, for something simple, a tuple of builtin values."""

BlockEffects = tuple[bytes, list[tuple[Encoded, Encoded | None]], Any]
"""Encoded by `block_effects.py`: further tensors, edits of containers, and the state of the host's generators."""

RETURN = "the step's end"
ABANDONED = "the step's failure"


class ResultKind(enum.IntEnum):
    """What an entry's payload is."""

    VALUE = 0  # The result itself: None, a number or a string.
    TENSOR = 1  # A `TensorSpec`.
    TENSORS = 2  # A `TensorSpec` or None for each item of a tuple.
    PICKLED = 3  # An `Encoded` value.
    UNAVAILABLE = 4  # Nothing, since the result cannot be sent.
    VIEWS = 5  # The number of the first of some views of a tensor that all ranks have. Each rank makes them itself.
    TRACED = 6  # Nothing. Each rank makes the call, and the entries that follow are those inside it.


class Write(NamedTuple):
    """A change to a tensor that is older than the step, or to a generator. Every rank repeats it.

    Attributes:
        argument: The index in the call's `tensors` or, for a generator, in its `objects`.
        numbers: If the tensor now has a gradient function: the numbers that it and its base get.
    """

    argument: int
    value: Tensor
    numbers: tuple[int, ...] = ()
    is_generator: bool = False


class Effects(NamedTuple):
    """`changed` are the numbers of the step's own tensors that a call changed in place."""

    changed: list[int]
    writes: list[Write]


class Entry(NamedTuple):
    """One call. With `sets_attributes`, its result is a block's output and the list of attributes that it set."""

    key: Key
    kind: ResultKind
    payload: Any = None
    effects: Effects | None = None
    sets_attributes: bool = False
    block_effects: BlockEffects | None = None


class Segment(NamedTuple):
    """What one stage adds to the tape.

    Attributes:
        rank: The pipeline rank that ran the stage.
        pending: The call at which it stopped, or None if the step ended.
        next_number: That of the next tensor to be made.
        withheld: The tensors that were alive at its end but not sent, and whether each requires a gradient.
        spoiled: The tensors whose copy missed an in-place change made through an alias.
        other_gradients: Whether a tensor that is no weight is to get a `.grad`.
        delivered: In the last segment, the values of the tensors that outlive the step.
    """

    rank: int
    entries: list[Entry]
    pending: Key | None
    next_number: int
    withheld: dict[int, bool]
    spoiled: list[int]
    other_gradients: bool
    delivered: dict[int, Tensor]


def uses_in(segment: Segment) -> set[tuple[str, int]]:
    """The blocks that a stage has called, as ("block", index), and the weights in its calls, as ("weight", index)."""
    keys: list[Any] = [entry.key for entry in segment.entries]
    found = {("block", key[0]) for key in keys if type(key[0]) is int}
    while keys:
        if len(key := keys.pop()) == 2 and key[0] == "weight" and type(key[1]) is int:
            found.add(key)
        keys += [part for part in key if type(part) is tuple]
    return found


class Pending(enum.Enum):
    PENDING = enum.auto()


PENDING: Final = Pending.PENDING
"""In place of an entry: the tape stops at this call, so it is this rank's turn to make it."""


class Tape:
    """The segments known to this rank, and how far it has replayed them.

    Attributes:
        last_rank: Once the step has ended, the rank on which it did.
    """

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.last_rank: int | None = None
        self._entries: list[Entry] = []  # Those of other ranks.
        self._cursor = 0

    @property
    def abandoned(self) -> bool:
        return self.last_rank is not None and [e.key for e in self.segments[-1].entries[-1:]] == [(ABANDONED,)]

    def extend(self, segment: Segment, *, replay: bool) -> None:
        self.segments.append(segment)
        self.last_rank = segment.rank if segment.pending is None else None
        if replay:
            self._entries += segment.entries

    def match(self, key: Key, known: Container[int]) -> Entry | Pending | None:
        """The entry of a call, or None if the recording rank did not make it.

        Calls that only the recording rank made, such as a logger's, are passed over, unless they changed an older
        tensor or one of the `known` numbers. That is safe because keys name their inputs: if the blocks and the step's
        result match, so did all their causes.
        """
        entries = self._entries
        for index in range(self._cursor, len(entries)):
            entry = entries[index]
            if entry.key == key:
                self._cursor = index + 1
                return entry
            is_block, effects = type(entry.key[0]) is int, entry.effects
            if is_block or (effects and (effects.writes or any(number in known for number in effects.changed))):
                return None
        if not self.segments or key != self.segments[-1].pending:
            return None
        self._cursor = len(entries)
        return PENDING

    def shorten(self) -> None:
        """Once nothing more will be replayed or sent. Each segment keeps its last entry, which says how it ended."""
        self.segments = [segment._replace(entries=segment.entries[-1:]) for segment in self.segments]
        self._entries, self._cursor = [], 0

    def has(self, key: Key) -> bool:
        return any(entry.key == key for entry in self._entries[self._cursor :])

    def expected(self) -> Key | None:
        if self._cursor < len(self._entries):
            return self._entries[self._cursor].key
        return self.segments[-1].pending if self.segments else None
