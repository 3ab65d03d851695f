"""Which of a rank's weights are sharded under ZeRO-3, and keeping them so while they are placed and moved."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from lightning_pp.deferred_init.oplog import Deferred
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.partition.units import find_units
from lightning_pp.sharding.weight_shards import WeightShards
from lightning_pp.tensors.swap import real_class
from lightning_pp.tensors.views import views_following


class ShardKeeper:
    """A parameter stays whole if several pipeline ranks hold it, if it shares its memory, or if it has its own class.

    Args:
        shares_memory: Whether a weight does.
    """

    def __init__(
        self,
        shards: WeightShards,
        model_blocks: ModelBlocks,
        rank: int,
        unit_bytes: float,
        shares_memory: Callable[[Tensor], bool],
    ) -> None:
        self._shards, self._rank = shards, rank
        self._units = find_units(model_blocks.model, unit_bytes)
        self._weights = {
            id(weight.tensor): (index, weight)
            for index, weight in enumerate(model_blocks.weights)
            if weight.is_parameter and not weight.everywhere and _is_plain(weight.tensor)
            if not shares_memory(weight.tensor)
        }

    def is_sharded(self, tensor: Tensor, placement: Placement) -> bool:
        """On this rank, under that placement."""
        return id(tensor) in self._weights and placement.holders[self._weights[id(tensor)][0]] == {self._rank}

    @contextlib.contextmanager
    def whole(self, placement: Placement, masters: dict[str, Tensor], tensor: Tensor) -> Iterator[None]:
        """Inside, a weight is whole, and its masters are in `masters`. Then it is as `placement` has it. Collective."""
        if tensor in self._shards and (found := self._shards.release(tensor)) is not None:
            masters[self._weights[id(tensor)][1].name] = found.cpu()
        if isinstance(tensor, Deferred) and self.is_sharded(tensor, placement):
            tensor._pp_cell.realize()
        yield
        if self.is_sharded(tensor, placement):
            name = self._weights[id(tensor)][1].name
            with views_following(tensor):
                self._shards.take(name, tensor, self._units[id(tensor)], masters.pop(name, None))

    def masters(self) -> dict[str, Tensor]:
        """Stand-ins for those that sharded weights have, which `whole` replaces."""
        names = (weight.name for _, weight in self._weights.values() if self._shards.has_masters(weight.tensor))
        return dict.fromkeys(names, torch.empty(0, dtype=torch.float32))


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_complex())
    return real_class(tensor) is nn.Parameter and dense and tensor.numel() > 0
