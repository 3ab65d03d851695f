"""Comparing, now and then, the ranks' copies of the tensors that blocks on several ranks share.

A write through `.data` or NumPy counts no version, so if an opaque block begins to make one, only this sees it.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.local_model import LocalModel
from lightning_pp.replay.refs import is_here
from lightning_pp.replay.state import State

_INTERVAL = 256  # Batches. Before that, those whose number is a power of two.
_SAMPLES = 1 << 20  # Elements of one tensor.


class Audit:
    def __init__(self, local: LocalModel) -> None:
        self._local, self._batches = local, 0
        self._equal: set[str] = set()  # Copies that differ from the start, as unseeded ones do, are the user's affair.

    def after_batch(self, all_gather: Callable[[Any], list[Any]]) -> None:
        """On all ranks of the pipeline together."""
        self._batches += 1
        if self._batches % _INTERVAL and self._batches & (self._batches - 1):
            return
        found: dict[str, set[int]] = {}
        for checksums in all_gather({name: _checksum(tensor) for name, tensor in self._shared().items()}):
            for name, checksum in checksums.items():
                found.setdefault(name, set()).add(checksum)
        if forked := sorted(name for name in self._equal & found.keys() if len(found[name]) > 1):
            raise UnsupportedError(
                f"Blocks on several pipeline ranks use {forked[0]}, and its copies have come to differ. If a block "
                "changes it through `.data` or NumPy, change the tensor itself, under `torch.no_grad()`. If a hook "
                "changes it, make the same change on all ranks."
            )
        self._equal = {name for name, checksums in found.items() if len(checksums) == 1}

    def _shared(self) -> dict[str, Tensor]:
        local, placement = self._local, self._local.placement
        shared = {
            f"`{weight.name}`": weight.tensor
            for index, weight in enumerate(local.model_blocks.weights)
            if local.is_shared(index) and not weight.is_parameter and is_here(weight.tensor)
        }
        users: dict[int, tuple[str, int]] = {}
        for block, chunk in enumerate(placement.chunk_of):
            for path, _, tensor, _ in State(local.roots_of(block), local.scopes).tensors:
                name, rank = users.setdefault(
                    id(tensor), (f"{local.name_state(path)} (block {block})", placement.ranks[chunk])
                )
                is_older = id(tensor) not in local.refs and id(tensor) not in local.weight_indices
                if rank != placement.ranks[chunk] and is_older:
                    shared[name] = tensor
        return {
            name: tensor for name, tensor in shared.items() if tensor.layout is torch.strided and not tensor.is_meta
        }


def _checksum(tensor: Tensor) -> int:
    values = (
        tensor.detach()
        .flatten()[:: tensor.numel() // _SAMPLES + 1]
        .to("cpu", memory_format=torch.contiguous_format, copy=True)
    )
    return zlib.crc32(values.view(torch.uint8).numpy().tobytes()) if values.numel() else 0
