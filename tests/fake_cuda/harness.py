"""Run a function on several ranks, each with a CUDA device: a GPU where torch has them, and otherwise the fake one."""

from __future__ import annotations

import contextlib
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing import forkserver
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from unittest import mock

import pytest
import torch

import lightning_pp
from tests.fake_cuda import nccl, runtime
from tests.fake_cuda.build import Unavailable, library_path
from tests.utils.harness import Machine, launch

_server = forkserver.ForkServer()
_server.set_forkserver_preload(["tests.fake_cuda.boot", "tests.utils.preload"])
_FAKE, _REAL = Machine(_server, "nccl"), Machine(forkserver, "nccl")


def require_fake_cuda() -> None:
    """Skip the test where the device cannot be built, or fail it if `REQUIRE_FAKE_CUDA` is set."""
    try:
        library_path()
    except Unavailable as reason:
        if os.environ.get("REQUIRE_FAKE_CUDA"):
            raise
        pytest.skip(f"no fake CUDA device: {reason}")


def launch_cuda(
    world: int, function: Callable[..., Any], *args: Any, worst: bool = False, gpus: int | None = None, **kwargs: Any
) -> list[Any]:
    """`launch`, where rank `r` has `cuda:r` and the default group is "nccl".

    On the fake device, a race between streams fails the test.

    Args:
        worst: On the fake device, each NCCL operation blocks its rank until its peers have issued theirs.
        gpus: How many GPUs the function uses, if not one for each rank.
    """
    if not torch.cuda.is_available():
        require_fake_cuda()
        return launch(world, _call, function, worst, *args, machine=_FAKE, **kwargs)
    if torch.cuda.device_count() < (gpus or world):
        pytest.skip(f"needs {gpus or world} GPUs")
    return launch(world, _call_on_gpu, function, *args, machine=_REAL, **kwargs)


def _call_on_gpu(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    torch.backends.cudnn.allow_tf32 = False  # Results are compared at float32's resolution.
    return function(*args, **kwargs)


def _call(function: Callable[..., Any], worst: bool, /, *args: Any, **kwargs: Any) -> Any:
    nccl.worst_device = worst
    if worst:  # The launch puts the environment back.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    nccl.log.clear()
    nccl.timed_waits.clear()
    result = function(*args, **kwargs)
    races = take_races()
    assert not races, "\n".join(dict.fromkeys(races))
    return result


def take_races() -> list[str]:
    """The races on this rank so far, which then no longer fail the test."""
    return torch.ops.fake_cuda.take_races().splitlines()


@contextlib.contextmanager
def host_syncs() -> Iterator[list[str]]:
    """On leaving, lists each time that the host has waited for the device, by the innermost line outside torch."""
    found: list[str] = []
    noted: SimpleQueue[str] = SimpleQueue()  # The package would take a list that grows in a step for a side effect.
    skipped = (str(Path(torch.__file__).parent), warnings.__file__, str(Path(__file__).parent))

    def note(message: Warning | str, *_: Any, **__: Any) -> None:
        if "called a synchronizing CUDA operation" in str(message):
            frame = next(frame for frame in traceback.extract_stack()[::-1] if not frame.filename.startswith(skipped))
            noted.put(f"{os.path.relpath(frame.filename, Path(lightning_pp.__file__).parents[1])}:{frame.lineno}")

    # A GPU's come as warnings. The fake device's come directly, so that no filter can hide them.
    with warnings.catch_warnings(), mock.patch.object(runtime, "warn", note):
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
            found += [noted.get() for _ in range(noted.qsize())]
