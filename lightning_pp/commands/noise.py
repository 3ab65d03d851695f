"""Replacing torch's random draws by fixed values, so that ranks and micro-batches can be compared.

The CPU kernels themselves are replaced. That reaches every thread, fused operators such as attention, and blocks that
are recomputed in the backward pass. A Bernoulli draw becomes its mean, which makes dropout the identity. Other draws
vary along the last dimension only, so a row gets the same values in a micro-batch as in the whole batch.
"""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _quantiles(like: Tensor) -> Tensor:
    count = like.shape[-1] if like.ndim > 1 else 1  # A single dimension is taken to be the rows.
    values = torch.from_numpy(np.random.default_rng(0).uniform(0.001, 0.999, count))
    return values if like.ndim else values[0]


def _bernoulli(self: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
    mean = torch.as_tensor(p, dtype=torch.float64)
    return self.copy_(mean if self.is_floating_point() else _quantiles(self) < mean)


def _uniform(self: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    return self.copy_(low + (high - low) * _quantiles(self))


def _integers(self: Tensor, low: int, high: int | None, **_: Any) -> Tensor:
    return self.copy_((low + ((low + 2 if high is None else high) - low) * _quantiles(self)).floor())


def _normal(self: Tensor, mean: Any = 0.0, std: Any = 1.0, **_: Any) -> Tensor:
    return self.copy_(mean + std * torch.special.ndtri(_quantiles(self)))


def _normal_around(mean: Any, std: Any = 1.0, **_: Any) -> Tensor:
    return _normal(mean + std, mean, std)


def _exponential(self: Tensor, rate: float = 1.0, **_: Any) -> Tensor:
    return self.copy_(-_quantiles(self).log() / rate)


def _permutation(n: int, *, out: Tensor, **_: Any) -> Tensor:
    return out.resize_(n).copy_(torch.arange(n - 1, -1, -1))  # The identity would hide that rows are mixed.


_KERNELS: dict[str, Any] = {
    "bernoulli_.float": _bernoulli,
    "bernoulli_.Tensor": _bernoulli,
    "uniform_": _uniform,
    "random_.from": _integers,
    "random_.to": lambda self, high, **_: _integers(self, 0, high),
    "normal_": _normal,
    "normal.Tensor_float": _normal_around,
    "normal.float_Tensor": _normal_around,
    "normal.Tensor_Tensor": _normal_around,
    "exponential_": _exponential,
    "randperm.generator_out": _permutation,
}


def fix_draws() -> torch.library.Library:
    """For a process of our own only. The kernels stay replaced for as long as the result is kept."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in _KERNELS.items():
        library.impl(name, kernel, "CPU")
    return library


def reseed() -> None:
    """For the generators of Python and NumPy, and for torch's remaining distributions."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
