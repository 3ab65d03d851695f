"""What the runs of one rank share, and the ways by which the user's code enters them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_pp.errors import UnsupportedError
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.replay.attributes import plain_setattr
from lightning_pp.replay.coroutine import Environment, Pool, Worker
from lightning_pp.replay.profiler import StepProfile, StepProfiler
from lightning_pp.replay.refs import EVERYWHERE, QUERIES, RefTable, RemoteTensor
from lightning_pp.replay.run import MicrobatchRun
from lightning_pp.replay.signature import name_of
from lightning_pp.replay.watcher import Watcher
from lightning_pp.utils.patching import MISSING
from lightning_pp.utils.torch_compat import (
    EAGER_STANCE,
    DisableTorchFunctionSubclass,
    function_mode_at,
    function_mode_count,
    pop_function_mode,
    push_function_mode,
    swap_stance,
)

# Every rank makes these calls for itself: they set the thread's state, and no tensor depends on them.
SETTINGS = ("_set_grad_enabled", "device", "_record_function")
# Of a tensor that the step made, only the rank that made it knows these. Of any other, each rank does.
_PROPERTIES = {
    *("requires_grad", "requires_grad=", "requires_grad_", "is_leaf", "grad_fn", "_version", "is_inference"),
    *("layout", "is_sparse", "is_nested", "is_contiguous", "stride", "storage_offset"),
}
_MIRRORS = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_COMPARISONS = {name: plain for plain in _MIRRORS for name in (plain, f"__{plain}__")}
_DIFFERENTIATION = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class ReplaySession:
    """`fetch(rank, serial, number)` asks another pipeline rank for what its `serve` gives."""

    def __init__(self, model_blocks: ModelBlocks, placement: Placement, rank: int, device: torch.device) -> None:
        self.model_blocks, self.rank, self.device = model_blocks, rank, device
        self.size = max(placement.ranks) + 1
        self.weight_indices = {id(weight.tensor): index for index, weight in enumerate(model_blocks.weights)}
        self.modules = list(model_blocks.model.modules())
        self.module_indices = {id(module): index for index, module in enumerate(self.modules)}
        self.table = RefTable()
        self.mode = _Mode(self)
        self.current: MicrobatchRun | None = None
        self.first_serial = 0
        self.keeps_last_results = False
        self.fetch: Callable[[int, int, int], Tensor | None] = lambda *_: None
        self._serial = 0
        self._pool = Pool()
        self._environment: Environment | None = None
        self._runs: dict[int, MicrobatchRun] = {}
        self._stance = EAGER_STANCE
        self.place(placement)

    def place(self, placement: Placement) -> None:
        self.placement = placement
        self.exclusive = [len(holders) == 1 for holders in placement.holders]

    def begin(self, environment: Environment) -> None:
        """Start a batch. The ranks have finished the one before, so nobody can ask for its tensors any more."""
        self._environment, self.first_serial, self._runs = environment, self._serial, {}

    def new_run(
        self,
        step: Callable[[], Any],
        profile: StepProfile,
        profiler: StepProfiler | None = None,
        watcher: Watcher | None = None,
    ) -> MicrobatchRun:
        run = self._runs[self._serial] = MicrobatchRun(self, self._serial, step, profile, profiler, watcher)
        self._serial += 1
        return run

    def serve(self, serial: int, number: int) -> Tensor | None:
        """Called on the sideline's thread. A tensor that was asked for once is sent unasked from then on."""
        if (run := self._runs.get(serial)) is None:
            return None
        run.profile.requested.add(number)
        return run.values.kept.get(number, run.last_results.get(number))

    def start(self, job: Callable[[], None]) -> Worker:
        environment = self._environment
        assert environment is not None
        return self._pool.assign(lambda: environment.run(job))

    def resume(self, run: MicrobatchRun, worker: Worker) -> None:
        """Let a step run. What is global to the process is set here, since steps do not end in the order of a stack."""
        assert self._environment is not None
        dtype = torch.get_default_dtype()
        if dtype is not self._environment.default_dtype:
            torch.set_default_dtype(self._environment.default_dtype)
        self._stance = swap_stance(EAGER_STANCE)  # Only whole blocks run compiled.
        self.current, RemoteTensor.resolve = run, self.resolve
        try:
            worker.resume()
        finally:
            self.current, RemoteTensor.resolve = None, None
            swap_stance(self._stance)
            if dtype is not self._environment.default_dtype:
                torch.set_default_dtype(dtype)

    def resolve(self, ghost: Tensor) -> None:
        if self.current is not None and (ref := self.current.values.own(ghost)) is not None:
            self.current.values.resolve(ref)

    def close(self) -> None:
        self._pool.close()
        self._runs = {}

    # On a worker thread.

    def enter(self, run: MicrobatchRun, handler: Callable[..., Any], *args: Any) -> Any:
        """Call the relay's own code from the user's, with the function mode out of the way."""
        top = pop_function_mode() if function_mode_count() else None
        if top is not None and top is not self.mode:
            push_function_mode(top)
        run.paused = True
        try:
            return handler(run, *args)
        finally:
            run.paused = False
            if top is self.mode:
                push_function_mode(top)

    def taped(self, run: MicrobatchRun, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call the user's code from the relay's, with every torch call seen."""
        stack = [function_mode_at(i) for i in range(function_mode_count())]
        run.paused = False
        try:
            if self.mode in stack:
                return function(*args, **kwargs)
            with self.mode:
                return function(*args, **kwargs)
        finally:
            run.paused = True

    def untaped(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        swap_stance(self._stance)
        try:
            return function(*args, **kwargs)
        finally:
            swap_stance(EAGER_STANCE)

    def set_attribute(self, run: MicrobatchRun, index: int, name: str, value: Any) -> None:
        module = self.modules[index]
        if isinstance(getattr(type(module), name, None), property):  # Its setter does the writing.
            return plain_setattr(module, name, value)
        old = getattr(module, name, MISSING)
        paused, run.paused = run.paused, True
        try:
            plain_setattr(module, name, value)
            if not isinstance(value, nn.Module):
                run.set_attribute(module, index, name, old, value)
        finally:
            run.paused = paused


class _Mode(TorchFunctionMode):
    def __init__(self, relay: ReplaySession) -> None:
        super().__init__()
        self._relay = relay

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self._relay.current
        kwargs = kwargs or {}
        if run is None or run.paused:
            return func(*args, **kwargs)
        if func in QUERIES:
            if run.profiler and args:
                run.profiler.query(run, args[0])
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        name = name_of(func)
        if name.startswith(SETTINGS):
            return func(*args, **kwargs)
        if name in _PROPERTIES and args and ((ref := run.values.own(args[0])) is None or ref.stage == EVERYWHERE):
            if name in ("requires_grad=", "requires_grad_") and isinstance(args[0], nn.Parameter):
                run.note_freezing(args[0])
            return func(*args, **kwargs)
        if func in _DIFFERENTIATION:
            raise UnsupportedError(
                f"The step calls `{name}`, but its graph is spread over the ranks of a pipeline. "
                "Use `pipeline_parallel_size=1`, which keeps the sharded optimizer."
            )
        run.paused = True
        try:
            if name in _COMPARISONS and len(args) == 2 and isinstance(args[1], Tensor) and not kwargs:
                # Python mirrors a comparison whose right side is of a subclass, as stand-ins are on some ranks.
                name, (left, right) = _COMPARISONS[name], run.describe(name, args, None).key[1]
                name, args = (name, args) if repr(left) <= repr(right) else (_MIRRORS[name], args[::-1])
                func = getattr(Tensor, name)
            return run.call(name, func, args, kwargs)
        finally:
            run.paused = False
