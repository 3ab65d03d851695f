"""What the precision plugin does around the engine's optimizer step: loss scale, Lightning's hooks and clipping."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.engine.engine import Engine, GradientPhase
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.loss_scaler import LossScaler
from lightning_pp.strategy import lightning_compat
from lightning_pp.utils.loss import loss_of
from lightning_pp.utils.patching import Patch, Patches
from lightning_pp.utils.profiling import logger
from lightning_pp.utils.torch_compat import DisableTorchFunction
from lightning_pp.utils.trees import tensors_in

_SUSPICIOUS_STREAK = 4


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

    def close(self) -> None:
        self._patches.undo()
        self._remove_probes()
        if self._model.optimizer is not None:
            self._model.optimizer.rest()

    def begin(self, *, window_start: bool) -> float:
        """Before a batch's passes. Returns the loss scale."""
        phase = self._engine.phase
        if phase is GradientPhase.REDUCED or (window_start and phase is not GradientPhase.EMPTY):
            self._engine.discard_gradients()  # The user skipped the update.
        if self.scale is None:
            return 1.0
        if self._scaler is not None and window_start:
            self.scale.follow(self._scaler.state_dict())
        return self.scale.value

    def note(self, output: Any) -> None:
        self._loss = loss_of(output)

    def after_backward(self, loss: Tensor, *, last: bool) -> Tensor:
        """Lightning's backward hooks. The passes themselves were part of the step."""
        model = self._trainer.lightning_module
        loss = self._plugin.pre_backward(loss, model)
        if last:
            self._reduce()
        with self._showing("on_after_backward", ready=last):
            return self._plugin.post_backward(loss, model)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        result = closure()
        engine = self._engine
        if engine.phase is GradientPhase.EMPTY:
            return result
        self._reduce()
        with self._showing("on_before_optimizer_step", "configure_gradient_clipping", ready=True):
            lightning_compat.before_optimizer_step(self._plugin, self._model.module, optimizer)
        if not (overflow := engine.overflow):
            overlap = engine.mesh.shard_count > 1 and not lightning_compat.hooks_follow_update(self._trainer)
            engine.optimizer_step(overlap, **kwargs)
        if self.scale is not None:
            self.scale.update(overflow)
            if self._scaler is not None:
                self._scaler.load_state_dict(self.scale.state_dict())
            self._watch_overflows(self.scale)
        if overflow:
            logger.debug("The gradients are not finite, so the update is skipped.")
            engine.discard_gradients()
        return result

    def _reduce(self) -> None:
        self._engine.reduce_gradients(self.scale.value if self.scale else None)

    @contextlib.contextmanager
    def _showing(self, *hooks: str, ready: bool) -> Iterator[None]:
        sharded = self._model.optimizer
        if sharded is None or not any(lightning_compat.anyone_overrides(self._trainer, hook) for hook in hooks):
            yield
            return
        with sharded.show_gradients(dict(self._model.module.named_parameters()), ready=ready):
            yield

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


def _finite(value: Any) -> bool:
    tensors = [leaf for leaf in tensors_in(value) if type(leaf) is Tensor and leaf.is_floating_point()]
    return all(bool(tensor.isfinite().all()) for tensor in tensors)
