"""`trainer.profiler.profile(name)` in steps that overlap. A profiler takes one range of each name at a time."""

from __future__ import annotations

import threading
from typing import Any

from lightning_pp.utils.patching import Patch, Patches


def share_ranges(profiler: Any) -> Patches:
    """While one step has a range open, those of the same name in other steps are left out. Each has its own thread."""
    start, stop = profiler.start, profiler.stop
    owners: dict[str, int] = {}
    left_out: set[tuple[str, int]] = set()

    def start_range(action_name: str) -> None:
        if owners.setdefault(action_name, thread := threading.get_ident()) == thread:
            start(action_name)
        else:
            left_out.add((action_name, thread))

    def stop_range(action_name: str) -> None:
        if (key := (action_name, threading.get_ident())) in left_out:
            left_out.remove(key)
        else:
            owners.pop(action_name, None)
            stop(action_name)

    patches = Patches().set(Patch.PROFILER_RANGES, profiler, "start", start_range)
    return patches.set(Patch.PROFILER_RANGES, profiler, "stop", stop_range)
