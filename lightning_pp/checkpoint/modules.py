"""Whole modules inside a checkpoint, as `save_hyperparameters` leaves when it is given a backbone."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn

from lightning_pp.checkpoint.agreement import agree
from lightning_pp.checkpoint.save_planner import SavePlanner
from lightning_pp.checkpoint.sharded_tensor import gather
from lightning_pp.utils import trees


def complete_modules(checkpoint: dict[str, Any], catalog: SavePlanner, action: str) -> dict[str, Any]:
    """On rank 0, replace each module that has placeholders by a copy that has their values."""
    group = catalog.mesh.world_host
    modules = {trees.dotted(keys): module for keys, module in trees.leaves_by_path(checkpoint, nn.Module).items()}
    held: dict[Any, dict[Any, Tensor]] = {
        name: dict([*module.named_parameters(), *module.named_buffers()]) for name, module in modules.items()
    }
    plan = catalog.locate(held, action, everything=False)
    if not plan:
        return checkpoint
    whole = gather(list(plan.values()), group, action)

    def complete() -> dict[str, Any]:
        memo: dict[int, Any] = {}
        for (module, name), spread in plan.items():
            tensor, value = held[module][name], whole[spread]
            memo[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
        return trees.map_paths(checkpoint, lambda _, x: copy.deepcopy(x, memo) if isinstance(x, nn.Module) else x)

    return agree(group, action, lambda: complete() if group.rank() == 0 else checkpoint)
