"""The model as one pipeline rank sees it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lightning_pp.distributed.mesh import has_one_queue
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.replay.block_parts import BlockParts
from lightning_pp.replay.lasting import LastingState
from lightning_pp.replay.refs import RefTable
from lightning_pp.replay.scopes import Scopes
from lightning_pp.replay.tape import RETURN, Key
from lightning_pp.replay.tracking import TrackedState
from lightning_pp.utils.trees import Path, dotted


class LocalModel:
    """What all of a rank's micro-batches share. Weights and modules are known to other ranks by their indices.

    Attributes:
        serves_rank_zero: Whether it keeps a step's last results, in case code that only rank 0 runs asks for them.
        sends_all: Whether it sends all that another rank could ask for, since its device might not get to answer.
        serial_reasons: Why micro-batches were found to depend on each other, which a profiled step may not show.
        may_carry_numbers: Whether no trial vouches for the numbers that a step sets in dicts, objects and globals.
    """

    def __init__(
        self, model_blocks: ModelBlocks, placement: Placement, rank: int, device: torch.device, serves_rank_zero: bool
    ) -> None:
        self.model_blocks, self.placement, self.rank, self.device = model_blocks, placement, rank, device
        self.serves_rank_zero, self.sends_all = serves_rank_zero, has_one_queue(device)
        self.size = max(placement.ranks) + 1
        self.weight_indices = {id(weight.tensor): index for index, weight in enumerate(model_blocks.weights)}
        self.modules = list(model_blocks.model.modules())
        self.module_indices = {id(module): index for index, module in enumerate(self.modules)}
        self.weight_tensors = [weight.tensor for weight in model_blocks.weights]
        self.refs, self.scopes = RefTable(), Scopes()
        self.serial_reasons: list[str] = []
        self.may_carry_numbers = False
        self._roots: dict[int | None, dict[Any, Any]] = {}
        self._shared: dict[int, dict[int, Tensor]] = {}
        self._tracked: dict[int, TrackedState] = {}
        self._lasting: LastingState | None = None
        self._batches_since_lasting = 0
        self._parts: dict[int, BlockParts] = {}
        self._names: dict[int, str] = {}

    def place(self, placement: Placement) -> None:
        self.placement, self._shared = placement, {}
        self.stop_tracking()
        self.weight_tensors = [weight.tensor for weight in self.model_blocks.weights]
        self.weight_indices.update({id(weight.tensor): index for index, weight in enumerate(self.model_blocks.weights)})

    def distrust_numbers(self) -> None:
        self.may_carry_numbers = True

    def roots_of(self, block: int | None) -> dict[Any, Any]:
        """Where the Python state of a block, or of the whole model, begins: its modules and what their code names."""
        if block not in self._roots:
            modules = self.modules if block is None else self.model_blocks.blocks[block].module.modules()
            known = {self.module_indices[id(module)]: module for module in modules if id(module) in self.module_indices}
            self._roots[block] = self.scopes.roots(known)
        return self._roots[block]

    def has_additions(self, block: int) -> bool:
        """Whether code has been put into a block that its `tracked_state` does not cover."""
        if block not in self._parts:
            known = set(map(id, self.roots_of(block).values()))
            self._parts[block] = BlockParts(self.model_blocks.blocks[block].module, known)
        return self._parts[block].has_additions()

    def tracked_state(self, block: int) -> TrackedState:
        """What a block can reach now."""
        if (state := self._tracked.pop(block, None)) is None:
            return TrackedState(self.roots_of(block), self.scopes)
        state.refresh()
        return state

    def keep_tracking(self, block: int, state: TrackedState) -> None:
        """For the block's next call, if it may be kept."""
        if not state.stale and self._may_keep(state):
            self._tracked[block] = state

    def _may_keep(self, state: TrackedState) -> bool:
        """Not if that would keep alive a step's tensors, or what the user refers to weakly."""
        if state.referents and not all(id(each) in self.module_indices for each in state.referents):
            return False
        return not state.holds_any(self.refs)

    def lasting_state(self) -> LastingState:
        """What the model can reach now. That too is kept for the next call, if it may be."""
        if (state := self._lasting) is None:
            state = LastingState(self.roots_of(None), self.scopes)
        else:
            state.refresh()
        self._lasting = state if self._may_keep(state.whole) else None
        self._batches_since_lasting = 0
        return state

    def begin_batch(self) -> None:
        """State that batches have ceased to refresh would keep what the user drops."""
        self._batches_since_lasting += 1
        if self._batches_since_lasting == 2:
            self.stop_tracking()

    def stop_tracking(self) -> None:
        self._tracked, self._lasting = {}, None

    def shared_weights(self, block: int) -> dict[int, Tensor]:
        """Those of a block that another block or another rank has too."""
        if block not in self._shared:
            self._shared[block] = {
                index: weight.tensor
                for index, weight in enumerate(self.model_blocks.weights)
                if block in weight.blocks and (len(weight.blocks) > 1 or self.is_shared(index))
            }
        return self._shared[block]

    def name_state(self, path: Path, key: Any = None) -> str:
        """For a message."""
        root = type(self.modules[path[0]]).__name__ if type(path[0]) is int else path[0]
        keys = [step for step in (root, *path[1:], key) if step is not None and step != "cell_contents"]
        return f"`{dotted(tuple(keys))}`"

    def name_tensor(self, tensor: Tensor) -> str:
        if not self._names:
            self._names = {id(buffer): f"`{name}`" for name, buffer in self.model_blocks.model.named_buffers()}
            self._names[0] = "a tensor older than the step"
        return self._names.get(id(tensor), self._names[0])

    def is_shared(self, weight: int) -> bool:
        return len(self.placement.holders[weight]) > 1

    def name_call(self, key: Key | None) -> str:
        """For a message."""
        if key is None or key[0] == RETURN:
            return RETURN
        return f"block `{self.model_blocks.blocks[key[0]].name}`" if type(key[0]) is int else f"`{key[0]}`"
