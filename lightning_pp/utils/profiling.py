"""Saying what a rank is doing: to torch's profiler, to the debug log, and to the other ranks after a failure."""

from __future__ import annotations

import contextlib
import enum
import functools
import logging
from collections.abc import Callable
from types import CodeType
from typing import ParamSpec, TypeVar

import torch
import torch.distributed as dist

from lightning_pp.utils.torch_compat import is_profiling

logger = logging.getLogger("lightning_pp")
"""At the level DEBUG it tells each decision, on every rank."""


def _add_rank(record: logging.LogRecord) -> bool:
    if dist.is_initialized():
        record.msg = f"[rank {dist.get_rank()}] {record.msg}"
    return True


logger.addFilter(_add_rank)

_P = ParamSpec("_P")
_T = TypeVar("_T")
_NO_RANGE = contextlib.nullcontext()


class Phase(enum.Enum):
    """Work outside a schedule's actions. Its name is that of a profiler range, and its value is for messages."""

    VALIDATE_SETUP = "the comparison of options and loaders"
    REDISTRIBUTE = "the exchange of weights and buffers"
    SHARE_BATCH = "the sharing of a batch"
    TRIAL = "the trial of cutting a batch"
    VOTE = "the vote on whether a batch's result stands"
    REDUCE_GRADIENTS = "the gradient reduction"
    OPTIMIZER_STEP = "the optimizer step"
    ALL_GATHER_WEIGHTS = "the all-gather of weights"
    TIED_WEIGHTS = "the exchange of tied weights"
    CHECKPOINT = "saving or loading a checkpoint"


PHASES: dict[CodeType, Phase] = {}
"""By these, a phase is found in any thread's stack and in a traceback."""


def profiler_range(name: str) -> contextlib.AbstractContextManager[object]:
    return torch.profiler.record_function(f"lightning_pp::{name}") if is_profiling() else _NO_RANGE


def phase(which: Phase) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Mark a function as the work of a phase."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        PHASES[function.__code__] = which

        @functools.wraps(function)
        def in_range(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            with profiler_range(which.name.lower()):
                return function(*args, **kwargs)

        return in_range

    return decorate
