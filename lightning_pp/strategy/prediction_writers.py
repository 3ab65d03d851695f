"""All ranks of a pipeline have the same predictions, so only the first one's `BasePredictionWriter` gets them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from lightning_pp.engine.engine import Engine
from lightning_pp.pipeline.broadcast import broadcast
from lightning_pp.replay.patches import COLLECTIVES
from lightning_pp.strategy import lightning_compat
from lightning_pp.utils import trees
from lightning_pp.utils.patching import Patch, Patches


def write_rows_once(trainer: Any, engine: Engine) -> Patches:
    patches, kind = Patches(), lightning_compat.package_of(trainer.lightning_module).callbacks.BasePredictionWriter
    for writer in (callback for callback in trainer.callbacks if isinstance(callback, kind)):
        for name, emptied in (("write_on_batch_end", _empty_batch), ("write_on_epoch_end", _empty_epoch)):
            patches.set(Patch.PREDICTION_WRITERS, writer, name, partial(_write, engine, getattr(writer, name), emptied))
    return patches


def _write(engine: Engine, write: Callable[..., None], emptied: Callable[..., Any], *args: Any) -> None:
    """The other ranks do not call the writer, unless it starts a collective that needs them. It then gets no rows."""
    mesh = engine.mesh

    def tell(needed: bool) -> bool:
        return broadcast(engine.runtime.transport, None, needed, mesh.device)[1]

    if mesh.pipeline_rank:
        if tell(False):
            write(*args[:2], *emptied(*args[2:]))
        return
    told, thread = False, threading.get_ident()

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        def collective(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            nonlocal told
            ours = not told and threading.get_ident() == thread
            if ours and mesh.pipeline_ranks[1] in dist.get_process_group_ranks(group):
                told = True
                tell(True)
            return method(group, *args, **kwargs)

        return collective

    with Patches() as patches:
        for name in [name for name in vars(dist.ProcessGroup) if name.startswith(COLLECTIVES)]:
            patches.set(Patch.PREDICTION_WRITERS, dist.ProcessGroup, name, watched(getattr(dist.ProcessGroup, name)))
        write(*args)
    if not told:
        tell(False)


def _empty_batch(prediction: Any, indices: Any, batch: Any, *position: int) -> tuple[Any, ...]:
    return _without_rows(prediction), [], _without_rows(batch), *position


def _empty_epoch(predictions: list[Any], indices: list[Any]) -> tuple[Any, ...]:
    """One batch without rows for each loader, since `torch.cat` takes no empty list."""
    by_loader = predictions if len(indices) > 1 else [predictions]
    empty = [[found for batch in batches[:1] if (found := _without_rows(batch)) is not None] for batches in by_loader]
    return empty if len(indices) > 1 else empty[0], [[[] for _ in batches] for batches in empty]


def _without_rows(value: Any) -> Any:
    """None for what has no rows, such as a number."""
    if isinstance(value, (Tensor, np.ndarray)):
        return value[:0] if value.ndim else None
    if (items := trees.children(value)) is None:
        return None
    if isinstance(value, list) and not trees.leaves(value, (Tensor, np.ndarray)):
        return []
    return trees.rebuild(value, [(key, _without_rows(item)) for key, item in items])
