"""The settings that torch keeps for the whole process, such as the default dtype, and a thread's function modes."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from lightning_pp.utils.torch_compat import (
    PROCESS_FLAGS,
    function_mode_at,
    function_mode_count,
    pop_function_mode,
    push_function_mode,
)

Flags = list[Any]

_GETTERS = [get for get, _ in PROCESS_FLAGS]


def read_flags() -> Flags:
    return [get() for get in _GETTERS]


def copy_flags(flags: Flags) -> Flags:
    """The first flag is `parametrize`'s cache, which goes on filling."""
    return [copy.copy(flags[0]), *flags[1:]]


def write_flags(flags: Flags) -> None:
    """Setting one can change a later one, so each is read again."""
    for (get, set_flag), value in zip(PROCESS_FLAGS, flags, strict=True):
        if value is not None and get() != value:
            set_flag(value)


def rebase_flags(flags: Flags, old: Flags, new: Flags) -> Flags:
    """`new`, with the changes that led from `old` to `flags`."""
    return [now if own == before else own for own, before, now in zip(flags, old, new, strict=True)]


def function_modes() -> list[object]:
    return [function_mode_at(index) for index in range(function_mode_count())]


def set_function_modes(modes: list[object]) -> None:
    while function_mode_count():
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


@contextlib.contextmanager
def revisiting(flags: Flags, modes: list[object]) -> Iterator[None]:
    """Run with the `flags` and function `modes` of an earlier time."""
    flags_now, modes_now = read_flags(), function_modes()
    write_flags(copy_flags(flags))
    set_function_modes(modes)
    try:
        yield
    finally:
        set_function_modes(modes_now)
        write_flags(flags_now)
