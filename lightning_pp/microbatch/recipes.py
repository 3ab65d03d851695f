"""Writing down a call so that it can be made again on other rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_pp.microbatch.graph import Node, Operand, Recipe
from lightning_pp.microbatch.watching import TorchCall
from lightning_pp.utils.trees import map_leaves

LONGEST_RECIPE = 100


def constant(tensor: Tensor) -> Recipe:
    return Recipe(lambda: tensor, (), {}, ())


def form_of(tensor: Tensor) -> Recipe:
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    return Recipe(lambda: torch.empty((), dtype=dtype, device=device).expand(shape), (), {}, ())


def template(call: TorchCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positions = itertools.count()
    return map_leaves((call.args, call.kwargs), Tensor, lambda _: Operand(next(positions)))


def recipe_for(call: TorchCall, function: Callable[..., Any], inputs: list[Node]) -> Recipe | None:
    for node in inputs:
        if node.recipe is None or node.depth > LONGEST_RECIPE:
            return None
    return Recipe(function, *template(call), inputs, call.in_place)
