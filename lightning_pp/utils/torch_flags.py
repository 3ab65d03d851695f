"""The settings that torch keeps for the whole process, such as the default dtype and the choice of kernels."""

from __future__ import annotations

from typing import Any

from lightning_pp.utils.torch_compat import PROCESS_FLAGS

Flags = list[Any]

_GETTERS = [get for get, _ in PROCESS_FLAGS]


def read_flags() -> Flags:
    return [get() for get in _GETTERS]


def write_flags(flags: Flags) -> None:
    """Setting one can change a later one, so each is read again."""
    for (get, set_flag), value in zip(PROCESS_FLAGS, flags, strict=True):
        if value is not None and get() != value:
            set_flag(value)


def rebase_flags(flags: Flags, old: Flags, new: Flags) -> Flags:
    """`new`, with the changes that led from `old` to `flags`."""
    return [now if own == before else own for own, before, now in zip(flags, old, new, strict=True)]
