"""The Python state that the whole model reaches, which outlasts a step and so is shared by micro-batches."""

from __future__ import annotations

from typing import Any

from lightning_pp.replay.scopes import Scopes
from lightning_pp.replay.state import HeldIterator, Node, identity, nodes_of
from lightning_pp.replay.tracking import Places, TrackedState
from lightning_pp.utils.trees import Path


class LastingState:
    """As it was at the last `refresh`.

    Attributes:
        places: By their identities.
        settings: Those in which a step may keep settings of its own, and the host's generators.
        watched: Follows the `settings`.
    """

    def __init__(self, roots: dict[Any, Any], scopes: Scopes) -> None:
        self.whole, self._scopes = TrackedState(roots, scopes), scopes
        self._take_up()

    def _take_up(self) -> None:
        nodes = self.whole.nodes
        self.places = Places({identity(node.container): node.container for node in nodes if node.place})
        self._settings = {node for node in nodes if node.holds_settings}
        self.settings: list[tuple[Path, Any]] = [(n.path, n.container) for n in nodes if n in self._settings]
        self.watched = TrackedState(self.settings, self._scopes, nodes_of)
        self._iterators: dict[Node, list[HeldIterator]] = {n: held for n in nodes if (held := n.held_iterators())}

    def refresh(self) -> None:
        changed = self.whole.refresh()
        if changed is self.whole.nodes or any(node.holds_settings != (node in self._settings) for node in changed):
            self._take_up()
        else:
            self._iterators.update({node: node.held_iterators() for node in changed})

    def iterators(self) -> list[HeldIterator]:
        return [held for found in self._iterators.values() for held in found]
