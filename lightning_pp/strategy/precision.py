"""What the precision plugin does around the engine's optimizer step: loss scale, Lightning's hooks and clipping."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_pp.distributed.collectives import all_gather_values, any_rank
from lightning_pp.engine.engine import Engine, GradientPhase
from lightning_pp.errors import PipelineError, UnsupportedError
from lightning_pp.sharding.grad_views import GradView, Norms, SpentGradView
from lightning_pp.sharding.loss_scaler import LossScaler
from lightning_pp.strategy import lightning_compat
from lightning_pp.strategy.pre_backward import InheritedPreBackward
from lightning_pp.strategy.step_gradients import step_reads_gradients
from lightning_pp.utils.loss import loss_of
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.profiling import logger
from lightning_pp.utils.torch_compat import DisableTorchFunction, version_of
from lightning_pp.utils.trees import tensors_in

_SUSPICIOUS_STREAK = 4
# The hooks in which DDP has gradients: those from before the batch, those with it, and those between two batches.
_BEFORE_BACKWARD = ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward")
_BEFORE_UPDATE = ("optimizer_step", "on_before_optimizer_step", "configure_gradient_clipping")
_BETWEEN_BATCHES = ("on_train_batch_end", "on_train_batch_start")
_HOOKS = (*_BEFORE_BACKWARD, "on_after_backward", *_BEFORE_UPDATE, *_BETWEEN_BATCHES)


class PrecisionSteps:
    """The precision plugin stays Lightning's own. For one fit, its clipping is redirected and its scaler is steered."""

    def __init__(self, engine: Engine, trainer: Trainer, scale: LossScaler | None) -> None:
        self._engine, self._model, self._trainer, self.scale = engine, engine.model, trainer, scale
        self._plugin = trainer.precision_plugin
        self._scaler = getattr(self._plugin, "scaler", None)
        self._loss: Any = None
        self._origin: tuple[int, str] | None = None  # A block's place in the order of use, and a description.
        self._probes: list[RemovableHandle] = []
        self._patches = Patches().set(Patch.GRADIENT_CLIPPING, self._plugin, "clip_gradients", self._clip)
        self._pre_backward = InheritedPreBackward(self._plugin, self._patches)
        # Showing gradients to a hook may need all ranks, and a callback may be on one alone.
        flags = [lightning_compat.anyone_overrides(trainer, hook) for hook in _HOOKS]
        flags += [_looks_between_batches(trainer), step_reads_gradients(trainer.lightning_module)]
        *flags, self._norms_between, self._norms_in_step = any_rank(flags, engine.mesh.world_host)
        self._hooks = set(compress(_HOOKS, flags))
        self._earlier: tuple[Norms | None, bool] | None = None  # From before the batch, and whether they are spent.
        self._earlier_view: GradView | None = None
        self.for_step: tuple[Norms | None, bool] | None = None  # The same, if the step reads them.
        self._followed: list[Any] | None = None  # The scaler's state when it was last set.
        self._updated = False  # With the last batch's gradients.
        engine.take_up(trainer.optimizers[0])

    def close(self) -> None:
        self._patches.undo()
        self._remove_probes()
        if self._model.optimizer is not None:
            self._model.optimizer.rest()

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
        if self._scaler is not None and window_start and not self._scaler_is_ours():
            self.scale.follow(self._scaler.state_dict())
        return self.scale.value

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
            self.scale.update(overflow)
            if self._scaler is not None:
                self._scaler.load_state_dict(self.scale.state_dict())
                self._followed = self._scaler_state()
            self._watch_overflows(self.scale)
        if overflow:
            logger.debug("The gradients are not finite, so the update is skipped.")
            engine.discard_gradients()
        if (hooks_follow or self._norms_between) and self._model.optimizer is not None:
            self._model.optimizer.show(with_norms=self._norms_between)
        return result

    def _reduce(self) -> None:
        self._engine.reduce_gradients(self.scale.value if self.scale else None)

    def _scaler_state(self) -> list[Any]:
        """What changes when the scaler does. Reading its tensors would make the host wait for the device."""
        fields = vars(self._scaler).values()
        return [(id(value), version_of(value)) if isinstance(value, Tensor) else repr(value) for value in fields]

    def _scaler_is_ours(self) -> bool:
        return self._followed == self._scaler_state()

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
        self.for_step = ({}, window_start) if self._norms_in_step else None
        if sharded is not None and (for_hooks or self._norms_in_step):
            if phase is GradientPhase.ACCUMULATING:
                self._model.return_tied_gradients()
            summed = phase is GradientPhase.ACCUMULATING and self._model.dims.lanes > 1  # DDP has each rank's own.
            earlier = None if summed else sharded.norms(), window_start
            self._earlier, self.for_step = earlier if for_hooks else None, earlier if self._norms_in_step else None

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

    def _watch_overflows(self, scale: LossScaler) -> None:
        if scale.overflows_in_a_row == 0:
            self._remove_probes()
        elif scale.overflows_in_a_row >= _SUSPICIOUS_STREAK and not self._probes:
            model = self._model
            self._probes = [
                block.register_forward_hook(partial(self._probe, name, model.placement.order.index(index)))
                for index, (name, block) in enumerate(model.model_blocks.blocks)
                if model.placement.chunk_of[index] in model.chunks()
            ]
        if scale.exhausted:
            raise PipelineError(self._diagnosis(scale))
        self._origin = None

    def _probe(self, name: str, position: int, block: nn.Module, args: Any, output: Any) -> None:
        with DisableTorchFunction():
            if self._origin is None and not _finite(output):
                self._origin = position, f"{'the output' if _finite(args) else 'the input'} of `{name}`"

    def _remove_probes(self) -> None:
        while self._probes:
            self._probes.pop().remove()

    def _diagnosis(self, scale: LossScaler) -> str:
        model = self._model
        assert model.optimizer is not None
        names = model.optimizer.non_finite_names()
        found = all_gather_values((self._origin, _finite(self._loss)), model.mesh.world_host)
        # A rank with several stages may see only what an earlier stage on a higher rank has passed on.
        origins = [(origin[0], rank, origin[1]) for rank, (origin, _) in enumerate(found) if origin]
        bad_losses = [rank for rank, (_, finite) in enumerate(found) if not finite]
        if origins:
            _, rank, origin = min(origins)
            place = f"Values first become non-finite at {origin} on rank {rank}."
        elif bad_losses:
            place = f"The blocks' outputs are finite, but the loss computed from them is not, on rank {bad_losses[0]}."
        else:
            place = f"The loss is finite, and going backward the first non-finite gradient is that of `{names[-1]}`."
        return (
            f"The gradients were not finite for {scale.overflows_in_a_row} steps in a row, down to a loss scale of "
            f"{scale.value:g}, so no update was made. {place} Check the data and the learning rate, or use "
            '`precision="bf16-true"`, which has the range of float32.'
        )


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


def _finite(value: Any) -> bool:
    tensors = [leaf for leaf in tensors_in(value) if type(leaf) is Tensor and leaf.is_floating_point()]
    return all(bool(tensor.isfinite().all()) for tensor in tensors)
