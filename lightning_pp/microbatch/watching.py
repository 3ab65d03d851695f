"""The base of all that follow a step's torch calls: the survey, the tracer, the dry run and the bystander."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from lightning_pp.microbatch.calls import Args, Counts, Function, Kwargs, Obstacle, Proceed, TorchCall, run_as_root
from lightning_pp.microbatch.laboratory import Laboratory
from lightning_pp.microbatch.operations import READS
from lightning_pp.utils.trees import map_leaves

_T = TypeVar("_T")
_CASTS = frozenset({"bool", "int", "float"})


class MetricCall(NamedTuple):
    method: Function
    arguments: tuple[Args, Kwargs]  # By position and by keyword.


class Labels(Generic[_T]):
    """A label for each tensor, which does not keep it alive."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[weakref.ref[Tensor], _T]] = {}

    def get(self, tensor: Tensor) -> _T | None:
        found = self._found.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else None

    def set(self, tensor: Tensor, label: _T) -> None:
        self._found[id(tensor)] = weakref.ref(tensor), label


class Watcher:
    """Sees one step. Whoever runs the step brings each torch call, block and autograd function here.

    Attributes:
        tolerant: An exception ends the step quietly on all ranks, and leaves its message in `failure`.
        forfeits: The step gets no backward pass.
        hidden: How many calls are open whose inside is not followed. A step that is not `followed` counts as one.
    """

    may_run_again = False  # Its batch is taken back if it fails.
    computes = True  # If not, it answers all calls itself.

    def __init__(self, *, tolerant: bool, laboratory: Laboratory | None = None, followed: bool = True) -> None:
        self.tolerant, self.laboratory, self.hidden = tolerant, laboratory, int(not followed)
        self.failure: str | None = None
        self.forfeits = self.in_metric = False
        self.metric_calls: list[MetricCall] = []
        self._counts: Counts = {}

    def run(self, step: Callable[[], Any]) -> Any:
        with self.laboratory or contextlib.nullcontext():
            return run_as_root(step)

    def fail(self, error: Exception | None) -> None:
        if error is not None:
            line = (str(error).strip().splitlines() or [""])[0][:200]
            self.failure = line if isinstance(error, Obstacle) else f"the step raises {type(error).__name__} ({line})"
        self.forfeits = True

    def call(self, name: str, function: Function, args: Args, kwargs: Kwargs, proceed: Proceed) -> Any:
        if name == "__contains__" and len(args) == 2 and type(args[1]) in (int, float):
            # As torch makes it. `any` of the batch's own values can be computed on all rows.
            found = self.call("any", Tensor.any, (self.call("eq", Tensor.eq, args, {}, proceed),), {}, proceed)
            return self.call("__bool__", Tensor.__bool__, (found,), {}, proceed)
        if self.tolerant and name.startswith("distributed."):
            group = kwargs.get("group")
            if not self.in_metric or group is None or group.size() > 1:  # Another replica may have been stopped.
                raise Obstacle(f"the step calls `{name}`")
        if self.laboratory is not None:
            self.laboratory.before(name, args, kwargs, self.label, followed=not self.hidden)
        if self.hidden:
            return proceed(name, function, args, kwargs)
        call = TorchCall(name, args, kwargs, self._counts)
        if call.name in READS and name not in _CASTS:
            return self._read(call, partial(proceed, name, function, args, kwargs))
        return self._operate(call, function, proceed)

    def function(self, name: str, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        """An autograd function has a backward pass of its own, so nothing inside it may be changed."""
        if self.hidden:
            return proceed()
        return self._enclosed(TorchCall(name, args, kwargs, self._counts), proceed)

    def block(self, index: int, args: Args, kwargs: Kwargs, proceed: Callable[[], Any]) -> Any:
        if self.hidden:
            return proceed()
        return self._block(TorchCall(f"block {index}", args, kwargs, self._counts, sited=False), index, proceed)

    def unseen(self, work: Callable[[], Any]) -> Any:
        self.hidden += 1
        try:
            return work()
        finally:
            self.hidden -= 1

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy for a report, which later in-place changes to `tensor` do not reach."""
        return self.unseen(tensor.clone) if self.computes else tensor

    def left_behind(self, tensors: list[Tensor]) -> None:
        """An opaque block has made or changed these, besides its output."""

    def opens(self, block: int) -> bool:
        """Whether the calls inside a block have to be seen."""
        return True

    def label(self, tensor: Tensor) -> object:
        """What is known about a tensor of the step. None for any other."""
        return None

    def metric(self, method: Function, args: Args, kwargs: Kwargs) -> Any:
        """The outermost call of a metric's method."""
        self.in_metric = True
        try:
            with self.laboratory.allowing_writes() if self.laboratory else contextlib.nullcontext():
                return self._metric(method, args, kwargs)
        finally:
            self.in_metric = False

    def read_metric(self, metric: object, name: str) -> None:
        """The step reads an attribute that holds the state of a metric."""

    def _metric(self, method: Function, args: Args, kwargs: Kwargs) -> Any:
        """Make the call without following it, and keep copies of its arguments."""
        self.metric_calls.append(MetricCall(method, map_leaves((args, kwargs), Tensor, self.copy)))
        return self.unseen(partial(method, *args, **kwargs))

    def _operate(self, call: TorchCall, function: Function, proceed: Proceed) -> Any:
        raise NotImplementedError

    def _read(self, call: TorchCall, read: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _enclosed(self, call: TorchCall, proceed: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def _block(self, call: TorchCall, index: int, proceed: Callable[[], Any]) -> Any:
        raise NotImplementedError
