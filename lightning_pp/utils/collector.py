"""Keeping a batch's own records from setting off Python's full collections.

They last until the batch ends. Left alone, the collector would count them as long-lived, and so search the whole heap
every few steps. That takes a fifth of a second, for which the whole pipeline waits.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30


@contextlib.contextmanager
def collecting_only_the_young() -> Iterator[None]:
    """Older objects are collected afterwards. Thresholds that are set inside stay."""
    before = gc.get_threshold()
    gc.set_threshold(before[0], _NEVER)
    try:
        yield
    finally:
        if (now := gc.get_threshold())[1] == _NEVER:
            gc.set_threshold(now[0], before[1])
