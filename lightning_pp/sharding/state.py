"""Turns a parameter's optimizer state into its shard's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lightning_pp.sharding.buckets import BucketParam
from lightning_pp.utils.trees import map_leaves, tensors_in

# torch.optim's per-parameter scalars, which a zero-dimensional parameter's shape cannot tell from elementwise state.
_SCALARS = {"step", "mu_product", "eta", "mu"}


def sliced(state: dict[str, Any], slot: BucketParam) -> dict[str, Any]:
    """This rank's part of a whole parameter's state."""
    return {key: slot.part_of(value) if _has_shape(key, value, slot.shape) else value for key, value in state.items()}


def placed(state: dict[str, Any], master: Tensor, group: dict[str, Any]) -> dict[str, Any]:
    """A copy of a shard's state, with the devices and dtypes that the optimizer would have given it."""

    def place(value: Tensor) -> Tensor:
        dtype = master.dtype if value.is_floating_point() else value.dtype
        if value.shape == master.shape:
            # Fused kernels need the master's strides.
            return torch.empty_like(master, dtype=dtype).copy_(value.detach())
        return value.detach().to(master.device, dtype, copy=True)

    result = {key: map_leaves(value, Tensor, place) for key, value in state.items() if key != "step"}
    if "step" in state:
        step = state["step"]
        if group.get("fused") or group.get("capturable"):
            step = torch.as_tensor(step).to(master.device, torch.float32, copy=True)
        elif isinstance(step, Tensor):
            step = step.to("cpu", copy=True)
        result = {"step": step, **result}
    return result


def parked(state: dict[str, Any], param: Tensor) -> dict[str, Any]:
    """A frozen parameter's state, on the host. A constant, such as Adagrad's initial sum, takes no memory."""
    result = dict(state)
    for key, value in state.items():
        if _has_shape(key, value, param.shape):
            first = value.reshape(-1)[0]
            result[key] = first.to("cpu", copy=True).expand(param.shape) if (value == first).all() else value.cpu()
    return result


def unshared(state: dict[str, Any], gradient: Tensor) -> dict[str, Any]:
    """The state without views of `gradient`, whose storage the next step overwrites."""
    address = gradient.untyped_storage().data_ptr()

    def is_view(value: Tensor) -> bool:
        return type(value) is Tensor and value.layout == torch.strided and value.untyped_storage().data_ptr() == address

    if not any(map(is_view, tensors_in(state))):
        return state
    return map_leaves(state, Tensor, lambda value: value.clone() if is_view(value) else value)


def _has_shape(key: str, value: Any, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and not (value.ndim == 0 and key in _SCALARS)
