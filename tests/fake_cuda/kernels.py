"""Operators that torch calls for CUDA tensors and has no CPU kernel for, written with ordinary ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.backends.cudnn.rnn
from torch import Tensor

_library = torch.library.Library("aten", "IMPL")


# SyncBatchNorm


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.dim() - 2))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = (x - _per_channel(mean, x)) * _per_channel(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _per_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sum_dy = grad.sum(_other_dims(x), dtype=mean.dtype)
    sum_dy_xmu = (grad * (x - _per_channel(mean, x))).sum(_other_dims(x))
    dtype = mean.dtype if weight is None else weight.dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


def batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = (x - _per_channel(mean, x)) * _per_channel(invstd**2 * sum_dy_xmu / total, x)
    scale = _per_channel(invstd if weight is None else invstd * weight, x)
    return ((grad - _per_channel(sum_dy / total, x) - slope) * scale).to(x.dtype)


# Recurrent layers. The last result of a cell is a workspace for its backward kernel, which autograd replaces here.


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _thnn_fused_lstm_cell(
    x: Tensor, hidden: Tensor, cell: Tensor, x_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    admit, forget, candidate, emit = (_biased(x, x_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, x.new_empty(0)


def _thnn_fused_gru_cell(
    x: Tensor, hidden: Tensor, state: Tensor, x_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x_reset, x_update, x_new = _biased(x, x_bias).chunk(3, 1)
    reset, update, new = _biased(hidden, hidden_bias).chunk(3, 1)
    new = (x_new + (x_reset + reset).sigmoid() * new).tanh()
    return new + (x_update + update).sigmoid() * (state - new), x.new_empty(0)


def _cudnn_rnn_flatten_weight(weights: Sequence[Tensor], *settings: Any) -> Tensor:
    """As with cuDNN, the weights move into one new buffer."""
    flat = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


def install() -> None:
    kernels: list[Callable[..., Any]] = [
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
        _cudnn_rnn_flatten_weight,
    ]
    for kernel in kernels:
        _library.impl(kernel.__name__, kernel, "CUDA")
    for cell in (_thnn_fused_lstm_cell, _thnn_fused_gru_cell):
        _library.impl(cell.__name__, cell, "CUDA")
        _library.impl(cell.__name__, cell, "AutogradCUDA")
    # Enough of cuDNN for `RNNBase.flatten_parameters` to do its work.
    torch.backends.cudnn.is_acceptable = lambda tensor: tensor.is_cuda and tensor.is_floating_point()
    torch.backends.cudnn.rnn.get_cudnn_mode = lambda mode: 0
    torch._use_cudnn_rnn_flatten_weight = lambda: True
