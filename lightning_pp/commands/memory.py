"""The bytes that each rank holds, apart from activations."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.commands.project import describe
from lightning_pp.engine.config import Options
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.partition.redistribute import held_by
from lightning_pp.sharding.buckets import assign_to_least_loaded
from lightning_pp.sharding.config import is_elementwise
from lightning_pp.utils.dtypes import HALF, widened
from lightning_pp.utils.trees import tensors_in

_WEIGHT_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
# Distinct sizes, by which a state tensor's dimensions are traced back to the parameter's.
_PROBE = (3, 5, 7, 11, 13, 2, 4, 6)
_BUCKETS_IN_TRANSIT = 2


class RankMemory(NamedTuple):
    """Bytes on one pipeline rank, in the replica that holds most.

    Attributes:
        weights: Parameters and buffers, frozen ones and copies of tied ones included.
        gradients: Those of the parameters that this rank trains.
        optimizer: Master weights and optimizer state on the device.
        in_transit: Gradients that belong to another rank: those of tied copies, and stage 2's buckets.
        host: Master weights and optimizer state under `offload_optimizer`.
    """

    weights: int
    gradients: int
    optimizer: int
    in_transit: int
    host: int

    @property
    def total(self) -> int:
        """All that is on the device."""
        return self.weights + self.gradients + self.optimizer + self.in_transit


class Footprint:
    """Measures the optimizer's state once, and then prices any placement. The optimizer is unusable afterwards."""

    def __init__(self, optimizer: Optimizer, notes: list[str]) -> None:
        self._elementwise = is_elementwise(optimizer)
        self._state: dict[int, int] = {}  # For each trained parameter, the number of values in its state.
        groups, initial = list(optimizer.param_groups), dict(optimizer.state)

        @functools.cache
        def probe(group: int, dimensions: int) -> list[torch.Size]:
            tiny = nn.Parameter(torch.ones(_PROBE[:dimensions]))
            tiny.grad = torch.ones_like(tiny)
            on_host: dict[str, bool] = {key: False for key in ("fused", "capturable") if key in groups[group]}
            optimizer.param_groups = [{**groups[group], **on_host, "params": [tiny]}]
            optimizer.state.clear()
            try:
                optimizer.step()
            except Exception as error:
                note = f"Adam's state is assumed, because the optimizer cannot step on the CPU: {describe(error)}."
                notes.extend({note} - set(notes))
                return [tiny.shape] * 2
            return _shapes(optimizer.state.get(tiny))

        for number, group in enumerate(groups):
            for parameter in (parameter for parameter in group["params"] if parameter.requires_grad):
                if initial.get(parameter):
                    sizes = [shape.numel() for shape in _shapes(initial[parameter])]
                else:
                    sizes = [_scaled(shape, parameter.shape) for shape in probe(number, parameter.ndim)]
                self._state[id(parameter)] = sum(sizes)

    def ranks(
        self, model_blocks: ModelBlocks, placement: Placement, shards: int, options: Options, precision: str
    ) -> tuple[RankMemory, ...]:
        def dtype(tensor: Tensor) -> torch.dtype:
            return _WEIGHT_DTYPES.get(precision, tensor.dtype) if tensor.is_floating_point() else tensor.dtype

        def gradient(tensor: Tensor) -> int:
            return tensor.numel() * (options.grad_dtype or widened(dtype(tensor))).itemsize

        def update(tensor: Tensor) -> int:
            master = options.offload_optimizer or dtype(tensor) in HALF
            return (tensor.numel() * master + self._state[id(tensor)]) * widened(dtype(tensor)).itemsize

        flat = options.sharding_layout == "flat" or (options.sharding_layout == "auto" and self._elementwise)
        result = []
        for rank in range(max(placement.ranks) + 1):
            held = {i: weight.tensor for i, weight in enumerate(model_blocks.weights) if rank in placement.holders[i]}
            trained = {i: tensor for i, tensor in held.items() if id(tensor) in self._state}
            owned = [tensor for i, tensor in trained.items() if placement.owner(i) == rank]
            share, divisor = (owned, shards) if flat else (_largest_shard(owned, shards), 1)
            gradients, optimizer = sum(map(gradient, owned)), sum(map(update, share)) // divisor
            in_transit = sum(map(gradient, trained.values())) - gradients
            if options.sharding_stage == 2 and shards > 1:
                cap = round(options.bucket_bytes)
                in_transit += min(gradients, _BUCKETS_IN_TRANSIT * max([cap, *map(gradient, owned)]))
                gradients = sum(map(gradient, share)) // divisor
            weights = sum(tensor.numel() * dtype(tensor).itemsize for tensor in held_by(model_blocks, placement, rank))
            host = optimizer * options.offload_optimizer
            result.append(RankMemory(weights, gradients, optimizer - host, in_transit, host))
        return tuple(result)


def _shapes(state: object) -> list[torch.Size]:
    return [leaf.shape for leaf in tensors_in(state)]


def _scaled(probed: torch.Size, shape: torch.Size) -> int:
    """The size of a state tensor for a parameter of `shape`. It may be factored, as Adafactor's is."""
    sizes = {math.prod(_PROBE[: len(shape)]): shape.numel(), **dict(zip(_PROBE, shape, strict=False))}
    return math.prod(sizes.get(size, size) for size in probed)


def _largest_shard(tensors: list[Tensor], shards: int) -> list[Tensor]:
    """The parameters of the fullest rank under `sharding_layout="parameter"`."""
    loads = [0] * shards
    ranks = assign_to_least_loaded([tensor.numel() for tensor in tensors], loads)
    fullest = loads.index(max(loads))
    return [tensor for tensor, rank in zip(tensors, ranks, strict=True) if rank == fullest]
