"""Parameters that several ranks of a pipeline hold.

One rank owns each and updates it. The others send it their gradients and get the new values back, so the copies are
bit-equal, and the optimizer, the clipping norm and checkpoints see the parameter once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.partition import transfer
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.utils.dtypes import widened
from lightning_pp.utils.profiling import Phase, phase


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
        self._ties = []
        for index, weight in enumerate(model_blocks.weights):
            holders, owner = placement.holders[index], placement.owner(index)
            if weight.is_parameter and len(holders) > 1 and mesh.pipeline_rank in holders:
                borrowers = [mesh.pipeline_ranks[rank] for rank in sorted(holders - {owner})]
                self._ties.append(_Tie(weight.name, weight.tensor, mesh.pipeline_ranks[owner], borrowers))
        self._borrowed = [tie for tie in self._ties if tie.owner != mesh.rank]
        self.lent = {tie.name for tie in self._ties if tie.owner == mesh.rank}

    def _dtype(self, parameter: Tensor) -> torch.dtype:
        return self._grad_dtype or widened(parameter.dtype)

    def collect(self) -> None:
        """After a backward pass: add up the gradients of the copies."""
        for name, parameter, _, _ in self._borrowed:
            if (gradient := parameter.grad) is not None:
                parameter.grad = None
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
