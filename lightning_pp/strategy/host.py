"""The user's training step as the trial and the guards see it: with its state, and with a watch on the Trainer."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_pp.distributed.collectives import all_gather_values, any_rank
from lightning_pp.engine.engine import BatchSettings, Engine, Microbatch
from lightning_pp.microbatch.batch import Logged
from lightning_pp.microbatch.calls import Obstacle
from lightning_pp.microbatch.side_effects import Snapshot
from lightning_pp.microbatch.watching import Watcher
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.logs import LogCall, LogCollector, logged_values
from lightning_pp.strategy.pre_backward import with_pre_backward
from lightning_pp.strategy.step_gradients import StepGradients
from lightning_pp.tensors.placeholder import is_placeholder
from lightning_pp.utils.patching import Patch
from lightning_pp.utils.profiling import Phase, phase
from lightning_pp.utils.python_state import Fields

_T = TypeVar("_T")
RESULTS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")

# Large enough to keep float16 gradients from underflowing, and small enough not to overflow.
_TRIAL_LOSS_SCALE = 128.0


class StepHost:
    """Implements the trial's `Host`. `asked` has the Trainer's attributes that steps read while it was watched."""

    def __init__(self, trainer: Any, engine: Engine, logs: LogCollector) -> None:
        self.engine, self.logs, self.device = engine, logs, engine.mesh.device
        self.asked: set[str] = set()
        self.gradients = StepGradients(engine.model)
        self._used_logger = False
        self.has_pipeline, self.leads = engine.mesh.pipeline_size > 1, engine.mesh.pipeline_rank == 0
        self._trainer, self._model = trainer, engine.model
        self._package = lightning_compat.package_of(engine.model.module)

    def train(
        self, microbatches: Sequence[Microbatch], settings: BatchSettings, *, metric_states: bool = False
    ) -> list[Any]:
        self.logs.from_backward.clear()
        with self.logs.collecting(states=metric_states):
            outputs = self.engine.train_batch(microbatches, settings)
        self._used_logger |= bool(self.logs.from_backward) and len(microbatches) > 1
        return outputs

    def logged_step(self, calls: list[LogCall], arguments: tuple[Any, ...], batch: Any) -> Any:
        return self.logs.into(calls, self._step, batch, *arguments)

    def _step(self, *arguments: Any) -> Any:
        return with_pre_backward(self._trainer, self.users_step(*arguments))

    def users_step(self, *arguments: Any) -> Any:
        with self.gradients.step():
            return self._model.module.training_step(*arguments)  # type: ignore[operator]

    def objection(self) -> str | None:
        """Why the steps that have just run could not leave their backward passes to the schedule."""
        return None

    def snapshot(self, *, thorough: bool) -> Snapshot:
        trainer, package = self._trainer, self._package
        others = (
            other for other in (trainer.datamodule, trainer.precision_plugin, *trainer.callbacks) if other is not None
        )
        roots = [(type(other).__name__, other) for other in others if not lightning_compat.is_lightnings(type(other))]
        roots += [("self", self._model.module), ("trainer", Fields(trainer, ["should_stop"]))]
        roots += [("optimizer", group) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        roots += [("scheduler", Fields(config.scheduler, ["last_epoch"])) for config in trainer.lr_scheduler_configs]
        return Snapshot(
            roots,
            (
                package.Trainer,
                package.loggers.Logger,
                package.profilers.Profiler,
                DeviceMesh,
                *lightning_compat.MODULE_RANGES,
            ),
            thorough=thorough,
        )

    def parameters(self) -> list[Tensor]:
        weights = (weight.tensor for weight in self._model.model_blocks.weights if weight.is_parameter)
        return [weight for weight in weights if not is_placeholder(weight) and weight.requires_grad]

    def current(self) -> Watcher | None:
        return self.engine.current_watcher()

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, in the order of the ranks. It is made of builtins, or is a NamedTuple of them."""
        if isinstance(value, tuple) and (make := getattr(value, "_make", None)):
            return [make(fields) for fields in self.gather(tuple(value))]
        pipeline = self.engine.runtime.transport.all_gather(value)
        return [each for found in all_gather_values(pipeline, self.engine.mesh.replicas_host) for each in found]

    def take_logger_use(self) -> bool:
        """Whether a muted step has asked for a logger or a file since the last call."""
        used, self._used_logger = self._used_logger, False
        return used

    @phase(Phase.VOTE)
    def any_rank(self, flag: bool) -> bool:
        return any_rank([any(self.engine.runtime.transport.all_gather(flag))], self.engine.mesh.replicas_host)[0]

    @contextlib.contextmanager
    def watching_trainer(self, *, mute: bool, logs_at_once: bool = False) -> Iterator[None]:
        """With `mute`, a step that asks for a logger, or opens a file to write, gets one that keeps nothing.

        If a step reads a value that it has logged, `mute` stops it, and `logs_at_once` issues its log calls first.
        """
        trainer, logs, plain_open = self._trainer, self.logs, builtins.open

        def look_up(name: str) -> Any:
            self.asked.add(name)
            if name in RESULTS and logs.pending():
                if mute:
                    raise Obstacle(f"the step reads `trainer.{name}` after it has logged")
                if logs_at_once:
                    logs.issue_pending()
            if not (mute and name in ("logger", "loggers") and trainer.loggers):
                return getattr(trainer, name)
            self._used_logger = True
            mute_logger = self._package.loggers.logger.DummyLogger()
            return mute_logger if name == "logger" else [mute_logger]

        def mute_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if logs.pending() is None or isinstance(file, int) or not set(mode) & set("wax"):
                return plain_open(file, mode, *args, **kwargs)
            self._used_logger = True
            return plain_open(os.devnull, mode.replace("x", "w"), *args, **kwargs)

        with lightning_compat.trainer_replaced(logs.modules, _TrainerView(trainer, look_up)) as patches:
            for owner in (builtins, io) if mute else ():
                patches.set(Patch.FILE_WRITES, owner, "open", mute_open)
            yield

    def prepare(self) -> None:
        self.engine.runtime.prepare_training()

    def rehearsing(self) -> contextlib.AbstractContextManager[None]:
        self._model.module.zero_grad()
        return self._model.timeline.paused()

    def trial_step(self, arguments: tuple[Any, ...], logged: Logged, batch: Any) -> Any:
        calls: list[LogCall] = []
        output = self.logged_step(calls, arguments, batch)
        logged.update(logged_values(calls))
        return output

    def forward(self, watcher: Watcher, step: Callable[[], Any]) -> tuple[Any, Callable[[float], None]]:
        scale = _TRIAL_LOSS_SCALE if self._trainer.precision in ("16-true", "16-mixed") else 1.0
        with self.logs.collecting(states=False), self.watching_trainer(mute=True):
            context = self._trainer.precision_plugin.train_step_context
            output, backward = self.engine.rehearse(Microbatch(step, watcher=watcher), context)

        def quiet_backward(factor: float) -> None:
            with self.logs.collecting(states=False):
                backward(factor * scale)
            self._used_logger |= bool(self.logs.from_backward)
            self.logs.from_backward.clear()

        return output, quiet_backward


class _TrainerView:
    __slots__ = ("_look_up", "_real")

    def __init__(self, trainer: Any, look_up: Callable[[str], Any]) -> None:
        object.__setattr__(self, "_real", trainer)
        object.__setattr__(self, "_look_up", look_up)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "_look_up")(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "_real"), name, value)
