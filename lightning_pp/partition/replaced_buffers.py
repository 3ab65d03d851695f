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
        known = {id(weight.tensor) for weight in model_blocks.weights}
        tables = map(own_buffers, model_blocks.model.modules())
        slots = [(table, name, old) for table in tables for name, old in table.items() if old is not None]
        uses = Counter(id(old) for _, _, old in slots)
        self._slots = [(table, name, old) for table, name, old in slots if id(old) in known and uses[id(old)] == 1]

    @contextlib.contextmanager
    def adopting(self) -> Iterator[None]:
        """Around a hook. A tensor that it gives to several modules stays one, and is shared like any other."""
        slots = [(table, name, old) for table, name, old in self._slots if table.get(name) is old]
        yield
        replaced = [(table, name, old, new) for table, name, old in slots if (new := table.get(name)) is not old]
        uses = Counter(id(new) for *_, new in replaced)
        for table, name, old, new in replaced:
            if new is not None and uses[id(new)] == 1 and _is_plain(new):
                old.data = new if is_placeholder(old) else fetched(new, f"The buffer `{name}`")
                table[name] = old


def _is_plain(tensor: Tensor) -> bool:
    dense = (type(tensor) is Tensor and tensor.layout is torch.strided) or is_placeholder(tensor)
    return dense and not (tensor.requires_grad or tensor.is_inference())
