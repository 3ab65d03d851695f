"""Calls a job on one process for each rank, with a time limit."""

from __future__ import annotations

import faulthandler
import importlib
import multiprocessing
import os
import signal
import socket
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from gpu_check.plan import Layout

_LOG_LINES = 60
_context = multiprocessing.get_context("forkserver")


class RankFailure(Exception):
    """A rank raised, died or `hung`. `details` has its traceback or the end of its output."""

    def __init__(self, summary: str, details: str, *, hung: bool = False) -> None:
        super().__init__(summary)
        self.details, self.hung = details, hung


class Ranks:
    """The processes serve one call after another, and are replaced after a failure or for another layout."""

    def __init__(self, *, fake: bool) -> None:
        # A process that has started CUDA must not fork, and importing torch does not start it.
        _context.set_forkserver_preload(["tests.fake_cuda.boot", "gpu_check.jobs"] if fake else ["torch"])
        self._fake = fake
        self._folder = tempfile.TemporaryDirectory(prefix="gpu-check-")
        self._layout: Layout | None = None
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []

    def call(self, layout: Layout, job: str, arguments: dict[str, Any], limit: float) -> Any:
        """Returns rank 0's result of the function `job` in `jobs`, which runs in a new folder."""
        deadline = time.monotonic() + limit
        folder = tempfile.mkdtemp(dir=self._folder.name)
        results: dict[int, Any] = {}
        try:
            if layout != self._layout:
                self._start(layout)
            for pipe in self._pipes:
                pipe.send((folder, job, arguments, limit))
            while waiting := [rank for rank in range(layout.ranks) if rank not in results]:
                ready = wait([self._pipes[rank] for rank in waiting], max(0, deadline - time.monotonic()))
                if not ready:
                    raise RankFailure(f"no end after {limit:.0f} s", self._stacks(waiting), hung=True)
                results |= {rank: self._result(rank) for rank in waiting if self._pipes[rank] in ready}
        except RankFailure:
            self._stop()
            raise
        return results[0]

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def _start(self, layout: Layout) -> None:
        self._stop()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        for rank in range(layout.ranks):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(rank, layout, self._fake, port, self._log(rank), theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
        for rank in range(layout.ranks):
            self._result(rank)  # From now on it can be asked for its stack.
        self._layout = layout

    def _stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join(10)
        self._layout, self._processes, self._pipes = None, [], []

    def _result(self, rank: int) -> Any:
        try:
            result, summary, details = self._pipes[rank].recv()
        except (EOFError, ConnectionError):
            raise RankFailure(f"rank {rank} died", self._output(rank)) from None
        if summary:
            raise RankFailure(f"rank {rank}: {summary}", details)
        return result

    def _stacks(self, ranks: list[int]) -> str:
        for process in (self._processes[rank] for rank in ranks):
            if process.pid and process.is_alive():
                os.kill(process.pid, signal.SIGUSR2)
        time.sleep(1)
        return "\n".join(f"Rank {rank}:\n{self._output(rank)}" for rank in ranks)

    def _log(self, rank: int) -> Path:
        return Path(self._folder.name, f"rank-{rank}.log")

    def _output(self, rank: int) -> str:
        lines = self._log(rank).read_text(errors="replace").splitlines() if self._log(rank).exists() else []
        return "\n".join(lines[-_LOG_LINES:])


def _serve(rank: int, layout: Layout, fake: bool, port: int, log: Path, pipe: Connection) -> None:
    with log.open("w") as file:  # What Lightning and NCCL print would break up the table.
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, all_threads=False)
    # LOCAL_RANK tells Lightning that the processes exist already. Inside a SLURM job, its job name "bash" does.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0", SLURM_JOB_NAME="bash")
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(layout.ranks))
    if layout.one_queue:
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    pipe.send((None, "", ""))
    while True:
        try:
            folder, job, arguments, limit = pipe.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        signal.alarm(int(limit) + 30)  # Frees the GPU even if the main process has been killed.
        os.chdir(folder)
        try:
            if fake:  # The server passes over an import that fails, and this one says why it does.
                importlib.import_module("tests.fake_cuda.boot")
            jobs = importlib.import_module("gpu_check.jobs")
            pipe.send((getattr(jobs, job)(jobs.Rank(rank, layout, fake), **arguments), "", ""))
        except BaseException as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            pipe.send((None, summary[:200], "\n".join(traceback.format_exc().splitlines()[-_LOG_LINES:])))
