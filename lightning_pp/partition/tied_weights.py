"""Parameters that several ranks of a pipeline hold.

One rank owns each and updates it. The others send it their gradients and get the new values back, so the copies are
bit-equal, and the optimizer, the clipping norm and checkpoints see the parameter once.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp.distributed.collectives import all_gather_values, any_rank
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.partition import transfer
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.partition.tied_hooks import HeldGradients
from lightning_pp.utils.dtypes import widened
from lightning_pp.utils.grad_hooks import is_hooked
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.torch_compat import version_of

_AUDIT_INTERVAL = 256  # Batches. Before that, those are audited whose number is a power of two.


class _Tie(NamedTuple):
    name: str
    parameter: Tensor
    owner: int
    borrowers: list[int]


class TiedWeights:
    def __init__(
        self, model_blocks: ModelBlocks, placement: Placement, mesh: Mesh, grad_dtype: torch.dtype | None
    ) -> None:
        self._mesh, self._grad_dtype = mesh, grad_dtype
        self._sums: dict[str, Tensor] = {}
        self._everyones = []  # Those of the whole pipeline.
        for index, weight in enumerate(model_blocks.weights):
            holders, owner = placement.holders[index], placement.owner(index)
            if weight.is_parameter and len(holders) > 1:
                borrowers = [mesh.pipeline_ranks[rank] for rank in sorted(holders - {owner})]
                self._everyones.append(_Tie(weight.name, weight.tensor, mesh.pipeline_ranks[owner], borrowers))
        self._ties = [tie for tie in self._everyones if mesh.rank in (tie.owner, *tie.borrowers)]
        self._hooked: list[_Tie] = []
        self._held: dict[str, HeldGradients] = {}
        self._owned = {i: w for i, w in enumerate(model_blocks.weights) if placement.owner(i) == mesh.pipeline_rank}
        self._own_hooked: list[int] | None = None  # Found once in a batch.
        self._split: dict[int, HeldGradients] = {}  # Of weights that several stages of this rank use.
        self._batches = 0
        self._note_versions()
        self._borrowed = [tie for tie in self._ties if tie.owner != mesh.rank]
        self.lent = {tie.name for tie in self._ties if tie.owner == mesh.rank}

    def _dtype(self, parameter: Tensor) -> torch.dtype:
        return self._grad_dtype or widened(parameter.dtype)

    def _note_versions(self) -> None:
        self._versions = {tie.name: version_of(tie.parameter) for tie in self._ties}

    def _is_audited(self) -> bool:
        return self._batches & (self._batches - 1) == 0 or self._batches % _AUDIT_INTERVAL == 0

    def begin_batch(self) -> None:
        """Learn which ties have hooks, and give all copies what a hook has written to one. Collective."""
        mesh, flags = self._mesh, []
        self._batches += 1
        self._own_hooked, self._split = None, {}
        for tie in self._everyones:
            written = tie.name in self._versions and version_of(tie.parameter) != self._versions[tie.name]
            flags.append(tie.owner == mesh.rank and tie.parameter.requires_grad and is_hooked(tie.parameter))
            flags += [written and rank == mesh.rank for rank in (tie.owner, *tie.borrowers)]
        agreed, self._hooked = iter(any_rank(flags, mesh.pipeline_host)), []
        for tie in self._everyones:
            holders = [tie.owner, *tie.borrowers]
            self._hooked += [tie] * next(agreed)
            writers = [rank for rank in holders if next(agreed)] or [tie.owner] * self._is_audited()
            if writers and mesh.rank == writers[0]:
                transfer.send(tie.parameter, [rank for rank in holders if rank != mesh.rank], mesh, mesh.pipeline)
            elif writers and mesh.rank in holders:
                transfer.receive_into(tie.parameter, writers[0], mesh, mesh.pipeline)
        self._note_versions()
        self._held = {tie.name: HeldGradients(tie.parameter) for tie in self._hooked if tie.name in self._versions}

    def hold_if_split(self, uses: Callable[[], Iterable[Container[tuple[str, int]]]]) -> None:
        """Before a backward pass. `uses` gives the blocks and weights that each of this rank's stages has used."""
        if self._own_hooked is None:
            self._own_hooked = [i for i, w in self._owned.items() if w.name not in self._held and is_hooked(w.tensor)]
        stages = list(uses()) if self._own_hooked else []
        for index in (index for index in self._own_hooked if index not in self._split):
            weight = self._owned[index]
            ways = [("weight", index), *(("block", block) for block in weight.blocks)]
            if weight.tensor.requires_grad and sum(any(way in stage for way in ways) for stage in stages) > 1:
                self._split[index] = HeldGradients(weight.tensor)

    def backward_pass(self) -> contextlib.AbstractContextManager[None]:
        return self._holding() if self._held or self._split else contextlib.nullcontext()

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for held in (*self._held.values(), *self._split.values()):
                stack.enter_context(held.holding())
            yield

    def end_batch(self) -> None:
        """Call the hooks, while autograd's gradients are still being taken. Collective."""
        if self._hooked:
            self._release_held()
        while self._split:
            self._split.popitem()[1].release()
        written = any(version_of(tie.parameter) != self._versions[tie.name] for tie in self._ties)
        if self._everyones and (self._is_audited() or any_rank([written], self._mesh.pipeline_host)[0]):
            self._audit()
        self._note_versions()

    def _release_held(self) -> None:
        mesh = self._mesh
        found = all_gather_values({name: sorted(held.sums) for name, held in self._held.items()}, mesh.pipeline_host)
        for name, parameter, owner, borrowers in (tie for tie in self._hooked if tie.name in self._held):
            held = self._held[name]
            for borrower in borrowers:
                for microbatch in found[mesh.pipeline_ranks.index(borrower)][name]:
                    if mesh.rank == borrower:
                        transfer.send(held.sums.pop(microbatch), [owner], mesh, mesh.pipeline)
                    elif mesh.rank == owner:
                        gradient = transfer.receive(parameter.shape, parameter.dtype, borrower, mesh, mesh.pipeline)
                        held.add(microbatch, gradient.to(parameter.device))
            held.release()

    def _audit(self) -> None:
        """Compare the copies. Replay passes most of a step's writes on, but not those inside an opaque block."""
        own = {tie.name: _checksum(tie.parameter) for tie in self._ties}
        ranks = all_gather_values(own, self._mesh.pipeline_host)
        for tie in self._everyones:
            if len({found[tie.name] for found in ranks if tie.name in found}) > 1:
                raise UnsupportedError(
                    f"A block changes `{tie.name}` in place, but several pipeline ranks hold that weight, and the "
                    "others do not get the change. Make it in a hook such as `on_train_batch_start`."
                )

    def collect(self, microbatch: int) -> None:
        """After a backward pass: add up the gradients of the copies."""
        for held in (*self._held.values(), *self._split.values()):
            held.file_under(microbatch)
        for name, parameter, _, _ in self._borrowed:
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
                if name in self._held:  # Zeros, in the place of what is held.
                    continue
                if name in self._sums:
                    self._sums[name] += gradient
                else:
                    self._sums[name] = gradient.to_dense().to(self._dtype(parameter))

    def discard(self) -> None:
        self._sums.clear()

    @phase(Phase.TIED_WEIGHTS)
    def return_gradients(self, add: Callable[[Tensor, Tensor], None]) -> None:
        """Hand the sums to their owners, where `add(parameter, gradient)` takes them."""
        mesh = self._mesh
        for name, parameter, owner, borrowers in self._ties:
            if owner != mesh.rank:
                gradient = self._sums.pop(name, None)
                dist.send(torch.tensor([gradient is not None], device="cpu"), owner, mesh.pipeline_host)
                if gradient is not None:
                    transfer.send(gradient, [owner], mesh, mesh.pipeline)
                continue
            for borrower in borrowers:
                dist.recv(used := torch.tensor([False], device="cpu"), borrower, mesh.pipeline_host)
                if used:
                    gradient = transfer.receive(parameter.shape, self._dtype(parameter), borrower, mesh, mesh.pipeline)
                    add(parameter, gradient.to(parameter.device))

    @phase(Phase.TIED_WEIGHTS)
    def refresh(self, *, frozen: bool = False) -> None:
        """Copy the owners' values to the borrowers."""
        mesh = self._mesh
        for _, parameter, owner, borrowers in self._ties:
            if not (frozen or parameter.requires_grad):
                continue
            if owner == mesh.rank:
                transfer.send(parameter, borrowers, mesh, mesh.pipeline)
            else:
                transfer.receive_into(parameter, owner, mesh, mesh.pipeline)
        self._note_versions()


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy().data)
