"""`self.log` under micro-batches and pipelines: a batch logs once."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_pp.engine.engine import Engine
from lightning_pp.microbatch.merging import mean
from lightning_pp.replay.calls import call_log
from lightning_pp.replay.thread_locals import StepLocal
from lightning_pp.strategy import lightning_compat
from lightning_pp.utils.patching import Patch, Patches


@dataclass
class LogCall:
    """For a metric, `batch_value` and `batch_state` are those of its last `forward`."""

    module: Any
    name: str
    value: Any
    options: dict[str, Any]
    batch_value: Any = None
    batch_state: dict[str, Any] | None = None

    def issue(self) -> None:
        if isinstance(self.value, Metric):
            lightning_compat.set_batch_value(self.value, self.batch_value)
        self.module.log(self.name, self.value, **self.options)

    def read_batch_value(self) -> None:
        if isinstance(self.value, Metric):
            self.batch_value = lightning_compat.batch_value(self.value)


class _StepLog(StepLocal):
    """Each suspended step has a thread of its own. `states` are the metrics' `batch_state`s, by `id`."""

    calls: list[LogCall] | None = None

    def begin(self, calls: list[LogCall] | None) -> None:
        self.calls = calls
        self.states: dict[int, dict[str, Any]] = {}


_step_log = _StepLog()  # Only one, since each new `threading.local` costs a search of the heap.


class LogCollector:
    """Keeps the `self.log` calls of each micro-batch, in place of making them.

    Attributes:
        from_backward: The calls that hooks have made in this rank's backward passes, with their times.
    """

    def __init__(self, engine: Engine) -> None:
        model, self._session, self._watcher = engine.model.module, engine.runtime.session, engine.current_watcher
        self.modules = [module for module in model.modules() if lightning_compat.is_lightning_module(module)]
        self._metrics = [module for module in model.modules() if isinstance(module, Metric)]
        self._positional = list(inspect.signature(type(model).log).parameters)[3:]  # type: ignore[attr-defined]
        self._at_once = False
        self._transport = engine.runtime.transport
        self.from_backward: list[tuple[float, LogCall]] = []

    def into(self, calls: list[LogCall], step: Callable[..., Any], *args: Any) -> Any:
        _step_log.begin(calls)
        try:
            return step(*args)
        finally:
            _step_log.begin(None)

    def pending(self) -> list[LogCall] | None:
        """The calls so far of the step that this thread is running. None if it is running none."""
        return _step_log.calls

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """A whole batch without a pipeline has no need to wait."""
        self._at_once = True
        try:
            yield
        finally:
            self._at_once = False

    def issue_pending(self) -> None:
        calls = _step_log.calls
        while calls:
            call = calls.pop(0)
            type(call.module).log(call.module, call.name, call.value, **call.options)

    def take_from_backward(self, parts: int) -> list[LogCall]:
        """Those of all ranks, in their order. Of a batch in several `parts`, one for each name. Collective."""
        timed, self.from_backward = self.from_backward, []
        own = [(at, self._plain(call)) for at, call in timed if _is_number(call.value)]
        for rank, theirs in enumerate(self._transport.all_gather(own) if self._transport.size > 1 else ()):
            for at, (index, name, value, options) in theirs if rank != self._transport.rank else ():
                timed.append((at, LogCall(self.modules[index], name, value, options)))
        calls = [call for _, call in sorted(timed, key=itemgetter(0))]
        if parts == 1:
            return calls
        groups = [[call for call in calls if call.name == name] for name in dict.fromkeys(c.name for c in calls)]
        return [_merge(group, [1.0] * len(group), [1] * len(group)) for group in groups]

    def _plain(self, call: LogCall) -> tuple[int, str, float, dict[str, Any]]:
        options = {key: getattr(value, "__name__", value) for key, value in call.options.items()}
        plain = {key: value for key, value in options.items() if isinstance(value, (int, str))}
        return self.modules.index(call.module), call.name, float(call.value), plain

    def collecting(self, *, states: bool) -> Patches:
        patches = Patches()
        for module in () if self._at_once else self.modules:
            patches.set(Patch.LOG_CALLS, module, "log", partial(self._log, module))
        for metric in self._metrics if states else ():
            patches.set(Patch.METRIC_CALLS, metric, "compute", partial(self._compute, metric, metric.compute))
        return patches

    def _log(self, module: Any, name: str, value: Any, *args: Any, **options: Any) -> None:
        options = {**dict(zip(self._positional, args, strict=False)), **options}
        if _step_log.calls is None:
            value = value.detach().clone() if isinstance(value, Tensor) else value
            self.from_backward.append((time.time(), LogCall(module, name, value, options)))
            return
        if self._session is not None and (step := self._session.current) is not None:
            step.enter(call_log, name, value, step.paused)
        if isinstance(value, Tensor):  # The step may go on to change it in place.
            value = value.clone() if (watcher := self._watcher()) is None else watcher.copy(value)
        call = LogCall(module, name, value, options)
        call.read_batch_value()
        call.batch_state = _step_log.states.get(id(value))
        _step_log.calls.append(call)

    def _compute(self, metric: Metric, compute: Callable[[], Any]) -> Any:
        if state := lightning_compat.batch_state(metric):
            _step_log.states[id(metric)] = state
        return compute()


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.numel() == 1)


def _keyed(calls: list[LogCall]) -> Iterator[tuple[tuple[str, int], LogCall]]:
    seen: Counter[str] = Counter()
    for call in calls:
        seen[call.name] += 1
        yield (call.name, seen[call.name]), call


def logged_values(calls: list[LogCall]) -> dict[tuple[str, int], Any]:
    """By name and count: the value, unless it is a metric, and the batch size."""
    return {
        key: {"value": None if isinstance(call.value, Metric) else call.value, "size": call.options.get("batch_size")}
        for key, call in _keyed(calls)
    }


def merge_logs(
    logs: Sequence[list[LogCall]], weights: Sequence[float], sizes: Sequence[int], known: dict[tuple[str, int], Any]
) -> list[LogCall]:
    """The calls that one batch would have made. `known` has those of `logged_values` that are certain."""
    groups: dict[tuple[str, int], list[tuple[LogCall, float, int]]] = {}
    for calls, weight, size in zip(logs, weights, sizes, strict=True):
        for key, call in _keyed(calls):
            groups.setdefault(key, []).append((call, weight, size))
    merged = []
    for key, group in groups.items():
        last = group[-1][0]
        if key not in known or last.batch_state is not None:
            merged.append(_merge(*zip(*group, strict=True)))
            continue
        value, size = known[key]["value"], known[key]["size"]
        options = last.options if size is None else {**last.options, "batch_size": size}
        merged.append(replace(last, value=last.value if value is None else value, options=options))
    return merged


def _merge(calls: Sequence[LogCall], weights: Sequence[float], sizes: Sequence[int]) -> LogCall:
    last, values = calls[-1], [call.value for call in calls]
    options = dict(last.options)
    counts = [call.options.get("batch_size") for call in calls]
    if all(count is not None for count in counts):
        counts = [int(count) for count in counts]  # type: ignore[arg-type]
        options["batch_size"] = sum(counts)  # type: ignore[arg-type]
        if len(set(counts)) > 1 and counts != list(sizes):  # A count of something other than rows, such as tokens.
            weights = counts  # type: ignore[assignment]
    if isinstance(last.value, Metric):
        return LogCall(last.module, last.name, last.value, options, _batch_value(last.value, calls, sizes))
    if not all(map(_is_number, values)):
        return last  # Lightning says what is wrong with it.
    reduction = options.get("reduce_fx", "mean")
    name = (reduction if isinstance(reduction, str) else getattr(reduction, "__name__", "")).lower()
    if name in ("sum", "max", "min"):
        device = next((value.device for value in values if isinstance(value, Tensor)), None)
        value = getattr(torch, name)(
            torch.stack([torch.as_tensor(v, device=device).detach().squeeze() for v in values])
        )
    else:
        known = [weight if value == value else 0 for value, weight in zip(values, weights, strict=True)]
        value = mean(values, known if any(known) else weights)  # A part may have had nothing to take a mean of.
    return LogCall(last.module, last.name, value, options)


def _batch_value(metric: Metric, calls: Sequence[LogCall], sizes: Sequence[int]) -> Any:
    """A metric's value on the whole batch, from the states of its parts. F1 and the like are not means."""
    values, states = [call.batch_value for call in calls], [call.batch_state for call in calls]
    if not all(isinstance(value, Tensor) for value in values):
        return values[-1]
    if metric.full_state_update is not False or not all(states):
        return mean(values, sizes)
    return lightning_compat.compute_from(metric, list(filter(None, states))).detach().squeeze()
