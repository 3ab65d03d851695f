"""`torch.save` empties its file and then finds that it cannot save a placeholder. Have it open the file later."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch import nn

from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import FILE_WRITER

_plain_writer = getattr(torch.serialization, FILE_WRITER)
_patches = Patches()
_models: set[int] = set()


class _LateWriter(contextlib.ExitStack):
    """torch pickles the whole object before it writes the first record."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._open = functools.cache(lambda: self.enter_context(_plain_writer(name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._open(), name)


def open_files_late(model: nn.Module) -> None:
    """For as long as the divided `model` lives."""
    if not _models:
        _patches.set(Patch.SAVED_FILES, torch.serialization, FILE_WRITER, _LateWriter)
    if id(model) not in _models:
        _models.add(id(model))
        weakref.finalize(model, _release, id(model))


def _release(model: int) -> None:
    _models.remove(model)
    if not _models:
        _patches.undo()
