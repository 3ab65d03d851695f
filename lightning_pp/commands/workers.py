"""Running a function in processes of its own, until a deadline.

They are forked. A new interpreter would run an unguarded script again, and could not import a notebook's classes.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lightning_pp.commands.project import describe, quiet
from lightning_pp.errors import PipelineError, UnsupportedError


class WorkerError(PipelineError):
    """A worker raised something other than a refusal, or died."""


class CannotCheckError(UnsupportedError):
    """It is `check` that refuses, and not the strategy."""


def run_workers(function: Callable[[], None], count: int, deadline: float) -> None:
    """Call `function` on `count` CPU ranks of a new process group. Raises TimeoutError at the monotonic `deadline`."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise CannotCheckError("`check` forks its processes, which this system cannot. Run it on Linux or under WSL.")
    if torch.cuda.is_initialized() or dist.is_initialized():
        raise CannotCheckError(
            "`check` forks its processes, which is not safe once CUDA or a process group is in use. Call it before "
            "either is, or run `lightning-pp check`."
        )
    context, workers, pipes = multiprocessing.get_context("fork"), [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                ours, theirs = context.Pipe(duplex=False)
                worker = context.Process(target=_work, args=(function, rank, count, Path(folder), theirs))
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)  # Python's, about forking with threads.
                    worker.start()
                workers.append(worker)
                theirs.close()
                pipes[ours] = rank
            while pipes:
                ready: Any = wait(list(pipes), max(deadline - time.monotonic(), 0))
                if not ready:
                    raise TimeoutError
                _hear(ready[0], pipes.pop(ready[0]), Path(folder))
        finally:
            for worker in workers:
                worker.kill()
                worker.join()


def _hear(pipe: Connection, rank: int, folder: Path) -> None:
    with pipe:
        try:
            error = pipe.recv()
        except EOFError:
            last = (folder / f"{rank}.log").read_text(errors="replace").strip().splitlines()[-3:]
            message = f"rank {rank}'s process died, perhaps for lack of memory: each one holds the whole model"
            error = WorkerError("\n".join([message, *last]))
    if error is not None:
        raise error


def _work(function: Callable[[], None], rank: int, count: int, folder: Path, pipe: Connection) -> None:
    log = sys.stdout = sys.stderr = (folder / f"{rank}.log").open("w", buffering=1)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    # LOCAL_RANK tells Lightning that the processes exist already.
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(count), NODE_RANK="0", GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    outcome: Exception | None = None
    try:
        with quiet(), torch.enable_grad():
            store = dist.FileStore(str(folder / "store"), count)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
            function()
            dist.barrier()
    except UnsupportedError as error:
        outcome = (CannotCheckError if isinstance(error, CannotCheckError) else UnsupportedError)(str(error))
    except BaseException as error:
        outcome = WorkerError(describe(error))
    pipe.send(outcome)
    if outcome is not None:
        time.sleep(5)  # Were this process gone, its peers might report that before the cause is read.
    os._exit(0)
