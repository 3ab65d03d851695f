"""Finding the loss in a training step's output."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_pp.utils.dtypes import widened


def loss_of(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def loss_seeds(output: Any, factor: float) -> list[tuple[Tensor, Tensor]]:
    """The loss in a training step's output, with the gradient to start from."""
    loss = loss_of(output)
    if not isinstance(loss, Tensor) or factor == 0:
        return []  # Lightning reports a wrong output, and a micro-batch without weight may well have a NaN loss.
    if not loss.requires_grad or loss.numel() != 1:
        problem = "does not require a gradient" if loss.numel() == 1 else f"has shape {tuple(loss.shape)}"
        raise RuntimeError(f"The loss that `training_step` returned {problem}. Return a scalar made from the weights.")
    wide = widened(loss.dtype)
    return [(loss, torch.full_like(loss, factor, dtype=wide).to(loss.dtype))]
