"""A hook may assign a new tensor to a block's buffer. The ranks know the old one, so that takes the new values."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.tensors.placeholder import fetched, is_placeholder
from lightning_pp.utils.torch_compat import own_buffers


class ReplacedBuffers:
    """Otherwise every rank would have the new tensor, and see only those of the block's writes that count a version."""

    def __init__(self, model_blocks: ModelBlocks) -> None:
        weights = {id(weight.tensor): weight for weight in model_blocks.weights}
        tables = map(own_buffers, model_blocks.model.modules())
        slots = [(table, name, id(buffer)) for table in tables for name, buffer in table.items()]
        uses = Counter(key for *_, key in slots)
        self._slots = [(table, name, weights[key]) for table, name, key in slots if key in weights and uses[key] == 1]

    @contextlib.contextmanager
    def adopting(self) -> Iterator[None]:
        """Around a hook. A tensor that it gives to several modules stays one, and is shared like any other."""
        slots = [(table, name, weight) for table, name, weight in self._slots if table.get(name) is weight.tensor]
        yield
        replaced = [
            (table, name, w.tensor, new) for table, name, w in slots if (new := table.get(name)) is not w.tensor
        ]
        uses = Counter(id(new) for *_, new in replaced)
        for table, name, old, new in replaced:
            if new is not None and uses[id(new)] == 1 and _is_plain(new):
                old.data = new if is_placeholder(old) else fetched(new, f"The buffer `{name}`")
                table[name] = old


def _is_plain(tensor: Tensor) -> bool:
    dense = (type(tensor) is Tensor and tensor.layout is torch.strided) or is_placeholder(tensor)
    return dense and not (tensor.requires_grad or tensor.is_inference())
