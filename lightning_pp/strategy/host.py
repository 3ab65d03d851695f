"""The user's training step as the trial and the guards see it: with its state, and with a watch on the Trainer."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.distributed.lockstep import Lockstep
from lightning_pp.microbatch.side_effects import Fields, Snapshot
from lightning_pp.microbatch.watching import Obstacle, Watcher
from lightning_pp.pipeline.executor import loss_seeds
from lightning_pp.pipeline.runner import Microbatch
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.logs import LogCall, logged_values
from lightning_pp.strategy.steps import Steps
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils.torch_compat import run_backward

RESULTS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")

# Large enough to keep float16 gradients from underflowing, and small enough not to overflow.
_TRIAL_LOSS_SCALE = 128.0


class StepHost:
    """Implements the trial's `Host`.

    Attributes:
        arguments: Those of the step, after the batch.
        asked: The Trainer's attributes that steps have read while it was watched.
    """

    def __init__(self, trainer: Any, steps: Steps) -> None:
        self.device = steps.split.mesh.device
        self.arguments: tuple[Any, ...] = ()
        self.asked: set[str] = set()
        self.used_logger = False
        self.relayed, self.leads = steps.split.runner is not None, steps.split.mesh.pipeline_rank == 0
        self._trainer, self._steps, self._split = trainer, steps, steps.split
        self._package = lightning_compat.package_of(steps.split.model)

    def snapshot(self, *, thorough: bool) -> Snapshot:
        trainer, package = self._trainer, self._package
        others = (other for other in (trainer.datamodule, *trainer.callbacks) if other is not None)
        roots = [(type(other).__name__, other) for other in others if not lightning_compat.is_lightnings(type(other))]
        roots += [("self", self._split.model), ("trainer", Fields(trainer, ["should_stop"]))]
        roots += [("optimizer", group) for group in trainer.optimizers[0].param_groups]
        roots += [("scheduler", Fields(config.scheduler, ["last_epoch"])) for config in trainer.lr_scheduler_configs]
        return Snapshot(roots, (package.Trainer, package.loggers.Logger, DeviceMesh), thorough=thorough)

    def parameters(self) -> list[Tensor]:
        weights = (weight.tensor for weight in self._split.model_blocks.weights if weight.is_parameter)
        return [weight for weight in weights if not is_placeholder(weight) and weight.requires_grad]

    def current(self) -> Any:
        return self._steps.watcher()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's plain value, in the order of the ranks."""
        runner = self._split.runner
        pipelines = all_gather_values(
            [value] if runner is None else runner.gather(value), self._split.mesh.replicas_host
        )
        return [each for pipeline in pipelines for each in pipeline]

    @contextlib.contextmanager
    def watching_trainer(self, *, mute: bool, logs_at_once: bool = False) -> Iterator[None]:
        """With `mute`, a step that asks for a logger, or opens a file to write, gets one that keeps nothing.

        A step that reads back what it has logged is stopped if it is muted, and with `logs_at_once` gets it.
        """
        trainer, logs, plain_open = self._trainer, self._steps.logs, builtins.open

        def look_up(name: str) -> Any:
            self.asked.add(name)
            if name in RESULTS and logs.pending():
                if mute:
                    raise Obstacle(f"the step reads `trainer.{name}` after it has logged")
                if logs_at_once:
                    logs.issue_pending()
            if not (mute and name in ("logger", "loggers") and trainer.loggers):
                return getattr(trainer, name)
            self.used_logger = True
            mute_logger = self._package.loggers.logger.DummyLogger()
            return mute_logger if name == "logger" else [mute_logger]

        def mute_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if logs.pending() is None or isinstance(file, int) or not set(mode) & set("wax"):
                return plain_open(file, mode, *args, **kwargs)
            self.used_logger = True
            return plain_open(os.devnull, mode.replace("x", "w"), *args, **kwargs)

        with lightning_compat.trainer_replaced(logs.modules, _TrainerView(trainer, look_up)):
            if mute:
                builtins.open = io.open = mute_open  # type: ignore[assignment]
            try:
                yield
            finally:
                if mute:
                    builtins.open = io.open = plain_open

    def prepare(self) -> None:
        self._steps.prepare()

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        split = self._split
        spans, split.recorder.spans = split.recorder.spans, None
        split.model.zero_grad()
        try:
            yield
        finally:
            split.recorder.spans = spans

    def step(self, logged: dict[tuple[str, int], Any], batch: Any) -> Any:
        calls: list[LogCall] = []
        output = self._steps.logs.into(calls, self._split.model.training_step, batch, *self.arguments)  # type: ignore[arg-type]
        logged.update(logged_values(calls))
        return output

    def forward(self, watcher: Watcher, step: Callable[[], Any]) -> tuple[Any, Callable[[float], None]]:
        runner, context = self._split.runner, self._trainer.precision_plugin.train_step_context
        scale = _TRIAL_LOSS_SCALE if self._trainer.precision in ("16-true", "16-mixed") else 1.0
        with self._steps.logs.collecting(states=False), self.watching_trainer(mute=True):
            if runner is None:
                with context():
                    output = self._steps.solo.run(watcher, step)
            else:
                with runner.batch(self._steps.environment(context)):
                    output, retrace = runner.rehearse(Microbatch(step, watcher=watcher))

        def backward(factor: float) -> None:
            if runner is not None:
                with runner.batch(self._steps.environment(context)):
                    retrace(factor * scale, _TrialSink())
                return
            for loss, gradient in loss_seeds(output, factor * scale):
                run_backward((loss,), (gradient,))

        return output, backward


class _TrainerView:
    __slots__ = ("_look_up", "_real")

    def __init__(self, trainer: Any, look_up: Callable[[str], Any]) -> None:
        object.__setattr__(self, "_real", trainer)
        object.__setattr__(self, "_look_up", look_up)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "_look_up")(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "_real"), name, value)


class _TrialSink:
    """Leaves gradients to autograd. Nothing is deferred in a trial, so nothing is added by hand."""

    lockstep = Lockstep(None)

    def after_backward(self) -> None:
        pass

    def backward_pass(
        self, chunks: Sequence[int] = (), final: bool = False, expected: Sequence[Tensor] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        raise NotImplementedError

    def add_product(self, parameter: Tensor, left: Tensor, right: Tensor) -> None:
        raise NotImplementedError
