"""The dynamic loss scale of one fit, and the diagnosis when gradients overflow at every scale."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.loss_scaler import LossScaler
from lightning_pp.utils.torch_compat import DisableTorchFunction, version_of
from lightning_pp.utils.trees import tensors_in

_SUSPICIOUS_STREAK = 4


class LossScaling:
    """Keeps our `scale` and the precision plugin's `GradScaler`, if it has one, in step."""

    def __init__(self, model: PartitionedModel, scale: LossScaler, scaler: Any) -> None:
        self._model, self._scale, self._scaler = model, scale, scaler
        self._origin: tuple[int, str] | None = None  # A block's place in the order of use, and a description.
        self._probes: list[RemovableHandle] = []
        self._followed: list[Any] | None = None  # The scaler's state when it was last set.

    @property
    def value(self) -> float:
        return self._scale.value

    def follow_scaler(self) -> None:
        """Take over what the user has done to the plugin's."""
        if self._scaler is not None and self._followed != self._scaler_state():
            self._scale.follow(self._scaler.state_dict())

    def update(self, overflow: bool, loss: Any) -> None:
        """After an optimizer step, or in its place. Collective."""
        scale = self._scale
        scale.update(overflow)
        if self._scaler is not None:
            self._scaler.load_state_dict(scale.state_dict())
            self._followed = self._scaler_state()
        if scale.overflows_in_a_row == 0:
            self.close()
        elif scale.overflows_in_a_row >= _SUSPICIOUS_STREAK and not self._probes:
            model = self._model
            self._probes = [
                block.register_forward_hook(partial(self._probe, name, model.placement.order.index(index)))
                for index, (name, block) in enumerate(model.model_blocks.blocks)
                if model.placement.chunk_of[index] in model.chunks()
            ]
        if scale.exhausted:
            raise PipelineError(self._diagnosis(scale, loss))
        self._origin = None

    def _scaler_state(self) -> list[Any]:
        """What changes when the scaler does. Reading its tensors would make the host wait for the device."""
        fields = vars(self._scaler).values()
        return [(id(value), version_of(value)) if isinstance(value, Tensor) else repr(value) for value in fields]

    def _probe(self, name: str, position: int, block: nn.Module, args: Any, output: Any) -> None:
        with DisableTorchFunction():
            if self._origin is None and not _finite(output):
                self._origin = position, f"{'the output' if _finite(args) else 'the input'} of `{name}`"

    def close(self) -> None:
        while self._probes:
            self._probes.pop().remove()

    def _diagnosis(self, scale: LossScaler, loss: Any) -> str:
        model = self._model
        assert model.optimizer is not None
        names = model.optimizer.non_finite_names()
        found = all_gather_values((self._origin, _finite(loss)), model.mesh.world_host)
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
