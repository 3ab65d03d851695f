"""The model as one pipeline rank sees it."""

from __future__ import annotations

import torch

from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.replay.refs import RefTable
from lightning_pp.replay.tape import RETURN, Key


class LocalModel:
    """What all of a rank's micro-batches share. Weights and modules are known to other ranks by their indices.

    Attributes:
        serves_rank_zero: Whether it keeps a step's last results, in case code that only rank 0 runs asks for them.
    """

    def __init__(
        self, model_blocks: ModelBlocks, placement: Placement, rank: int, device: torch.device, serves_rank_zero: bool
    ) -> None:
        self.model_blocks, self.placement, self.rank, self.device = model_blocks, placement, rank, device
        self.serves_rank_zero = serves_rank_zero
        self.size = max(placement.ranks) + 1
        self.weight_indices = {id(weight.tensor): index for index, weight in enumerate(model_blocks.weights)}
        self.modules = list(model_blocks.model.modules())
        self.module_indices = {id(module): index for index, module in enumerate(self.modules)}
        self.refs = RefTable()

    def place(self, placement: Placement) -> None:
        self.placement = placement
        self.weight_indices.update({id(weight.tensor): index for index, weight in enumerate(self.model_blocks.weights)})

    def is_shared(self, weight: int) -> bool:
        return len(self.placement.holders[weight]) > 1

    def name_call(self, key: Key | None) -> str:
        """For a message."""
        if key is None or key[0] == RETURN:
            return RETURN
        return f"block `{self.model_blocks.blocks[key[0]].name}`" if type(key[0]) is int else f"`{key[0]}`"
