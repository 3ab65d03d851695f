"""The buffers of blocks, as each rank's batch sees them. Between batches they have the first rank's values."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.replay.refs import is_here
from lightning_pp.utils.torch_compat import swap_tensor_impl


class BlockBuffers:
    """The other ranks' batches get copies, made when first needed. So the first rank's batch must run last."""

    def __init__(self, model_blocks: ModelBlocks) -> None:
        self._weights = [weight for weight in model_blocks.weights if not weight.is_parameter]
        self._copies: dict[int, dict[str, Tensor]] = {}
        self._left: dict[str, Tensor] = {}  # The values after the last batch.
        self._paused: tuple[dict[int, dict[str, Tensor]], dict[str, Tensor]] = {}, {}

    def copies(self, rank: int) -> dict[str, Tensor]:
        return self._copies.setdefault(rank, {})

    def by_name(self) -> dict[str, Tensor]:
        """Those that other ranks hold too."""
        return {weight.name: weight.tensor for weight in self._weights}

    def put(self, name: str, values: Sequence[Tensor]) -> None:
        """Give a buffer the first of the `values`, and the other ranks' copies the rest."""
        buffer, (first, *others) = self.by_name()[name], values
        if (first.shape, first.dtype) == (buffer.shape, buffer.dtype):
            buffer.data.copy_(first)
        else:
            buffer.data = first.to(buffer.device, copy=True)
        for rank, value in enumerate(others, 1):
            self.copies(rank)[name] = value.clone()
        if others:
            self._left[name] = buffer.detach().clone()

    def swap(self, rank: int) -> None:
        """Put that rank's in place, or take them out again. What autograd has saved is not affected."""
        copies = self.copies(rank)
        for name, buffer in self._held() if rank else ():
            copy = copies[name] = copies[name].to(buffer.device) if name in copies else buffer.detach().clone()
            swap_tensor_impl(buffer, copy)

    def forget(self) -> None:
        """All start again from the first rank's values, as after DDP's broadcast."""
        self._copies, self._left, self._paused = {}, {}, ({}, {})

    def pause(self) -> None:
        """The copies stay as they are for the next batch, except where a hook changes the buffers."""
        self._left = {name: buffer.detach().clone() for name, buffer in self._held()}

    def resume(self) -> None:
        left, self._left = self._left, {}
        self._paused = {rank: dict(copies) for rank, copies in self._copies.items()}, left
        for name, buffer in self._held():
            comparable = name in left and (left[name].shape, left[name].dtype) == (buffer.shape, buffer.dtype)
            for copies in self._copies.values():
                if (copy := copies.pop(name, None)) is not None and comparable and copy.shape == buffer.shape:
                    copies[name] = torch.where(buffer == left[name], copy.to(buffer.device), buffer)

    def take_back(self) -> None:
        """Go back to before `resume`."""
        self._copies, self._left = self._paused

    def _held(self) -> list[tuple[str, Tensor]]:
        return [(weight.name, weight.tensor) for weight in self._weights if is_here(weight.tensor)]
