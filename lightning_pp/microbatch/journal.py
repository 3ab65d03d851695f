"""Undoing writes to tensors."""

from __future__ import annotations

from torch import Tensor

from lightning_pp.replay.refs import RemoteTensor
from lightning_pp.tensors.placeholder import is_placeholder


def is_here(tensor: Tensor) -> bool:
    return type(tensor) is not RemoteTensor and not is_placeholder(tensor)


class Journal:
    """The values that tensors had before they were written."""

    def __init__(self) -> None:
        self._entries: list[tuple[Tensor, Tensor, bool]] = []

    def save(self, tensor: Tensor) -> None:
        if is_here(tensor):
            self._entries.append((tensor.detach(), tensor.detach().clone(), False))

    def save_binding(self, tensor: Tensor) -> None:
        """Before `tensor.data = ...`."""
        if is_here(tensor):
            self._entries.append((tensor, tensor.data, True))

    def undo(self) -> None:
        while self._entries:
            tensor, value, binding = self._entries.pop()
            if binding:
                tensor.data = value
            elif tensor.shape == value.shape:
                tensor.data.copy_(value)
