"""The sharding options, and which optimizers they suit."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import optim
from torch.optim import Optimizer

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.closure import needs_second_pass
from lightning_pp.utils import parsing
from lightning_pp.utils.parsing import option

_ELEMENTWISE = (
    optim.ASGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
# Matched by name, so that none of these libraries has to be imported.
_DISTRIBUTED = {"ZeroRedundancyOptimizer", "PostLocalSGDOptimizer", "OSS", "DistributedFusedAdam"}


def _sharding_stage(key: str, value: object) -> int:
    expected = "0 (no sharding), 1 (optimizer state), 2 (gradients as well) or 3 (weights as well)"
    number = parsing.finite_number(key, value, expected)
    if number not in (0, 1, 2, 3):
        raise ValueError(parsing.invalid(key, value, expected))
    return int(number)


@dataclass(frozen=True)
class ShardingConfig:
    """The strategy's options for how weights, gradients and optimizer state are held."""

    sharding_stage: int = option(1, _sharding_stage)
    sharding_layout: Literal["auto", "parameter", "flat"] = option("auto", parsing.choice("auto", "parameter", "flat"))
    sharding_group_size: int | None = option(None, parsing.group_size)
    all_reduce_dtype: torch.dtype | None = option(None, parsing.dtype)
    reduce_scatter_dtype: torch.dtype | None = option(None, parsing.dtype)
    grad_dtype: torch.dtype | None = option(None, parsing.dtype)
    release_grads: bool = option(False, parsing.flag)
    offload_optimizer: bool = option(False, parsing.flag)
    bucket_cap_mb: float | None = option(None, parsing.megabytes)

    @property
    def bucket_bytes(self) -> float:
        return (self.bucket_cap_mb or 16.0) * 2**20

    @property
    def unit_bytes(self) -> float:
        """Under ZeRO-3, smaller blocks are gathered together."""
        return (self.bucket_cap_mb or 4.0) * 2**20

    def scatters(self, mesh: Mesh) -> bool:
        """Whether gradients are sharded. In a sharding group of one, ZeRO-2 would only add traffic."""
        return self.sharding_stage >= 2 and mesh.shard_count > 1

    def shards_weights(self, mesh: Mesh) -> bool:
        return self.sharding_stage == 3 and mesh.shard_count > 1


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether updating slices of a parameter is known to equal updating the whole."""
    # torch wraps `step` on every subclass and schedulers wrap it on the instance, so compare what is underneath.
    step = inspect.unwrap(optimizer.step, stop=_is_not_torchs)
    return any(isinstance(optimizer, known) and step is inspect.unwrap(known.step) for known in _ELEMENTWISE)


def _is_not_torchs(function: Any) -> bool:
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith(("torch.", "lightning_pp."))


def check_optimizer(optimizer: Optimizer, config: ShardingConfig) -> None:
    """Raise `UnsupportedError` unless a rank that updates only its shards gets the optimizer's own result."""
    name = type(optimizer).__name__
    classes = type(optimizer).__mro__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if isinstance(optimizer, optim.LBFGS) or (closure is not None and closure.default is closure.empty):
        raise needs_second_pass(optimizer)
    if any(cls.__name__ in _DISTRIBUTED for cls in classes):
        raise UnsupportedError(
            f"{name} is already distributed. Return the plain optimizer from configure_optimizers; "
            "the strategy shards it."
        )
    if isinstance(optimizer, optim.SparseAdam):
        raise UnsupportedError("SparseAdam needs sparse gradients, but they are reduced as dense ones. Use Adam.")
    if config.sharding_layout == "flat" and not is_elementwise(optimizer):
        raise UnsupportedError(
            f"sharding_layout='flat' cuts parameters into slices, and {name} is not known to be elementwise. "
            "Use sharding_layout='parameter' or 'auto'."
        )
    if config.offload_optimizer and any(group.get("capturable") for group in optimizer.param_groups):
        raise UnsupportedError("offload_optimizer updates on the host, which capturable=True cannot. Drop one of them.")
