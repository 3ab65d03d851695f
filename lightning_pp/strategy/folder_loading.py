"""`load_from_checkpoint` on a sharded checkpoint. It comes before any Trainer, so the strategy is not asked."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_pp.checkpoint import atomic_write, formats
from lightning_pp.checkpoint.filesystem import FsPath
from lightning_pp.errors import CheckpointError


def load_file_or_folder(load: Callable[..., Any], path: Any, map_location: Any = None, **options: Any) -> Any:
    """`load` is Lightning's. The optimizer's state stays on disk unless a hook uses it."""
    try:
        return load(path, map_location=map_location, **options)
    except OSError:
        folder = FsPath.if_known(path) if isinstance(path, (str, os.PathLike)) else None
        if folder is None or not atomic_write.has_our_files(folder):
            raise
    try:
        checkpoint = formats.read_folder(folder, partial(load, map_location=map_location, **options))
        needed = {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
        return {**checkpoint, **formats.read_tensors(needed, _device(map_location))}
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load the checkpoint {path}: {error}") from error


def _device(map_location: Any) -> torch.device:
    """Where `torch.load` puts a tensor that was saved on the host, as those of a full checkpoint are."""
    torch.save(torch.empty(1, device="cpu"), saved := io.BytesIO())
    return torch.load(io.BytesIO(saved.getvalue()), map_location, weights_only=True).device
