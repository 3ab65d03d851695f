"""Saying, from its stack, what a rank was doing when the run failed."""

from __future__ import annotations

import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary

import torch.distributed as dist

_PACKAGE = f"{Path(__file__).parents[1].as_posix()}/"
_DISTRIBUTED = f"{Path(dist.__file__).parent.as_posix()}/"
_LIBRARIES = (*{Path(sysconfig.get_path(name)).as_posix() for name in ("stdlib", "purelib", "platlib")}, "<")
# The first entry that is anywhere on the stack names the work.
_WORK = {
    "checkpoint/": "saving or loading a checkpoint",
    "sharding/master_weights.py": "the exchange of updated weights",
    "sharding/pending_gathers.py": "the exchange of updated weights",
    "sharding/": "the gradient reduction",
    "partition/tied_weights.py": "the exchange of tied weights",
    "partition/": "the exchange of weights and buffers",
    "strategy/validation.py": "the comparison of options and loaders",
}


def stack_of(thread: int) -> list[FrameSummary]:
    """The stack of `thread`, continued by that of the step to which it has passed its turn."""
    stacks = {ident: traceback.extract_stack(frame) for ident, frame in sys._current_frames().items()}
    own = list(stacks.pop(thread, []))
    if own and _module(own[-1]) == "replay/coroutine.py":
        for stack in stacks.values():
            if any(_module(frame) == "replay/coroutine.py" for frame in stack) and _module(stack[-1]) != _module(
                own[-1]
            ):
                return own + stack
    return own


def is_waiting(stack: Sequence[FrameSummary]) -> bool:
    """Whether the innermost call is a wait for other ranks."""
    if not stack:
        return False
    last = stack[-1]
    if _module(last) is not None:
        return ".wait(" in (last.line or "")
    in_lane = any(_module(frame) == "sharding/comm_stream.py" for frame in stack)
    return in_lane or _path(last).startswith(_DISTRIBUTED)


def describe_wait(stack: Sequence[FrameSummary]) -> str:
    modules = [module for frame in stack if (module := _module(frame))]
    work = next((work for prefix, work in _WORK.items() if any(m.startswith(prefix) for m in modules)), None)
    callers = [frame for frame in stack if not _path(frame).startswith(_DISTRIBUTED)]
    return f"waiting for other ranks in {work or (_place(callers[-1]) if callers else 'a collective')}"


def describe_place(stack: Sequence[FrameSummary]) -> str:
    """The innermost line of the user's code, and the innermost line of all."""
    own = [frame for frame in stack if not _path(frame).startswith((_PACKAGE, *_LIBRARIES))]
    return "in " + (", in ".join(dict.fromkeys(map(_place, [*own[-1:], *stack[-1:]]))) or "no Python code")


def _place(frame: FrameSummary) -> str:
    return f"`{frame.name}` ({frame.filename}:{frame.lineno})"


def _path(frame: FrameSummary) -> str:
    return Path(frame.filename).as_posix()


def _module(frame: FrameSummary) -> str | None:
    path = _path(frame)
    return path.removeprefix(_PACKAGE) if path.startswith(_PACKAGE) else None
