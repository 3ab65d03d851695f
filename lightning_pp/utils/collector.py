"""Keeping a batch's own records from setting off Python's full collections.

They last until the batch ends. Left alone, the collector would count them as long-lived, and so search the whole heap
every few steps. That takes a fifth of a second, for which the whole pipeline waits.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 1 << 30
_due: list[int] = []  # The generation whose collection earlier batches have put off.


@contextlib.contextmanager
def collecting_only_the_young() -> Iterator[None]:
    """Thresholds that are set inside stay. It ends with `catch_up`, since Python may never collect between batches."""
    before = gc.get_threshold()
    _due[:] = [1] if gc.isenabled() and before[0] and gc.get_count()[1] > before[1] else []
    gc.set_threshold(before[0], _NEVER)
    try:
        yield
    finally:
        if (now := gc.get_threshold())[1] == _NEVER:
            gc.set_threshold(now[0], before[1])
        catch_up()


def catch_up() -> None:
    """Make the collection that was due when the batch began. It is best made while no batch's records are alive."""
    if _due:
        gc.collect(_due.pop())
