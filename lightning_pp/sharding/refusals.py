"""Refuses an optimizer that needs more than a rank has."""

from __future__ import annotations

import warnings

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_pp.distributed.collectives import all_reduce_max
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.config import ShardingConfig, is_elementwise
from lightning_pp.sharding.groups import listed
from lightning_pp.sharding.probe import Needs, find_needs
from lightning_pp.sharding.retrials import Retrials

_REMEDY = "`pipeline_parallel_size=1, sharding_stage=0`, where each rank has all parameters"


def check_needs(optimizer: Optimizer, config: ShardingConfig, mesh: Mesh) -> Needs:
    """Raise `UnsupportedError` if the optimizer needs more than a rank has. Collective."""
    if is_elementwise(optimizer):
        return Needs.ITSELF
    if mesh.pipeline_size == mesh.shard_count == 1:
        return Needs.ALL_PARAMETERS
    needs = Needs(int(all_reduce_max([_find(optimizer, config, mesh)], mesh.world_host)[0]))
    _refuse(type(optimizer).__name__, needs, config)
    if needs is Needs.UNKNOWN and mesh.rank == 0:
        warnings.warn(
            f"{type(optimizer).__name__} cannot be tried on tiny parameters, so it is taken to update each parameter "
            f"on its own. If it looks across them, as for a global norm, the result is wrong unless you use {_REMEDY}.",
            stacklevel=1,
        )
    return needs


def retrials_of(optimizer: Optimizer, config: ShardingConfig, mesh: Mesh) -> Retrials:
    """They go on checking what `check_needs` has checked."""

    def retry() -> None:
        _refuse(type(optimizer).__name__, _find(optimizer, config, mesh, running=True), config)

    return Retrials(
        optimizer, None if is_elementwise(optimizer) or mesh.pipeline_size == mesh.shard_count == 1 else retry
    )


def _find(optimizer: Optimizer, config: ShardingConfig, mesh: Mesh, *, running: bool = False) -> Needs:
    device = torch.device("cpu") if config.offload_optimizer else mesh.device
    return find_needs(optimizer, device, sharded=mesh.shard_count > 1, running=running)


def _refuse(name: str, needs: Needs, config: ShardingConfig) -> None:
    if needs is Needs.OUTSIDE_STATE:
        raise UnsupportedError(
            f"{name}'s step changes state outside the optimizer, such as a global counter, so it cannot be tried for "
            f"whether it looks across parameters. Keep that state in an attribute of the optimizer, or use {_REMEDY}."
        )
    if needs is Needs.ALL_WEIGHTS:
        raise UnsupportedError(
            f"{name}'s step computes something from all weights, such as an average, but other ranks are still "
            f"updating some of them. Keep that in `self.state[parameter]`, compute it in a hook, or use {_REMEDY}."
        )
    if needs is Needs.ALL_PARAMETERS:
        raise UnsupportedError(
            f"{name}'s update of one parameter depends on the others, as with a global norm, a shared step size or "
            f"skipping on NaN, but a rank has only some of them. Use {_REMEDY}, or turn that feature off. For "
            "clipping, the Trainer's `gradient_clip_val` works."
        )
    if needs is Needs.FROZEN_PARAMETERS:
        raise UnsupportedError(
            f"{name}'s step changes frozen parameters, but a rank gives it only those that it trains. Change them in "
            f"a hook such as `on_train_batch_end`, leave them out of the optimizer, or use {_REMEDY}."
        )
    if needs is Needs.ALL_STATISTICS and config.sharding_layout != "parameter":
        raise UnsupportedError(
            f"{name} keeps a number that it computes from several parameters, such as their norm or a count, but a "
            f"rank has only some of them. Use {_REMEDY}. If nothing reads it, say so by `sharding_layout='parameter'`."
        )
    if needs is Needs.ALL_DRAWS and config.sharding_layout != "parameter":
        raise UnsupportedError(
            f"{name} draws random numbers, and a rank that has only some parameters would draw others. Use {_REMEDY}."
            " If other draws will do and it updates each parameter on its own, say so by `sharding_layout='parameter'`."
        )


def check_parameters(model: nn.Module, optimizer: Optimizer) -> None:
    known = set(map(id, model.parameters()))
    for parameter in (parameter for key, parameter in listed(optimizer).items() if key not in known):
        raise UnsupportedError(
            f"The optimizer has a tensor of shape {tuple(parameter.shape)} that is not a parameter of the "
            "LightningModule, so no rank would train it. Register it as an attribute of one of its modules."
        )
