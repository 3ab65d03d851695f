"""torchmetrics under micro-batches: the parts' calls are taken back, and made once with the whole batch's arguments."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torchmetrics import Metric

from lightning_pp.microbatch.side_effects import Interception, Snapshot
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import DisableTorchFunction

_METHODS = ("forward", "update", "compute", "reset")
_VIEWS_OF_STATE = ("metric_state", "update_count", "update_called")
_BOOKKEEPERS = ("torchmetrics.", "lightning_pp.", "torch.", "copy")


class MetricGuard:
    """Saves each metric's state before its first call. `current` gives the watcher of the step that is running."""

    def __init__(self, metrics: Sequence[nn.Module], current: Callable[[], Watcher | None]) -> None:
        self._metrics, self._current = metrics, current
        self._before: dict[int, Snapshot] = {}

    def intercepted(self) -> Patches:
        patches = Patches()
        for metric in {id(metric): metric for metric in self._metrics}.values():
            for name in _METHODS:
                patches.set(Patch.METRIC_CALLS, metric, name, Interception(self._call, metric, getattr(metric, name)))
        return patches

    def watched(self) -> Patches:
        """`intercepted`, and the watcher also hears when the step itself reads a metric's state."""
        patches = self.intercepted()
        metrics = [metric for metric in self._metrics if isinstance(metric, Metric)]
        states = {id(metric): {*metric.metric_state, *_VIEWS_OF_STATE} for metric in metrics}

        def get_attribute(metric: Metric, name: str) -> Any:
            read = name in states.get(id(metric), ()) and (watcher := self._current()) and not watcher.in_metric
            if read and watcher and not str(sys._getframe(1).f_globals.get("__name__")).startswith(_BOOKKEEPERS):
                watcher.read_metric(metric, name)
            return object.__getattribute__(metric, name)

        for cls in {type(metric) for metric in metrics if type(metric).__getattribute__ is object.__getattribute__}:
            patches.set(Patch.METRIC_CALLS, cls, "__getattribute__", get_attribute)
        return patches

    def _call(self, metric: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        watcher = self._current()
        if watcher is None or watcher.in_metric:
            return method(*args, **kwargs)
        self._save(metric)
        return watcher.metric(method, args, kwargs)

    def _save(self, metric: nn.Module) -> None:
        if id(metric) not in self._before:
            with DisableTorchFunction():
                self._before[id(metric)] = Snapshot([("", metric)])

    def save_all(self) -> None:
        """For steps that have no watcher."""
        for metric in self._metrics:
            self._save(metric)

    def take_back(self) -> None:
        for snapshot in reversed(self._before.values()):
            snapshot.restore()
