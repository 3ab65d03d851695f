"""A rank's optimizer state in a form that names no layout, as checkpoints read and write it, and its conversions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_pp.sharding.buckets import BucketParam
from lightning_pp.utils.trees import map_leaves, tensors_in

ParamState = dict[str, Any]
"""Whatever the user's optimizer keeps for one parameter."""

SCALAR_STATE = {"step", "mu_product", "eta", "mu"}
"""torch.optim's counters. For a zero-dimensional parameter, only the name tells them from elementwise state."""

WRAPPER_STATES = "wrapper_states"
"""The key, in the innermost optimizer's state for a parameter, of the states of the optimizers around it."""


@dataclass
class ParamShard:
    """Elements ``start:stop`` of the flattened parameter ``name``, which this rank updates.

    With ``whole``, ``master`` has the parameter's shape and ``state`` is whatever the optimizer keeps for it.
    Otherwise ``master`` is one-dimensional, and so is every elementwise tensor in ``state``; the other values in
    ``state`` (such as ``step``) are the same for all shards of the parameter. The tensors are live, not copies.
    """

    name: str
    start: int
    stop: int
    whole: bool
    master: Tensor
    state: ParamState

    @property
    def has_stepped(self) -> bool:
        """False without state, and for the initial state that some optimizers' constructors create."""
        return bool(self.state and self.state.get("step", 1) != 0)


StateReader = Callable[[ParamShard], ParamState]
"""Gives the saved optimizer state of a shard, shaped as ``ParamShard.state`` is; empty if none was saved."""


def sliced(state: ParamState, param: BucketParam) -> ParamState:
    """This rank's part of a whole parameter's state."""
    return {key: param.part_of(value) if _has_shape(key, value, param.shape) else value for key, value in state.items()}


def copied_for(state: ParamState, master: Tensor, group: dict[str, Any]) -> ParamState:
    """A copy of a shard's state, with the devices and dtypes that the optimizer would have given it."""

    def convert(value: Tensor) -> Tensor:
        dtype = master.dtype if value.is_floating_point() else value.dtype
        if value.shape == master.shape:
            # Fused kernels need the master's strides.
            return torch.empty_like(master, dtype=dtype).copy_(value.detach())
        return value.detach().to(master.device, dtype, copy=True)

    result = {key: map_leaves(value, Tensor, convert) for key, value in state.items() if key != "step"}
    if "step" in state:
        step = state["step"]
        if group.get("fused") or group.get("capturable"):
            step = torch.as_tensor(step).to(master.device, torch.float32, copy=True)
        elif isinstance(step, Tensor):
            step = step.to("cpu", copy=True)
        result = {"step": step, **result}
    return result


def offloaded(state: ParamState, tensor: Tensor) -> ParamState:
    """A frozen parameter's state, on the host. A constant, such as Adagrad's initial sum, takes no memory."""
    result = dict(state)
    for key, value in state.items():
        if _has_shape(key, value, tensor.shape):
            first = value.reshape(-1)[0]
            result[key] = first.to("cpu", copy=True).expand(tensor.shape) if (value == first).all() else value.cpu()
    return result


def unshared(state: ParamState, gradient: Tensor) -> ParamState:
    """The state without views of `gradient`, whose storage the next step overwrites."""
    address = gradient.untyped_storage().data_ptr()

    def is_view(value: Tensor) -> bool:
        return type(value) is Tensor and value.layout == torch.strided and value.untyped_storage().data_ptr() == address

    if not any(map(is_view, tensors_in(state))):
        return state
    return map_leaves(state, Tensor, lambda value: value.clone() if is_view(value) else value)


def _has_shape(key: str, value: object, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape and not (value.ndim == 0 and key in SCALAR_STATE)
