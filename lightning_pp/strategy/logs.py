"""`self.log` and torchmetrics under micro-batches and pipelines: a batch logs once, and replicas are what is synced."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics.metric
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_pp.microbatch.merging import mean
from lightning_pp.replay.calls import agree_on_log
from lightning_pp.replay.session import ReplaySession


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
            self.value._forward_cache = self.batch_value
        self.module.log(self.name, self.value, **self.options)


class LogCollector:
    """Keeps the `self.log` calls of each micro-batch, in place of making them."""

    def __init__(self, model: nn.Module, relay: ReplaySession | None, watcher: Callable[[], Any]) -> None:
        self._relay, self._watcher = relay, watcher
        self.modules = [module for module in model.modules() if hasattr(module, "_current_fx_name")]
        self._metrics = [module for module in model.modules() if isinstance(module, Metric)]
        self._positional = list(inspect.signature(type(model).log).parameters)[3:]  # type: ignore[attr-defined]
        self._local = threading.local()
        self._at_once = False

    def into(self, calls: list[LogCall], step: Callable[..., Any], *args: Any) -> Any:
        self._local.calls, self._local.states = calls, {}
        try:
            return step(*args)
        finally:
            self._local.calls = self._local.states = None

    def pending(self) -> list[LogCall] | None:
        """The calls so far of the step that this thread is running. None if it is running none."""
        return getattr(self._local, "calls", None)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """A whole batch without a pipeline has no need to wait."""
        self._at_once = True
        try:
            yield
        finally:
            self._at_once = False

    def issue_pending(self) -> None:
        calls = self._local.calls
        while calls:
            call = calls.pop(0)
            type(call.module).log(call.module, call.name, call.value, **call.options)

    @contextlib.contextmanager
    def collecting(self, *, states: bool) -> Iterator[None]:
        replaced = [(vars(module), "log", partial(self._log, module)) for module in self.modules if not self._at_once]
        if states:
            replaced += [(vars(m), "compute", partial(self._compute, m, m.compute)) for m in self._metrics]
        originals = [fields.get(name) for fields, name, _ in replaced]
        for fields, name, value in replaced:
            fields[name] = value
        try:
            yield
        finally:
            for (fields, name, _), original in zip(replaced, originals, strict=True):
                fields[name] = original
                if original is None:
                    del fields[name]

    def _log(self, module: Any, name: str, value: Any, *args: Any, **options: Any) -> None:
        if self._relay is not None and (run := self._relay.current) is not None:
            if run.paused:
                agree_on_log(run, name, value)
            else:
                self._relay.enter(run, agree_on_log, name, value)
        if isinstance(value, Tensor):  # The step may go on to change it in place.
            value = value.clone() if (watcher := self._watcher()) is None else watcher.copy(value)
        call = LogCall(module, name, value, {**dict(zip(self._positional, args, strict=False)), **options})
        if isinstance(value, Metric):
            call.batch_value, call.batch_state = value._forward_cache, self._local.states.get(id(value))
        self._local.calls.append(call)

    def _compute(self, metric: Metric, compute: Callable[[], Any]) -> Any:
        if not metric._should_unsync:  # `forward` is computing the value of this micro-batch alone.
            states = {name: getattr(metric, name) for name in metric._defaults}
            self._local.states[id(metric)] = {k: list(v) if isinstance(v, list) else v for k, v in states.items()}
        return compute()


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
    if not all(isinstance(v, (int, float)) or (isinstance(v, Tensor) and v.numel() == 1) for v in values):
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
    if not metric._defaults or metric.full_state_update is not False or any(state is None for state in states):
        return mean(values, sizes)
    saved, count = {name: getattr(metric, name) for name in metric._defaults}, metric._update_count
    try:
        for index, state in enumerate(states):
            earlier = {name: getattr(metric, name) for name in saved}
            vars(metric).update(state or {}, _update_count=index + 1)
            if index:
                metric._reduce_states(earlier)
        return type(metric).compute(metric).detach().squeeze()
    finally:
        vars(metric).update(saved, _update_count=count)


class ReplicaGather:
    """torchmetrics' gather, with the replicas as its default group. A copy of a metric shares it."""

    def __init__(self, replicas: dist.ProcessGroup) -> None:
        self._replicas, self._world = replicas, dist.group.WORLD

    def __call__(self, result: Tensor, group: Any = None) -> list[Tensor]:
        default = group in (None, self._world) and self._world is dist.group.WORLD
        return gather_all_tensors(result, self._replicas if default else group)

    def __deepcopy__(self, memo: Any) -> ReplicaGather:
        return self

    def __reduce__(self) -> Any:
        return type(None), ()


def sync_metrics_over(model: nn.Module, replicas: dist.ProcessGroup | None) -> None:
    """Make `replicas` the group of the model's metrics for good, and of any others until `restore_metrics`."""
    gather = None if replicas is None else ReplicaGather(replicas)
    torchmetrics.metric.gather_all_tensors = gather or gather_all_tensors
    for module in model.modules():
        if isinstance(module, Metric) and (module.dist_sync_fn is None or type(module.dist_sync_fn) is ReplicaGather):
            module.dist_sync_fn = gather


def restore_metrics() -> None:
    torchmetrics.metric.gather_all_tensors = gather_all_tensors
