"""Run a function on several gloo ranks, with a time limit.

Workers are forked from a server that has done the slow imports, so they start in milliseconds. Even so, a new process's
first fit costs about twice its second, so a test file may ask for the `shared_workers` fixture: its calls then run on
the same processes, until one fails. Such tests must undo what they patch, or use `launch_fresh`.
"""

import contextlib
import faulthandler
import gc
import logging
import multiprocessing
import os
import pickle
import random
import socket
import tempfile
import threading
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.utils.preload"])
_idle = None  # Inside `sharing_workers`, the workers that wait for another call, by machine and number of ranks.
_LOGGERS = ["", "lightning", "lightning.pytorch", "lightning.pytorch.utilities.rank_zero", "pytorch_lightning"]


@dataclass
class Failure:
    """What a rank raised, or how it died."""

    kind: str
    message: str
    traceback: str = ""


@dataclass(frozen=True)
class Machine:
    """The server from which workers are forked, and the backend of their default group."""

    server: object
    backend: str


_HOST = Machine(forkserver, "gloo")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _isolated():
    """Put back the settings of the process that tests and Lightning change as a matter of course."""
    environment, python_state, numpy_state = dict(os.environ), random.getstate(), np.random.get_state()
    loggers = [(logger, logger.level, list(logger.handlers)) for logger in map(logging.getLogger, _LOGGERS)]
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        yield
    os.environ.clear()
    os.environ.update(environment)
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    for logger, level, handlers in loggers:
        logger.setLevel(level)
        logger.handlers[:] = handlers
    if torch._dynamo.convert_frame.FRAME_COUNTER:  # Past a limit of recompilations, blocks would silently run eagerly.
        torch._dynamo.reset()


def _start_group(backend, path, rank, world):
    device = torch.device("cuda", rank) if backend == "nccl" else None
    if device:
        torch.cuda.set_device(device)
    store, timeout = dist.FileStore(path, world), timedelta(seconds=120)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout, device_id=device)
    return dist.group.WORLD


def _has_other_threads():
    """Autograd's device threads, which Python did not start, do not count. Nor do those that serve shards."""
    threads = [thread for thread in threading.enumerate() if thread.name != "lightning_pp-shards"]
    return sum(not isinstance(thread, threading._DummyThread) for thread in threads) > 1


def _serve(rank, world, port, backend, store, pipe):
    """Answer each call with its result, and whether this process is fit for another."""
    # LOCAL_RANK tells Lightning that the processes exist already.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(world), NODE_RANK="0")
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    # Otherwise gloo's thread preempts the holder of a lock, and then spins on that lock.
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    group = None
    while True:
        try:  # Stay alive until the test ends us: peers must not depend on this process's death.
            folder, limit, call = pipe.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        os.chdir(folder)
        faulthandler.dump_traceback_later(limit - 1)  # Shows where a hang is.
        try:
            if store and group is None:
                group = _start_group(backend, store, rank, world)
            gc.collect()
            gc.freeze()  # The package's collections then skip what earlier calls have left.
            with _isolated():
                function, args, kwargs = pickle.loads(call)
                result = function(*args, **kwargs)
            reply = pickle.dumps((result, dist.group.WORLD is group and not _has_other_threads()))
        except BaseException as error:
            message = "\n".join([str(error), *getattr(error, "__notes__", [])])
            reply = pickle.dumps((Failure(type(error).__name__, message, traceback.format_exc()), False))
        faulthandler.cancel_dump_traceback_later()
        pipe.send_bytes(reply)


class _Workers:
    """One process for each rank. They are `reusable` after a call that all of them have finished cleanly."""

    def __init__(self, machine, world, init):
        self.reusable = False
        self._folder, self._processes, self._pipes = tempfile.TemporaryDirectory(), [], []
        port, store = free_port(), init and os.path.join(self._folder.name, "store")
        for rank in range(world):
            ours, theirs = _context.Pipe()
            arguments = (rank, world, port, machine.backend, store, theirs)
            self._processes.append(_context.Process(target=_serve, args=arguments))
            # multiprocessing knows of only one server.
            with mock.patch.object(forkserver, "connect_to_new_process", machine.server.connect_to_new_process):
                self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, call, limit, may_fail):
        self.reusable, results, clean = False, {}, {}
        folder = tempfile.mkdtemp(dir=self._folder.name)
        for pipe in self._pipes:
            pipe.send((folder, limit, call))
        deadline = time.monotonic() + limit
        while waiting := {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in results}:
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            assert ready, f"ranks {list(waiting.values())} hung for {limit} s; the others: {results}"
            for pipe in ready:
                rank = waiting[pipe]
                try:
                    results[rank], clean[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    results[rank], clean[rank] = Failure("died", "the process died"), False
                if isinstance(failure := results[rank], Failure) and not may_fail:
                    raise AssertionError(f"rank {rank} failed:\n{failure.traceback or failure.message}")
        self.reusable = all(clean.values())
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._folder.cleanup()


@contextlib.contextmanager
def sharing_workers():
    """Inside, `launch` keeps its processes for the next call with as many ranks."""
    global _idle
    outer, _idle = _idle, {}
    try:
        yield
    finally:
        for workers in _idle.values():
            workers.close()
        _idle = outer


def launch(world, function, *args, limit=120, may_fail=False, init=True, machine=_HOST, **kwargs):
    """Call the module-level `function` on `world` ranks, in a shared scratch folder, and return each rank's result.

    With `may_fail`, a rank that raises or dies gives a `Failure`; otherwise it fails the test. With `init=False` the
    default process group is left for Lightning to start. Either always gets new processes.
    """
    call = pickle.dumps((function, args, kwargs))
    shared = _idle is not None and init and not may_fail
    key = machine, world
    workers = _idle.pop(key) if shared and key in _idle else _Workers(machine, world, init)
    try:
        return workers.run(call, limit, may_fail)
    finally:
        if shared and workers.reusable:
            _idle[key] = workers
        else:
            workers.close()


def launch_fresh(*args, **kwargs):
    """`launch` on processes that run nothing else, for a function that leaves them changed or needs them untouched."""
    with sharing_workers():
        return launch(*args, **kwargs)
