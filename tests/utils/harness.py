"""Run a function on several gloo ranks, with a time limit.

Workers are forked from a server that has done the slow imports, so each call gets fresh processes in milliseconds.
"""

import faulthandler
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.utils.preload"])


@dataclass
class Failure:
    """What a rank raised, or how it died."""

    kind: str
    message: str
    traceback: str = ""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _worker(rank, world, port, folder, init, limit, call, pipe):
    # LOCAL_RANK tells Lightning that the processes exist already.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(world), NODE_RANK="0")
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    os.chdir(folder)
    torch.set_num_threads(1)
    if hasattr(
        os, "SCHED_BATCH"
    ):  # Otherwise gloo's thread preempts the holder of a lock, and then spins on that lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    warnings.simplefilter("ignore")
    faulthandler.dump_traceback_later(limit - 1)  # Shows where a hang is.
    try:
        if init:
            store = dist.FileStore(os.path.join(folder, "store"), world)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=120))
        function, args, kwargs = pickle.loads(call)
        result = pickle.dumps(function(*args, **kwargs))
    except BaseException as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", [])])
        result = pickle.dumps(Failure(type(error).__name__, message, traceback.format_exc()))
    faulthandler.cancel_dump_traceback_later()
    pipe.send_bytes(result)
    pipe.poll(600)  # Stay alive until the test ends us: peers must not depend on this process's death.
    os._exit(0)


def launch(world, function, *args, limit=120, may_fail=False, init=True, **kwargs):
    """Call the module-level `function` on `world` ranks, in a shared scratch folder, and return each rank's result.

    With `may_fail`, a rank that raises or dies gives a `Failure`; otherwise it fails the test. With `init=False` the
    default process group is left for Lightning to start.
    """
    call, port = pickle.dumps((function, args, kwargs)), free_port()
    results, workers, pipes = {}, [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world):
                ours, theirs = _context.Pipe()
                arguments = rank, world, port, folder, init, limit, call, theirs
                workers.append(_context.Process(target=_worker, args=arguments))
                workers[-1].start()
                theirs.close()
                pipes[ours] = rank
            deadline = time.monotonic() + limit
            while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
                ready = wait(waiting, max(0, deadline - time.monotonic()))
                assert ready, f"ranks {[pipes[pipe] for pipe in waiting]} hung for {limit} s; the others: {results}"
                for pipe in ready:
                    try:
                        result = pickle.loads(pipe.recv_bytes())
                    except (EOFError, ConnectionError):
                        result = Failure("died", "the process died")
                    results[pipes[pipe]] = result
                    if isinstance(result, Failure) and not may_fail:
                        raise AssertionError(f"rank {pipes[pipe]} failed:\n{result.traceback or result.message}")
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
    return [results[rank] for rank in range(world)]
