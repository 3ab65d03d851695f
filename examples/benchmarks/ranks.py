"""What the benchmarks share: running a function on several gloo ranks of this machine, and printing a table."""

from __future__ import annotations

import logging
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

QUIET: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
"""Trainer flags that turn off everything but training."""

# Each rank is a fresh process, forked from a server that has done the slow imports.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "lightning_pp"])


class RankError(RuntimeError):
    """A rank raised or died. The message has its traceback."""


def run_ranks(function: Callable[..., Any], world: int, *args: Any, limit: float = 900) -> list[Any]:
    """Call the module-level `function(*args)` on `world` ranks with one thread each, and return their results.

    The default process group is ready, and a Trainer with `devices=world` starts no processes of its own.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    results: dict[int, Any] = {}
    workers, pipes = [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world):
                ours, theirs = _context.Pipe()
                place = rank, world, port, os.path.join(folder, "store"), limit
                worker = _context.Process(target=_rank, args=(*place, theirs, function, args))
                worker.start()
                theirs.close()
                workers.append(worker)
                pipes[ours] = rank
            deadline = time.monotonic() + limit
            while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
                if not (ready := wait(waiting, max(0, deadline - time.monotonic()))):
                    raise TimeoutError(f"Ranks {[pipes[pipe] for pipe in waiting]} did not finish in {limit} s.")
                for pipe in (pipe for pipe in waiting if pipe in ready):
                    results[pipes[pipe]] = _result(pipe, pipes[pipe])
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
    return [results[rank] for rank in range(world)]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is known."""
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def _result(pipe: Connection, rank: int) -> Any:
    try:
        failure, result = pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        failure, result = "The process died.", None
    if failure:
        raise RankError(f"Rank {rank} failed:\n{failure}")
    return result


def _rank(
    rank: int,
    world: int,
    port: int,
    store: str,
    limit: float,
    pipe: Connection,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    # LOCAL_RANK tells Lightning that the processes exist already.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(world), NODE_RANK="0")
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    signal.alarm(int(limit) + 10)  # Ends this rank even if the parent was killed.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)
    try:
        timeout = timedelta(seconds=limit)
        dist.init_process_group(
            "gloo", store=dist.FileStore(store, world), rank=rank, world_size=world, timeout=timeout
        )
        message = pickle.dumps((None, function(*args)))
    except BaseException:
        message = pickle.dumps((traceback.format_exc(), None))
    pipe.send_bytes(message)
    pipe.poll(None)  # A peer may still be reading from this rank.
    os._exit(0)
