"""Undoing writes to tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from lightning_pp.replay.refs import is_here


class SavedTensor(NamedTuple):
    tensor: Tensor
    value: Tensor | None  # None if it was too large to be copied.
    version: int = 0
    name: str = ""

    def restore(self) -> bool:
        """Returns whether that was possible."""
        if self.value is None or self.value.shape != self.tensor.shape:
            return False
        self.tensor.data.copy_(self.value)
        return True


class Journal:
    """The values that tensors had before they were written."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def save(self, tensor: Tensor) -> None:
        if is_here(tensor):
            self._undo.append(SavedTensor(tensor.detach(), tensor.detach().clone()).restore)

    def save_binding(self, tensor: Tensor) -> None:
        """Before `tensor.data = ...`."""
        if is_here(tensor):
            self._undo.append(partial(setattr, tensor, "data", tensor.data))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
