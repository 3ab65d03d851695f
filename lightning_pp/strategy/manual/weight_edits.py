"""Weights that manual steps change in place, where every rank runs the steps of all.

Under DDP each rank changes its own copy. Here the steps take turns between two meetings. So each finds the weights as
they were before the first turn, and what it leaves is put aside. If all have left the same, that stays.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_pp.multibatch.lane import refuse
from lightning_pp.replay.refs import is_here
from lightning_pp.utils.torch_compat import is_alias, set_version, version_of


class _State(NamedTuple):
    """`values` are those in the weight's first memory. It lies in `data`, which `weight.data = ...` makes another."""

    values: Tensor
    data: Tensor
    version: int


class _Edited:
    """Made before a weight's first change."""

    def __init__(self, weight: Tensor, name: str) -> None:
        self.name, self._weight, self._memory = name, weight, weight.data
        self.before = self.after = self.save()

    def save(self) -> _State:
        return _State(self._memory.clone(), self._weight.data, version_of(self._weight))

    def put(self, state: _State) -> None:
        """The version too, since a step's graph may have saved the weight after its change."""
        if not is_alias(self._weight, state.data):
            self._weight.data = state.data
        self._memory.copy_(state.values)
        set_version(self._weight, state.version)

    def are_same(self, first: _State, second: _State) -> bool:
        one, other = (state.values if is_alias(state.data, self._memory) else state.data for state in (first, second))
        return torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


class WeightEdits:
    def __init__(self) -> None:
        self._edited: dict[int, _Edited] = {}
        self._is_first = True

    def note(self, weight: Tensor, name: str) -> None:
        """Before a step changes it."""
        if id(weight) not in self._edited and is_here(weight):
            self._edited[id(weight)] = _Edited(weight, name)

    def undo(self) -> None:
        while self._edited:
            edited = self._edited.popitem()[1]
            edited.put(edited.before)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        yield
        for edited in self._edited.values():
            if self._is_first:
                edited.after = edited.save()
            elif not edited.are_same(edited.after, edited.save()):
                refuse(
                    f"their steps change {edited.name} differently, and there is only one of it",
                    "Make it a buffer, if it depends on the batch",
                )
            edited.put(edited.before)
        self._is_first = False

    def keep(self) -> None:
        """After all turns."""
        edits, self._edited, self._is_first = self._edited, {}, True
        for edited in edits.values():
            edited.put(edited.after)
