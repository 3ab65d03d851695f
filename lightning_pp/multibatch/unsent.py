"""What hooks change within a block's reach, and the mirror cannot send.

Only its owner runs an opaque block, with its own value of such a thing in every lane. If the block is traced instead,
the ranks compare its calls, and a value that differs between them is an error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_pp.microbatch.side_effects import Change, Snapshot
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.utils.python_state import ATOMS, Fields

Report = dict[int, list[str]]
"""For each block, the changes that it can see. Those that may differ between the ranks are described differently."""


class Unsent:
    """`blocks` are those that have to be traced."""

    def __init__(self, local: LocalModel) -> None:
        self.blocks: frozenset[int] = frozenset()
        self._local = local
        self._reach: list[set[int]] = []

    def forget(self) -> None:
        """Blocks may hold other objects by now."""
        self._reach = []

    def report(self, changes: Iterable[Change], snapshot: Snapshot) -> Report:
        found: Report = defaultdict(list)
        for change in changes:
            self._reach = self._reach or [_reach(snapshot.of(block)) for _, block in self._local.model_blocks.blocks]
            value = repr(change.new) if type(change.new) in ATOMS else f"that of rank {self._local.rank}"
            for block, containers in enumerate(self._reach):
                if _identify(change.location.container) in containers:
                    found[block].append(f"{change.name} = {value}")
        return {block: sorted(texts) for block, texts in found.items()}

    def take(self, reports: Sequence[Report]) -> None:
        """Every rank's, this one's included."""
        for report in reports:
            self.blocks |= {block for block in report if any(other.get(block) != report[block] for other in reports)}


def _reach(snapshot: Snapshot) -> set[int]:
    """If another container gets one of these numbers, a block is at worst traced without need."""
    locations = [at for at, _ in snapshot.mappings()] + [at for at, _ in snapshot.sequences()]
    return {_identify(location.container) for location in locations}


def _identify(container: Any) -> int:
    return id(container.owner if isinstance(container, Fields) else container)
