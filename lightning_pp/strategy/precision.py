"""What the precision plugin does around the engine's optimizer step: loss scale, Lightning's hooks and clipping."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from itertools import compress
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.engine.engine import Engine, GradientPhase
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.grad_views import GradView, Norms, SpentGradView
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.loss_scaling import LossScaling
from lightning_pp.strategy.pre_backward import InheritedPreBackward
from lightning_pp.strategy.step_gradients import step_reads_gradients
from lightning_pp.utils.loss import loss_of
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.profiling import logger

# The hooks in which DDP has gradients: those from before the batch, those with it, and those between two batches.
_BEFORE_BACKWARD = ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward")
_BEFORE_UPDATE = ("optimizer_step", "on_before_optimizer_step", "configure_gradient_clipping")
_BETWEEN_BATCHES = ("on_train_batch_end", "on_train_batch_start")
_HOOKS = (*_BEFORE_BACKWARD, "on_after_backward", *_BEFORE_UPDATE, *_BETWEEN_BATCHES)


class PrecisionSteps:
    """The precision plugin stays Lightning's own. For one fit, its clipping is redirected and its scaler is steered."""

    def __init__(self, engine: Engine, trainer: Trainer, scale: LossScaling | None) -> None:
        self._engine, self._model, self._trainer, self.scale = engine, engine.model, trainer, scale
        self._plugin = trainer.precision_plugin
        self._loss: Any = None
        self._patches = Patches().set(Patch.GRADIENT_CLIPPING, self._plugin, "clip_gradients", self._clip)
        self._pre_backward = InheritedPreBackward(self._plugin, self._patches)
        # Showing gradients to a hook may need all ranks, and a callback may be on one alone.
        flags = [lightning_compat.anyone_overrides(trainer, hook) for hook in _HOOKS]
        flags += [_looks_between_batches(trainer), step_reads_gradients(trainer.lightning_module)]
        *flags, self._norms_between, self._norms_in_step = any_rank(flags, engine.mesh.world_host)
        self._hooks = set(compress(_HOOKS, flags))
        self._earlier: tuple[Norms | None, bool] | None = None  # From before the batch, and whether they are spent.
        self._earlier_view: GradView | None = None
        self.for_step: tuple[Norms | None, bool] = None, True  # The same for the step. It has norms if it reads them.
        self._is_first_batch = True
        self._updated = False  # With the last batch's gradients.
        engine.take_up(trainer.optimizers[0])

    def close(self) -> None:
        self._patches.undo()
        if self.scale is not None:
            self.scale.close()

    def begin(self, *, window_start: bool) -> float:
        """Before a batch's passes. Returns the loss scale."""
        engine = self._engine
        self._keep_norms(window_start)
        if engine.phase is GradientPhase.REDUCED or (window_start and engine.phase is not GradientPhase.EMPTY):
            engine.discard_gradients()  # The user skipped the update.
        stepping: Any = self._trainer.lightning_module.optimizers()
        engine.take_up((stepping[0] if isinstance(stepping, list) else stepping).optimizer)
        if self.scale is None:
            return 1.0
        if window_start:
            self.scale.follow_scaler()
        return self.scale.value

    def note_reads(self, were_read: bool) -> None:
        """After a batch, in which the step may have read gradients. The first one decides. Collective."""
        if self._is_first_batch:
            self._is_first_batch = False
            self._norms_in_step |= any_rank([were_read], self._engine.mesh.world_host)[0]

    def note(self, output: Any) -> None:
        """After a batch's passes, and before Lightning would begin them."""
        self._loss, self._updated = loss_of(output), False
        earlier, self._earlier = self._earlier, None
        if earlier is not None and self._model.optimizer is not None:
            self._earlier_view = self._model.optimizer.show_earlier(earlier[0], spent=earlier[1])
        elif self._loss is None:  # Then Lightning does not call `backward`.
            self._show_between_batches()

    def after_backward(self, loss: Tensor, *, last: bool) -> Tensor:
        """Lightning's backward hooks. The passes themselves were part of the step."""
        model = self._trainer.lightning_module
        self._check_zeroed()
        loss = self._pre_backward(loss, model)
        self._hide()
        if last:
            self._reduce()
            self._show("on_after_backward", "optimizer_step")
        else:
            self._show_between_batches()
        return self._plugin.post_backward(loss, model)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        result = closure()
        engine = self._engine
        if self._updated:
            raise UnsupportedError(
                "`optimizer.step` was called again with no new batch, but gradients serve one update here. Call it "
                "once for each closure in `optimizer_step`, and not in other hooks."
            )
        if engine.phase is GradientPhase.EMPTY:
            return result
        self._reduce()
        if self._model.optimizer is not None and not self._model.optimizer.uses(optimizer):
            self._hide()
            engine.take_up(optimizer)
        self._show(*_BEFORE_UPDATE)
        lightning_compat.before_optimizer_step(self._plugin, self._model.module, optimizer)
        self._hide()
        hooks_follow = lightning_compat.hooks_follow_update(self._trainer)
        if not (overflow := engine.overflow):
            engine.optimizer_step(closure=lambda: result, **kwargs)
            self._updated = True
        if self.scale is not None:
            self.scale.update(overflow, self._loss)
        if overflow:
            logger.debug("The gradients are not finite, so the update is skipped.")
            engine.discard_gradients()
        if (hooks_follow or self._norms_between) and self._model.optimizer is not None:
            self._model.optimizer.show(with_norms=self._norms_between)
        return result

    def _reduce(self) -> None:
        self._engine.reduce_gradients(self.scale.value if self.scale else None)

    def _show(self, *hooks: str) -> None:
        sharded, trainer, agreed = self._model.optimizer, self._trainer, not self._hooks.isdisjoint(hooks)
        if sharded is not None and (agreed or any(lightning_compat.anyone_overrides(trainer, hook) for hook in hooks)):
            sharded.show(with_norms=agreed)

    def _show_between_batches(self) -> None:
        sharded, phase = self._model.optimizer, self._engine.phase
        if sharded is None or self._hooks.isdisjoint(("on_after_backward", *_BETWEEN_BATCHES)):
            return
        if phase is GradientPhase.ACCUMULATING and self._model.dims.lanes > 1:
            sharded.withhold("is the sum of several ranks' until the window's last batch, because of `batch_per_rank`")
        elif phase is GradientPhase.ACCUMULATING:
            self._model.return_tied_gradients()
            sharded.show(with_norms="on_after_backward" in self._hooks or self._norms_between)
        elif lightning_compat.accumulating(self._trainer):  # The window's later batches have run already.
            sharded.show_earlier(None, spent=False)

    def _hide(self) -> None:
        self._earlier_view = None
        if self._model.optimizer is not None:
            self._model.optimizer.hide()

    def _keep_norms(self, window_start: bool) -> None:
        """Lightning calls some hooks between the step and its backward pass, when DDP has the earlier gradients."""
        self._hide()
        sharded, phase = self._model.optimizer, self._engine.phase
        hooks = _BEFORE_BACKWARD[:2] if window_start else _BEFORE_BACKWARD[2:]
        for_hooks = not self._hooks.isdisjoint(hooks)
        self.for_step = {} if sharded is None or self._is_first_batch else None, window_start
        if sharded is not None and (for_hooks or self._norms_in_step):
            if phase is GradientPhase.ACCUMULATING:
                self._model.return_tied_gradients()
            summed = phase is GradientPhase.ACCUMULATING and self._model.dims.lanes > 1  # DDP has each rank's own.
            earlier = None if summed else sharded.norms(), window_start
            self._earlier, self.for_step = earlier if for_hooks else None, earlier

    def _check_zeroed(self) -> None:
        view = self._earlier_view
        for name in view.not_zeroed() if isinstance(view, SpentGradView) else ():
            raise UnsupportedError(
                f"`optimizer_zero_grad` kept the gradient of `{name}`, but the next batch has overwritten it by then. "
                "Zero all gradients there, and accumulate them with the Trainer's `accumulate_grad_batches`."
            )

    def _clip(self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm") -> None:
        sharded = self._model.optimizer
        if clip_val > 0 and sharded is not None and not self._engine.overflow:
            if gradient_clip_algorithm == "value":
                sharded.clip_by_value(clip_val)
            else:
                sharded.clip_by_norm(clip_val)


def _looks_between_batches(trainer: Any) -> bool:
    """Whether a hook there seems to read gradients. Without their norms at hand, only all ranks together could."""
    hooks = [
        getattr(owner, name) for owner in (trainer.lightning_module, *trainer.callbacks) for name in _BETWEEN_BATCHES
    ]
    codes = [getattr(inspect.unwrap(hook), "__code__", None) for hook in hooks]
    for code in filter(None, codes):
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]
        if any(name == "grad" or "grad_norm" in name for name in code.co_names):
            return True
    return False
