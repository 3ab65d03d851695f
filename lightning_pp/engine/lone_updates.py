"""Under DDP, rank 0 alone may update an average of the weights. Here that would leave the other ranks' parts stale."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_pp.distributed.p2p import Transport
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import UnsupportedError
from lightning_pp.tensors.fingerprint import fingerprint
from lightning_pp.tensors.held import HeldTensors, Path, dotted
from lightning_pp.tensors.history import Recording
from lightning_pp.tensors.placeholder import Placeholder, is_placeholder
from lightning_pp.utils.torch_compat import version_of


class _Seen(NamedTuple):
    copy: weakref.ref[Tensor]
    state: tuple[int, int]
    weight: int


class LoneUpdates:
    """A rank that has updated no placeholder in a hook is suspect, but the hook may concern only its own weights.

    So it is watched: if a weight of its moves, and the copy that another rank has updated does not, it has not run that
    code.
    """

    def __init__(self, model: PartitionedModel, transport: Transport, held: HeldTensors) -> None:
        self._model, self._transport, self._held = model, transport, held
        self._weights = {weight.name: weight.tensor for weight in model.model_blocks.weights}
        self._ids = set(map(id, self._weights.values()))
        self._seen: dict[tuple[str, Path], _Seen] = {}
        self._cleared: set[str] = set()

    def copies(self, hook: str, recording: Recording) -> list[Placeholder]:
        """The placeholders, other than weights, that a hook has made or changed and that are still there."""
        touched = () if hook in self._cleared else (*recording.computed.values(), *recording.written.values())
        return [tensor for tensor in touched if isinstance(tensor, Placeholder) and id(tensor) not in self._ids]

    def check(self, hook: str, copies: Sequence[Placeholder], counts: Sequence[int]) -> None:
        """Collective. `counts` are the numbers of each rank's `copies`."""
        if all(counts) or not any(counts):
            return
        labels = {id(tensor): tensor.label for tensor in copies}
        own = [(path, labels[id(t)]) for path, t in (self._held.find() if copies else {}).items() if id(t) in labels]
        updated = [item for each in self._transport.all_gather(own) for item in each]
        moves = [] if copies else [(path, self._moves(hook, path, label)) for path, label in updated]
        followed = any(copy for _, (copy, _) in moves)
        stale = None if followed else next((path for path, (_, weight) in moves if weight), None)
        verdicts = self._transport.all_gather((followed, stale))
        for rank, (_, path) in zip(self._model.mesh.pipeline_ranks, verdicts, strict=True):
            if path is not None:
                raise UnsupportedError(
                    f"`{hook}` updates `{dotted(path)}`, but not on rank {rank}, where its values are. A copy of the "
                    "weights is divided as they are, so update it on every rank, not on rank 0 alone."
                )
        if any(followed for followed, _ in verdicts):
            self._cleared.add(hook)

    def _moves(self, hook: str, path: Path, label: str) -> tuple[bool, bool]:
        """Whether this rank's copy, and its weight, have changed since the hook was last checked."""
        copy, weight = self._held.at(path), self._weights.get(label)
        if copy is None or weight is None or is_placeholder(copy) or is_placeholder(weight):
            return False, False
        now = _Seen(
            weakref.ref(copy), (0 if copy.is_inference() else version_of(copy), fingerprint(copy)), fingerprint(weight)
        )
        before, self._seen[hook, path] = self._seen.get((hook, path), now), now
        return before.copy() is not copy or before.state != now.state, before.weight != now.weight
