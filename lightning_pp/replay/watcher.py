"""Whoever follows a step from outside the relay."""

from __future__ import annotations

from typing import Any, Protocol


class Watcher(Protocol):
    """Sees each call of a step before the relay does, and may give it another function of the same arguments."""

    computes: bool
    hidden: int
    tolerant: bool
    forfeits: bool

    def call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Any) -> Any: ...
    def function(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Any) -> Any: ...
    def block(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any], proceed: Any) -> Any: ...
    def fail(self, error: Exception) -> None: ...
