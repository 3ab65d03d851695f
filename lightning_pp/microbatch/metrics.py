"""torchmetrics under micro-batches: the parts' calls are taken back, and made once with the whole batch's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from lightning_pp.microbatch.side_effects import Interception, Snapshot
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.torch_compat import DisableTorchFunction

_METHODS = ("forward", "update", "compute", "reset")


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
