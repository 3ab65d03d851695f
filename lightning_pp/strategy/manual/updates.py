"""The collective work that a manual step asks for: completing gradients, clipping, and updates with the loss scale."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.distributed.collectives import any_rank
from lightning_pp.engine.engine import Engine
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.gradients import clamp, multiply
from lightning_pp.sharding.groups import listed
from lightning_pp.sharding.standing_grads import StandingGradients
from lightning_pp.strategy.loss_scaling import LossScaling
from lightning_pp.tensors.storageless import Kwargs
from lightning_pp.utils.profiling import logger

_RELEASED = "has been freed after its update, as `release_grads=True` asks. Zero it, or drop that option"


class Updates:
    """With Lightning's `GradScaler`, gradients stay scaled until their optimizer's step, as under stock Lightning.

    Under "16-true" stock Lightning scales nothing, so there the user's code sees them unscaled.
    """

    def __init__(self, engine: Engine, trainer: Trainer, gradients: StandingGradients, scale: LossScaling | None):
        self.gradients, self.scale = gradients, scale
        self._engine, self._model, self._trainer = engine, engine.model, trainer
        self._stay_scaled = scale is not None and getattr(trainer.precision_plugin, "scaler", None) is not None
        self._overflowed: list[str] = []  # When they were complete. Clipping by value would hide that.

    def take_up(self) -> None:
        """Follow the user's changes to the optimizers, the model and the scaler."""
        gradients, optimizers = self.gradients, self._trainer.optimizers
        gradients.hide()
        self._engine.take_up(*optimizers, has_gradients=bool(gradients.present - gradients.spent))
        gradients.follow(self._model.optimizer)
        if self.scale is not None:
            self.scale.follow_scaler()

    def loss_factor(self, *, manual: bool) -> float:
        return self.scale.value if self.scale is not None and (manual or not self._stay_scaled) else 1.0

    def complete(self, factor: float) -> None:
        """After backward passes whose losses were multiplied by `factor`. The gradients were set aside before them."""
        with self._model.timeline.span("reduce"):
            divisor = (1.0 if self._stay_scaled else factor) * self._model.dims.lanes
            self.gradients.complete(self._model.start_optimizer(), divisor)
        self._engine.leave_gradients()
        if self.scale is not None and not self._stay_scaled:
            self._overflowed = self.gradients.non_finite()

    @property
    def is_allocated(self) -> bool:
        return self._model.optimizer is not None and self._model.optimizer.is_reduced

    def allocate(self) -> None:
        """Give the gradients a place, if no backward pass has. Collective."""
        if not self.is_allocated:
            self.gradients.set_aside()
            self.complete(1.0)

    def grad_norm(self, order: float) -> Tensor:
        self.gradients.hide()
        return self.gradients.norm(self.gradients.present, order)

    def clip_by_norm(self, keys: list[int], limit: float, order: float, error_if_nonfinite: bool) -> Tensor:
        self.gradients.hide()
        norm = self.gradients.norm(keys, order)
        if error_if_nonfinite and not norm.isfinite() and (self.scale is None or self._stay_scaled):
            raise RuntimeError(f"The gradients' norm of order {order} is not finite, and `error_if_nonfinite` is set.")
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        if not factor.is_cpu or factor.item() != 1:  # On the CPU, reading it needs no synchronisation.
            self.gradients.edit(keys, multiply(factor))
        return norm

    def clip_by_value(self, keys: list[int], limit: float) -> None:
        self.gradients.hide()
        self.gradients.edit(keys, clamp(-limit, limit))

    def update(self, optimizer: Optimizer, kwargs: Kwargs, loss: Any, hooks: Callable[[], None] | None) -> None:
        """`hooks` calls Lightning's before the update. It is None for a step that has not come through Lightning."""
        gradients, model, keys = self.gradients, self._model, listed(optimizer)
        gradients.hide()
        if optimizer not in self._trainer.optimizers:
            raise UnsupportedError(
                f"A {type(optimizer).__name__} is stepped that is not among `trainer.optimizers`. Put it there."
            )
        if model.optimizer is None or not model.optimizer.uses(*self._trainer.optimizers):
            self.take_up()
        self.allocate()
        scale = self.scale if hooks is not None or not self._stay_scaled else None
        overflow = scale is not None and self._overflows(optimizer)
        if scale is not None and self._stay_scaled:
            gradients.edit(keys, multiply(1 / scale.value))
        if hooks is not None:
            hooks()
            gradients.hide()
        gradients.require(keys)
        if overflow:
            logger.debug("The gradients are not finite, so the update is skipped.")
        else:
            self._step(optimizer, {**kwargs, "closure": lambda: loss})
        gradients.spend(keys)
        if scale is not None:
            scale.update(overflow, loss)
        if model.options.release_grads:
            gradients.release(_RELEASED)

    def _overflows(self, optimizer: Optimizer) -> bool:
        sharded, keys = self._model.start_optimizer(), listed(optimizer).keys() & self.gradients.present
        own = {param.name for key, param in sharded.registry.params.items() if key in keys}
        names = list(own.intersection([*self._overflowed, *self.gradients.non_finite()]))
        sharded.note_non_finite(names)
        return any_rank([bool(names)], self._model.mesh.world_host)[0]

    def _step(self, optimizer: Optimizer, kwargs: Kwargs) -> None:
        model, present = self._model, self.gradients.present
        with model.timeline.span("update"):
            model.start_optimizer().update(optimizer, kwargs, has_gradient=lambda tensor: id(tensor) in present)
            frozen = any(key in present and not tensor.requires_grad for key, tensor in listed(optimizer).items())
            model.tied_weights.refresh(frozen=frozen)
