"""Replacing torch's random draws by the trial's fixed values, so that ranks and micro-batches can be compared.

The CPU kernels themselves are replaced. That reaches every thread, fused operators such as attention, and blocks that
are recomputed in the backward pass.
"""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp.microbatch import draws


def _normal_around(mean: Any, std: Any = 1.0, **_: Any) -> Tensor:
    return draws.normal(mean + std, mean, std)


_KERNELS: dict[str, Any] = {
    "bernoulli_.float": draws.bernoulli,
    "bernoulli_.Tensor": draws.bernoulli,
    "uniform_": draws.uniform,
    "random_.from": draws.integers,
    "random_.to": lambda self, high, **_: draws.integers(self, 0, high),
    "normal_": draws.normal,
    "normal.Tensor_float": _normal_around,
    "normal.float_Tensor": _normal_around,
    "normal.Tensor_Tensor": _normal_around,
    "exponential_": draws.exponential,
    "randperm.generator_out": draws.permutation,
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
