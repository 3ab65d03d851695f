"""The one way in which the package changes what belongs to torch, Lightning, Python or the user."""

from __future__ import annotations

import enum
from typing import Any

MISSING: Any = object()
"""Stands for an attribute or an item that is not there."""


class Patch(enum.Enum):
    """All that is patched. docs/patches.md has a row for each, which says why and for how long."""

    MODULE_CALLS = enum.auto()
    MODULE_SETATTR = enum.auto()
    ATTRIBUTE_READS = enum.auto()
    WEIGHT_SWAPS = enum.auto()
    BACKWARD_HOOKS = enum.auto()
    SUBCLASS_CASTS = enum.auto()
    AUTOGRAD_FUNCTIONS = enum.auto()
    TORCHSCRIPT_CALLS = enum.auto()
    DROPPED_ARGUMENTS = enum.auto()
    STEP_COLLECTIVES = enum.auto()
    LOG_CALLS = enum.auto()
    TRAINER_VIEW = enum.auto()
    OTHER_RANKS_STEP = enum.auto()
    LOOP_END = enum.auto()
    FILE_WRITES = enum.auto()
    HOOK_CALLS = enum.auto()
    PROFILER_RANGES = enum.auto()
    PREDICTION_WRITERS = enum.auto()
    SAVED_FILES = enum.auto()
    METRIC_CALLS = enum.auto()
    METRIC_SYNC = enum.auto()
    GRADIENT_CLIPPING = enum.auto()
    GRADIENT_READS = enum.auto()
    MANUAL_OPTIMIZATION = enum.auto()
    PRE_BACKWARD = enum.auto()
    FINETUNING = enum.auto()
    LOADER_STATES = enum.auto()
    SIGNALS = enum.auto()
    TENSOR_SUBCLASSES = enum.auto()
    META_INIT = enum.auto()
    DRY_STEP = enum.auto()
    LR_SEARCH = enum.auto()
    SPAWNED_WEIGHTS = enum.auto()
    CHECKPOINT_FOLDERS = enum.auto()


class Patches:
    """Attributes that are replaced until `undo`, or the end of a `with` block."""

    def __init__(self) -> None:
        self._applied: list[tuple[Patch, Any, str, Any, Any]] = []

    def set(self, patch: Patch, owner: Any, name: str, value: Any) -> Patches:
        """Set an attribute of a class, or of any other object without calling its `__setattr__`."""
        self._applied.append((patch, owner, name, fields_of(owner).get(name, MISSING), value))
        _assign(owner, name, value)
        return self

    def undo(self) -> None:
        while self._applied:
            _, owner, name, original, value = self._applied.pop()
            if isinstance(owner, type) or fields_of(owner).get(name) is value:  # Or the user has set it since.
                _assign(owner, name, original)

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def fields_of(owner: Any) -> Any:
    """Like `vars`, which would make a lazily imported module load."""
    return vars(owner) if isinstance(owner, type) else object.__getattribute__(owner, "__dict__")


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is MISSING else setattr(owner, name, value)
    elif value is MISSING:
        del fields_of(owner)[name]
    else:
        fields_of(owner)[name] = value
