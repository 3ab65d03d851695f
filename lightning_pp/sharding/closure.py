"""The closure that an optimizer's `step` gets, although the backward pass is over by then."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_pp.errors import UnsupportedError
from lightning_pp.tensors.storageless import Kwargs
from lightning_pp.utils.torch_compat import version_of


def needs_second_pass(optimizer: Optimizer) -> UnsupportedError:
    return UnsupportedError(
        f"{type(optimizer).__name__} evaluates the loss again through a closure, but gradients are reduced once per "
        "step here. Use an optimizer that needs only the gradient, such as AdamW, or strategy='ddp'."
    )


def closure_argument(optimizer: Optimizer, tensors: list[Tensor], loss: Callable[[], Any]) -> Kwargs:
    """For a step on `tensors`. The closure may be called once, before their weights or gradients are changed."""
    parameters = inspect.signature(type(optimizer).step).parameters
    if "closure" not in parameters and all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        return {}
    gradients = [tensor.grad for tensor in tensors]
    watched = [tensor for tensor in (*tensors, *gradients) if tensor is not None]
    versions = [list(map(version_of, watched))]

    def closure() -> Any:
        if not versions or versions.pop() != list(map(version_of, watched)):
            raise needs_second_pass(optimizer)
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = gradient
        return loss()

    return {"closure": closure}
