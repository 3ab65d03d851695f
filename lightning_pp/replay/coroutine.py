"""Suspending a step: each runs on a pooled thread, and exactly one thread runs at a time."""

from __future__ import annotations

import contextlib
import contextvars
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from lightning_pp.distributed.rank_status import STEP_THREAD
from lightning_pp.errors import UnsupportedError
from lightning_pp.replay.thread_locals import ThreadLocals
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.torch_compat import (
    EAGER_STANCE,
    dispatch_modes,
    export_profiler_state,
    is_profiling,
    own_fake_device_guard,
    pop_dispatch_mode,
    push_dispatch_mode,
    saved_tensors_hooks,
    swap_stance,
)
from lightning_pp.utils.torch_flags import (
    Flags,
    function_modes,
    read_flags,
    rebase_flags,
    set_function_modes,
    write_flags,
)

Context = Callable[[], contextlib.AbstractContextManager[object]]

_NOTHING = contextlib.nullcontext()


class Cancelled(BaseException):
    """Unwinds a suspended step that will never be resumed."""


class Environment:
    """What belongs to the thread that creates it, to be carried over to a worker. Each job runs inside a `context`."""

    def __init__(self, device: torch.device, context: Context = contextlib.nullcontext) -> None:
        self._context = context
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_cache_enabled())
            for kind in {"cpu", device.type}
            if torch.is_autocast_enabled(kind)
        ]
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._function_modes = function_modes()  # The default device is one.
        self._dispatch_modes = dispatch_modes()
        self._saving: Any = saved_tensors_hooks()
        self._locals = ThreadLocals()

    def run(self, function: Callable[[], None]) -> None:
        self._locals.adopt()
        torch.set_grad_enabled(self._grad)
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
        set_function_modes(self._function_modes)
        unusual = self._inference or self._autocast or self._dispatch_modes or self._saving
        try:
            with self._modes() if unusual else _NOTHING, self._context():
                function()
        finally:
            self._function_modes = function_modes()
            set_function_modes([])
        self._locals.hand_back()

    def take_back(self, before: contextvars.Context, after: contextvars.Context) -> None:
        """On the creating thread, once a job has ended: keep the context variables and default device that it set."""
        for variable, value in after.items():
            if before.get(variable, MISSING) is not value:
                variable.set(value)
        if self._function_modes != function_modes():
            set_function_modes(self._function_modes)

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._inference:
                stack.enter_context(torch.inference_mode())
            for kind, dtype, cache in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype=dtype, cache_enabled=cache))
            if self._saving:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self._saving))
            for mode in self._dispatch_modes:
                push_dispatch_mode(mode)
                stack.callback(pop_dispatch_mode)
            yield


class Worker:
    """A thread used as a coroutine. Two locks pass the turn back and forth."""

    def __init__(self) -> None:
        self.busy = False
        self._job: Callable[[], None] | None = None
        self._adopt_profiler: Callable[[], None] | None = None
        self._profiled = False
        self._error: BaseException | None = None
        self._cancelled = False
        self._flags: tuple[Flags, Flags] | None = None  # If a suspended job has changed some: its own, and the others'.
        self._turn, self._done = threading.Lock(), threading.Lock()
        self._turn.acquire()
        self._done.acquire()
        own_fake_device_guard()
        self._thread = threading.Thread(target=self._serve, name=STEP_THREAD, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        torch.init_num_threads()  # OpenMP's and MKL's thread counts are per thread, and start at all cores.
        while True:
            self._wait_for_turn()
            if self._cancelled or self._job is None:
                return
            try:
                self._job()
            except BaseException as error:
                self._error = error
            self._job, self.busy = None, False
            self._done.release()

    def _wait_for_turn(self) -> None:
        self._turn.acquire()
        if self._adopt_profiler is not None:
            adopt, self._adopt_profiler = self._adopt_profiler, None
            adopt()

    def assign(self, job: Callable[[Worker], None], environment: Environment) -> None:
        before, variables = contextvars.copy_context(), contextvars.copy_context()
        self._job, self.busy = partial(variables.run, environment.run, partial(job, self)), True
        self._take_back = partial(environment.take_back, before, variables)
        self._flags = None

    def resume(self) -> None:
        """Let the job run until it suspends or ends, and raise what it raised.

        What is global to the process is set here, since steps do not end in the order of a stack.
        """
        if (profiled := is_profiling()) or self._profiled:
            self._profiled, self._adopt_profiler = profiled, _export_profiler()
        outside = read_flags()
        if self._flags is not None:
            write_flags(rebase_flags(*self._flags, outside))
        self._stance = swap_stance(EAGER_STANCE)
        try:
            self._turn.release()
            self._done.acquire()
        finally:
            swap_stance(self._stance)
            self._flags = (own, outside) if self.busy and (own := read_flags()) != outside else None
            if self._flags is not None:
                write_flags(outside)
        if self._error is not None:
            error, self._error = self._error, None
            raise error
        if not self.busy:
            self._take_back()

    @property
    def thread_id(self) -> int | None:
        return self._thread.ident

    def call_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Called by the job, for an opaque block. Elsewhere nothing is compiled, so that every call is seen."""
        swap_stance(self._stance)
        try:
            return function(*args, **kwargs)
        finally:
            swap_stance(EAGER_STANCE)

    def suspend(self) -> None:
        """Called by the job."""
        if not self._profiled and is_profiling():  # The next micro-batch would start a second one, and torch crash.
            raise UnsupportedError(
                "A profiler was started inside the step, where micro-batches and stages take turns. Start it around "
                '`fit` or in a hook, or use `Trainer(profiler="pytorch")`, and mark the part with `record_function`.'
            )
        if not self._cancelled:
            self._done.release()
            self._wait_for_turn()
        if self._cancelled:
            raise Cancelled

    def close(self) -> None:
        self._cancelled = True
        for _ in range(100):  # Once to unwind the job, once to leave; a job that is still computing gets two seconds.
            if not self._thread.is_alive():
                break
            with contextlib.suppress(RuntimeError):
                self._turn.release()
            self._done.acquire(blocking=False)
            self._thread.join(0.02)


def _export_profiler() -> Callable[[], None] | None:
    """torch's profiler belongs to the thread that started it, and would not see a step."""
    try:
        return export_profiler_state()
    except (AttributeError, OSError):
        warnings.warn(
            "On this build of torch the profiler cannot follow a step onto its thread, so it misses the forward pass. "
            "Give it `experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True)`.",
            stacklevel=1,
        )
        return None


class Pool:
    def __init__(self) -> None:
        self._workers: list[Worker] = []

    def use(self, environment: Environment) -> None:
        self._environment = environment

    def assign(self, job: Callable[[Worker], None]) -> Worker:
        for worker in self._workers:
            if not worker.busy:
                break
        else:
            self._workers.append(worker := Worker())
        worker.assign(job, self._environment)
        return worker

    def close(self) -> None:
        flags = read_flags()  # A step that is unwound restores those that it found, out of turn.
        while self._workers:
            self._workers.pop().close()
        write_flags(flags)
