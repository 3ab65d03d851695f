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


def check_needs(optimizer: Optimizer, config: ShardingConfig, mesh: Mesh) -> Needs:
    """Raise `UnsupportedError` if the optimizer needs more than a rank has. Collective."""
    if is_elementwise(optimizer):
        return Needs.ITSELF
    if mesh.pipeline_size == mesh.shard_count == 1:
        return Needs.ALL_PARAMETERS
    found = find_needs(optimizer, torch.device("cpu") if config.offload_optimizer else mesh.device)
    needs, name = Needs(int(all_reduce_max([found], mesh.world_host)[0])), type(optimizer).__name__
    remedy = "`pipeline_parallel_size=1, sharding_stage=0`, where each rank has all parameters"
    if needs is Needs.ALL_PARAMETERS:
        raise UnsupportedError(
            f"{name}'s update of one parameter depends on the others, as with a global norm, a shared step size or "
            f"skipping on NaN, but a rank has only some of them. Use {remedy}, or turn that feature off. For clipping, "
            "the Trainer's `gradient_clip_val` works."
        )
    if needs is Needs.ALL_DRAWS and config.sharding_layout != "parameter":
        raise UnsupportedError(
            f"{name} draws random numbers, and a rank that has only some parameters would draw others. Use {remedy}. "
            "If other draws will do and it updates each parameter on its own, say so by `sharding_layout='parameter'`."
        )
    if needs is Needs.UNKNOWN and mesh.rank == 0:
        warnings.warn(
            f"{name} cannot be tried on tiny parameters, so it is taken to update each parameter on its own. If it "
            f"looks across them, as for a global norm, the result is wrong unless you use {remedy}.",
            stacklevel=1,
        )
    return needs


def check_parameters(model: nn.Module, optimizer: Optimizer) -> None:
    known = set(map(id, model.parameters()))
    for parameter in (parameter for key, parameter in listed(optimizer).items() if key not in known):
        raise UnsupportedError(
            f"The optimizer has a tensor of shape {tuple(parameter.shape)} that is not a parameter of the "
            "LightningModule, so no rank would train it. Register it as an attribute of one of its modules."
        )
