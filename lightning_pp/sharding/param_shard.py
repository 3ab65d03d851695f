"""The layout-free view of a rank's optimizer state, through which checkpoints read and write it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class ParamShard:
    """Elements ``start:stop`` of the flattened parameter ``name``, which this rank updates.

    With ``whole``, ``master`` has the parameter's shape and ``state`` is whatever the optimizer keeps for it.
    Otherwise ``master`` is one-dimensional, and so is every elementwise tensor in ``state``; the other values in
    ``state`` (such as ``step``) are the same for all pieces of the parameter. The tensors are live, not copies.
    """

    name: str
    start: int
    stop: int
    whole: bool
    master: Tensor
    state: dict[str, Any]


StateReader = Callable[[ParamShard], dict[str, Any]]
"""Gives the saved optimizer state of a piece, shaped as ``ParamShard.state`` is; empty if none was saved."""
