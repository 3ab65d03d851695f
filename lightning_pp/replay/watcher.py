"""Whoever follows a step from outside this package."""

from __future__ import annotations

from typing import Any, Protocol

from torch import Tensor


class Watcher(Protocol):
    """Sees each call of a step before its recorder does, and may give it another function of the same arguments."""

    computes: bool
    hidden: int
    tolerant: bool
    forfeits: bool
    in_metric: bool
    may_run_again: bool

    def call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Any) -> Any: ...
    def function(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Any) -> Any: ...
    def block(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Any) -> Any: ...
    def left_behind(self, tensors: list[Tensor]) -> None:
        """An opaque block has made or changed these, besides its output."""

    def fail(self, error: Exception | None) -> None:
        """The step has raised `error`, or with None has failed on another rank."""
