"""Fixed values in place of torch's random draws, so that a batch and its micro-batches can be compared.

A Bernoulli draw becomes its mean, which makes dropout the identity. Other draws vary along the last dimension only, so
a row gets the same values in a micro-batch as in the whole batch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_pp.utils.torch_compat import OpOverload, schema_of


def _quantiles(like: Tensor) -> Tensor:
    count = like.shape[-1] if like.ndim > 1 else 1  # A single dimension is taken to be the rows.
    values = torch.from_numpy(np.random.default_rng(0).uniform(0.001, 0.999, count)).to(like.device)
    return values if like.ndim else values[0]


def bernoulli(self: Tensor, p: Any = 0.5, **_: Any) -> Tensor:
    mean = torch.as_tensor(p, dtype=torch.float64, device=self.device)
    return self.copy_(mean if self.is_floating_point() else _quantiles(self) < mean)


def uniform(self: Tensor, low: float = 0.0, high: float = 1.0, **_: Any) -> Tensor:
    return self.copy_(low + (high - low) * _quantiles(self))


def integers(self: Tensor, low: int, high: int | None, **_: Any) -> Tensor:
    return self.copy_((low + ((low + 2 if high is None else high) - low) * _quantiles(self)).floor())


def normal(self: Tensor, mean: Any = 0.0, std: Any = 1.0, **_: Any) -> Tensor:
    return self.copy_(mean + std * torch.special.ndtri(_quantiles(self)))


def exponential(self: Tensor, rate: float = 1.0, **_: Any) -> Tensor:
    return self.copy_(-_quantiles(self).log() / rate)


def permutation(n: int, *, out: Tensor, **_: Any) -> Tensor:
    return out.resize_(n).copy_(torch.arange(n - 1, -1, -1))  # The identity would hide that rows are mixed.


def _bounded(out: Tensor, given: dict[str, Any]) -> Tensor:
    return integers(out, given.get("low", given.get("from", 0)), given.get("high", given.get("to")))


_REFILLS: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "bernoulli": lambda out, given: bernoulli(out, given.get("p", 0.5 if out is given["self"] else given["self"])),
    **dict.fromkeys(
        ("rand", "rand_like", "uniform"), lambda out, given: uniform(out, given.get("from", 0), given.get("to", 1))
    ),
    **dict.fromkeys(
        ("randn", "randn_like", "normal"), lambda out, given: normal(out, given.get("mean", 0), given.get("std", 1))
    ),
    **dict.fromkeys(("randint", "randint_like", "random"), _bounded),
    "exponential": lambda out, given: exponential(out, given.get("lambd", 1.0)),
    "randperm": lambda out, given: permutation(given["n"], out=out),
}


def fixed_draw(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call an ATen operator that draws. One that is not known here keeps its draws."""
    name, names = operator.overloadpacket.__name__.rstrip("_"), [item.name for item in schema_of(operator).arguments]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if (rate := "p" if name == "native_dropout" else "dropout_p") in given:  # Fused kernels, such as attention's.
        args = tuple(0.0 if key == rate else value for key, value in zip(names, args, strict=False))
        return operator(*args, **{key: 0.0 if key == rate else value for key, value in kwargs.items()})
    result = operator(*args, **kwargs)
    return _REFILLS[name](result, given) if name in _REFILLS else result
