"""Runs reductions in order, overlapped with the backward pass."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

import torch
from torch import Tensor

from lightning_pp.utils.profiling import Phase, phase

# In seconds. After a failure, the thread may be waiting for a peer that will never come.
_LONGEST_JOIN = 2.0


@dataclass
class _Job:
    run: Callable[[], None] | None
    held: Tensor | None  # The buffer that it works on.
    done: threading.Event = field(default_factory=threading.Event)
    event: torch.cuda.Event | None = None
    error: BaseException | None = None


class CommStream:
    """An ordered queue whose `submit` never waits for another rank.

    A job is plain blocking code (cast, exchange, add), so only one job's scratch memory exists at a time. On CUDA it
    runs on a stream of its own. Collectives that block the host, as gloo's do, need a thread as well.
    """

    def __init__(self, device: torch.device, *, threaded: bool) -> None:
        self._device = device
        self._threaded = threaded
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._jobs: deque[_Job] = deque()
        self._queue: SimpleQueue[_Job | None] | None = None
        self._thread: threading.Thread | None = None

    def submit(self, run: Callable[[], None], held: Tensor) -> None:
        """Start `run` after the work queued so far. What it refers to stays alive until it has been waited for."""
        job = _Job(run, held)
        if self._stream is not None:
            job.event = torch.cuda.current_stream(self._device).record_event()
        self._jobs.append(job)
        if not self._threaded:
            _execute(job, self._stream)
            job.done.set()
            return
        if self._queue is None:
            if self._thread is not None:
                self._thread.join()  # Two threads would not keep the jobs in order.
            self._queue = SimpleQueue()
            arguments = (self._queue, self._stream)
            # A daemon, because after a peer's failure it may be stuck in a collective.
            self._thread = threading.Thread(target=_serve, args=arguments, name="lightning_pp-reduce", daemon=True)
            self._thread.start()
        self._queue.put(job)

    @phase(Phase.REDUCE_GRADIENTS)
    def wait(self, *, keep: int = 0) -> None:
        """Wait for all but the newest `keep` jobs. On CUDA it is the current stream that waits."""
        while len(self._jobs) > keep:
            job = self._jobs.popleft()
            job.done.wait()
            if job.error is not None:
                raise job.error
            if job.event is not None:
                torch.cuda.current_stream(self._device).wait_event(job.event)
            job.run = job.held = None

    def rest(self) -> None:
        """End the thread once its jobs are done. The next `submit` starts another."""
        if self._queue is not None and self._thread is not None:
            self._queue.put(None)
            self._thread.join(_LONGEST_JOIN)
            self._queue = None

    def close(self) -> None:
        """Stop without waiting for other ranks."""
        if self._queue is not None:
            self._queue.put(None)
            self._queue = None
        for job in self._jobs:
            if self._stream is not None and job.held is not None:
                job.held.record_stream(self._stream)
        self._jobs.clear()


def _execute(job: _Job, stream: torch.cuda.Stream | None) -> None:
    assert job.run is not None
    if stream is None:
        job.run()
        return
    assert job.event is not None
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        stream.wait_event(job.event)
        job.run()
        job.event = stream.record_event()


def _serve(queue: SimpleQueue[_Job | None], stream: torch.cuda.Stream | None) -> None:
    torch.init_num_threads()  # OpenMP's thread count is per thread, and starts at all cores.
    error = None
    while (job := queue.get()) is not None:
        # After a failure the collectives no longer match the peers', so none may follow.
        if error is None:
            try:
                _execute(job, stream)
            except BaseException as caught:
                error = caught
        job.error = error
        job.done.set()
