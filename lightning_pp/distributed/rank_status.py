"""Saying, from its stack, what a rank was doing when the run failed."""

from __future__ import annotations

import enum
import itertools
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import torch.distributed as dist

from lightning_pp.utils.profiling import PHASES
from lightning_pp.utils.source import PACKAGE, is_users_file

STEP_THREAD = "lightning_pp-step"
"""The name of the threads to which the main thread passes its turn."""
_DISTRIBUTED = os.path.dirname(dist.__file__) + os.sep
_OURS = __name__.partition(".")[0]
_RELAYS = {"torch", "torchmetrics", "lightning", "lightning_fabric", "pytorch_lightning", *sys.stdlib_module_names}

Stack = Sequence[tuple[FrameType, int]]
"""Frames and their lines, the outermost first."""


class RankState(enum.Enum):
    FAILED = "failed with"
    TIMED_OUT = "timed out"
    CUT_OFF = "lost its connection while"
    WAITING = "was"
    BUSY = "was busy"
    SILENT = "did not answer"


class RankStatus(NamedTuple):
    state: RankState
    text: str = ""

    def __str__(self) -> str:
        return f"{self.state.value} {self.text}".rstrip()


def status_of(thread: int) -> RankStatus:
    stacks = {ident: list(traceback.walk_stack(frame))[::-1] for ident, frame in sys._current_frames().items()}
    stack = stacks.get(thread, [])
    for other in (stacks.get(each.ident or 0, []) for each in threading.enumerate() if each.name == STEP_THREAD):
        # One that is suspended or idle waits in the module that started it.
        if other and _file(other[-1]) != next(filter(lambda file: file.startswith(PACKAGE), map(_file, other)), None):
            stack = stack + other
    if _is_waiting(stack):
        return RankStatus(RankState.WAITING, describe_wait(stack))
    # The innermost line of the user's code, and the innermost line of all.
    places = [*[frame for frame in stack if is_users_file(_file(frame))][-1:], *stack[-1:]]
    return RankStatus(RankState.BUSY, "in " + (", in ".join(dict.fromkeys(map(_place, places))) or "no Python code"))


def is_raw_call() -> bool:
    """In a patch of a process group: whether the main thread calls the collective, and not by way of this package."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in frames)
    callers = (name for name in itertools.dropwhile(_OURS.__eq__, packages) if name not in _RELAYS)
    return threading.current_thread() is threading.main_thread() and next(callers, _OURS) != _OURS


def describe_wait(stack: Stack) -> str:
    phases = [PHASES[frame.f_code].value for frame, _ in stack if frame.f_code in PHASES]
    callers = [_place(frame) for frame in stack if not _file(frame).startswith(_DISTRIBUTED)]
    return f"waiting for other ranks in {(phases or callers or ['a collective'])[-1]}"


def _is_waiting(stack: Stack) -> bool:
    """Whether the innermost call is a wait for other ranks, or for the thread that communicates."""
    for frame in reversed(stack):
        if (file := _file(frame)) != threading.__file__:
            waits = file.startswith(PACKAGE) and ".wait(" in linecache.getline(file, frame[1])
            return waits or file == dist.distributed_c10d.__file__
    return False


def _file(frame: tuple[FrameType, int]) -> str:
    return frame[0].f_code.co_filename


def _place(frame: tuple[FrameType, int]) -> str:
    return f"`{frame[0].f_code.co_name}` ({_file(frame)}:{frame[1]})"
