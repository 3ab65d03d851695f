"""The host of a manual step, which gives each run of it a handler."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning_pp.engine.engine import BatchSettings, Microbatch
from lightning_pp.strategy.host import StepHost
from lightning_pp.strategy.logs import LogCall
from lightning_pp.strategy.manual.deferred import Script, Start
from lightning_pp.strategy.manual.immediate import Immediate


class ManualHost(StepHost):
    _start: Start | None = None

    def attach(self, immediate: Immediate) -> None:
        self._immediate = immediate
        self._scripts: list[tuple[list[LogCall], Script]] = []

    def defer(self, start: Start | None) -> None:
        """With a `start`, steps write scripts from now on. Without one, their calls take effect at once."""
        self._start = start
        self.forget_scripts()

    def forget_scripts(self) -> None:
        self._scripts = []

    def prepare(self) -> None:
        self.forget_scripts()
        super().prepare()

    def train(
        self, microbatches: Sequence[Microbatch], settings: BatchSettings, *, metric_states: bool = False
    ) -> list[Any]:
        self.forget_scripts()
        return super().train(microbatches, settings, metric_states=metric_states)

    def users_step(self, *arguments: Any) -> Any:
        step, watcher = partial(self._trainer.lightning_module.training_step, *arguments), self.current()
        if self._start is None:
            with self._immediate.calls.handled_by(self._immediate):
                return step()
        script, logs = Script(self._start, self._immediate, watcher), self.logs.pending()
        assert logs is not None
        if watcher is None or watcher.computes:
            self._scripts.append((logs, script))
        return script.record(step, logs)

    def _step(self, *arguments: Any) -> Any:
        return self.users_step(*arguments)

    def object(self, reason: str) -> None:
        """From a step that is writing its script."""
        if isinstance(script := self._immediate.calls.handler, Script):
            script.object(reason)

    def objection(self) -> str | None:
        scripts, is_cut = [script for _, script in self._scripts], self._model.dims.lanes == 1
        if objection := next(filter(None, (script.objection for script in scripts)), None):
            return objection
        if len({script.key(with_settings=is_cut) for script in scripts if script.is_complete}) > 1:
            return "the step's updates, or its changes to optimizers and schedulers, depend on the rows that it gets"
        return None

    def script(self, logs: list[LogCall] | None = None) -> Script:
        """That of the step which has left its log calls in `logs`, or any."""
        return next(script for calls, script in self._scripts if logs is None or calls is logs)
