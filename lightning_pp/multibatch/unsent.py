"""What a block can reach, the mirror cannot send, and may differ between the ranks.

Only its owner runs an opaque block, with its own value of such a thing in every lane. If the block is traced instead,
the ranks compare its calls and what those read, and a value that differs between them is an error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from lightning_pp.microbatch.side_effects import Change, Snapshot
from lightning_pp.multibatch.lane import OlderTensors
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.state import State
from lightning_pp.utils.python_state import ATOMS, FOLLOWED, Fields

Report = dict[int, list[str]]
"""For each block, what it can see. What may differ between the ranks is described differently."""


class Unsent:
    """
    Attributes:
        blocks: Those that have to be traced.
        names: Of what has changed on this rank and was not sent.
    """

    def __init__(self, local: LocalModel, older: OlderTensors) -> None:
        self.blocks: frozenset[int] = frozenset()
        self.names: dict[str, None] = {}
        self._local, self._older = local, older
        self._reach: list[set[int]] = []

    def forget(self) -> None:
        """Blocks may hold other objects by now."""
        self._reach = []

    def report(self, changes: Iterable[Change], snapshot: Snapshot, sent: Container[int]) -> Report:
        """`sent` has the `id`s of the tensors that the mirror sends."""
        found: Report = defaultdict(list)
        for change in changes:
            self._reach = self._reach or [_reach(snapshot.of(block)) for _, block in self._local.model_blocks.blocks]
            self.names[change.location.name if len(change.location.container) > FOLLOWED else change.name] = None
            value = repr(change.new) if type(change.new) in ATOMS else f"that of rank {self._local.rank}"
            for block, containers in enumerate(self._reach):
                if _identify(change.location.container) in containers:
                    found[block].append(f"{change.name} = {value}")
        for block in set(range(len(self._local.model_blocks.blocks))) - self.blocks:
            found[block] += self._tensors(block, sent)
        return {block: sorted(texts) for block, texts in found.items() if texts}

    def _tensors(self, block: int, sent: Container[int]) -> Iterator[str]:
        """Writing into one changes no container. What a step has made is put there by changing one."""
        local = self._local
        for _, _, tensor, _ in State(local.roots_of(block), local.scopes).tensors:
            plain = tensor.layout is torch.strided and not (tensor.is_meta or tensor.requires_grad)
            if plain and not any(id(tensor) in known for known in (local.weight_indices, local.refs, sent)):
                yield f"a tensor with checksum {self._older.checksum(tensor)}"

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
