"""The bytes that each rank holds and exchanges, apart from activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp.commands.project import describe
from lightning_pp.commands.traffic import Exchange
from lightning_pp.engine.config import Options
from lightning_pp.partition.blocks import ModelBlocks
from lightning_pp.partition.placement import Placement
from lightning_pp.partition.redistribute import held_by
from lightning_pp.sharding.buckets import assign_to_least_loaded
from lightning_pp.sharding.config import is_elementwise
from lightning_pp.sharding.reducers import Reducer
from lightning_pp.utils.dtypes import HALF, widened
from lightning_pp.utils.trees import tensors_in

WEIGHT_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16, "64-true": torch.float64}
# Distinct sizes, by which a state tensor's dimensions are traced back to the parameter's.
_PROBE = (3, 5, 7, 11, 13, 2, 4, 6)


class RankMemory(NamedTuple):
    """Bytes on one pipeline rank, in the replica that holds most.

    Attributes:
        weights: Parameters and buffers, frozen ones and copies of tied ones included.
        gradients: Those of the parameters that this rank trains.
        optimizer: Master weights and optimizer state on the device.
        in_transit: What belongs to another rank: the gradients of tied copies, the buckets that are being reduced from
            sharding stage 2 on, and the weights that stage 3 has gathered.
        host: Master weights and optimizer state under `offload_optimizer`.
        activations: What a step adds at its peak, with the batches and temporary tensors. 0 if no batch is known.
    """

    weights: int
    gradients: int
    optimizer: int
    in_transit: int
    host: int
    activations: int = 0

    @property
    def total(self) -> int:
        """All that is on the device."""
        return self.weights + self.gradients + self.optimizer + self.in_transit + self.activations


class Buckets(NamedTuple):
    """Stage 2's whole buckets: the bytes of one, and of all the `gradients` that pass through them."""

    size: int = 1
    gradients: int = 0

    @property
    def most(self) -> int:
        """One is being filled, beside those that are being reduced."""
        return min(self.gradients, (Reducer.in_flight + 1) * self.size)

    def held(self, share: np.ndarray) -> np.ndarray:
        """When a batch has made this `share` of its gradients. A bucket is allocated with its first."""
        return np.minimum(np.ceil(share * self.gradients / self.size) * self.size, self.most)


def shards_weights(options: Options, shards: int) -> bool:
    return options.sharding_stage == 3 and shards > 1


class _Sizes(NamedTuple):
    """The bytes of a tensor of the model, and of what goes with it."""

    options: Options
    precision: str

    def dtype(self, tensor: Tensor) -> torch.dtype:
        return WEIGHT_DTYPES.get(self.precision, tensor.dtype) if tensor.is_floating_point() else tensor.dtype

    def weight(self, tensor: Tensor) -> int:
        return tensor.numel() * self.dtype(tensor).itemsize

    def gradient(self, tensor: Tensor, wire: torch.dtype | None = None) -> int:
        return tensor.numel() * (wire or self.options.grad_dtype or widened(self.dtype(tensor))).itemsize


class Footprint:
    """Measures the optimizers' state once, and then prices any placement. The optimizers are unusable afterwards."""

    def __init__(self, optimizers: Sequence[Optimizer], notes: list[str]) -> None:
        self._elementwise = all(map(is_elementwise, optimizers))
        self._state: dict[int, int] = {}  # For each trained parameter, the number of values in its state.
        for parameter, values in (found for optimizer in optimizers for found in _state_sizes(optimizer, notes)):
            self._state[id(parameter)] = self._state.get(id(parameter), 0) + values

    def ranks(
        self, model_blocks: ModelBlocks, placement: Placement, shards: int, options: Options, precision: str
    ) -> tuple[RankMemory, ...]:
        sizes = _Sizes(options, precision)

        def update(tensor: Tensor) -> int:
            master = options.offload_optimizer or sizes.dtype(tensor) in HALF
            return (tensor.numel() * master + self._state[id(tensor)]) * widened(sizes.dtype(tensor)).itemsize

        def shard(measure: Callable[[Tensor], int], tensors: list[Tensor]) -> int:
            flat = options.sharding_layout == "flat" or (options.sharding_layout == "auto" and self._elementwise)
            return sum(map(measure, tensors)) // shards if flat else sum(map(measure, _largest_shard(tensors, shards)))

        result = []
        for rank in range(max(placement.ranks) + 1):
            owned, borrowed, private = self._parameters(model_blocks, placement, rank)
            weights = sum(map(sizes.weight, held_by(model_blocks, placement, rank)))
            gradients, optimizer = sum(map(sizes.gradient, owned)), shard(update, owned)
            in_transit = sum(map(sizes.gradient, borrowed))
            if shards_weights(options, shards):
                in_transit += self._gathered(model_blocks, private, sizes)
                weights += shard(sizes.weight, private) - sum(map(sizes.weight, private))
            in_transit += self.buckets(model_blocks, placement, rank, shards, options, precision).most
            if options.sharding_stage >= 2:
                gradients = shard(sizes.gradient, owned)
            host = optimizer * options.offload_optimizer
            result.append(RankMemory(weights, gradients, optimizer - host, in_transit, host))
        return tuple(result)

    def buckets(
        self, model_blocks: ModelBlocks, placement: Placement, rank: int, shards: int, options: Options, precision: str
    ) -> Buckets:
        if options.sharding_stage != 2 or shards == 1:
            return Buckets()
        gradients = list(map(_Sizes(options, precision).gradient, self._parameters(model_blocks, placement, rank)[0]))
        return Buckets(max([round(options.bucket_bytes), *gradients]), sum(gradients))

    def _parameters(self, model_blocks: ModelBlocks, placement: Placement, rank: int) -> tuple[list[Tensor], ...]:
        """Those that a rank trains, those that another trains for it, and those that no other rank holds."""
        held = {
            i: w.tensor for i, w in enumerate(model_blocks.weights) if w.is_parameter and rank in placement.holders[i]
        }
        trained = {index: tensor for index, tensor in held.items() if id(tensor) in self._state}
        return (
            [tensor for index, tensor in trained.items() if placement.owner(index) == rank],
            [tensor for index, tensor in trained.items() if placement.owner(index) != rank],
            [tensor for index, tensor in held.items() if len(placement.holders[index]) == 1],
        )

    def _gathered(self, model_blocks: ModelBlocks, sharded: list[Tensor], sizes: _Sizes) -> int:
        """Stage 3 holds the weights of the block that runs and of the next, and the gradients of two."""
        here, blocks = set(map(id, sharded)), dict[int, list[Tensor]]()
        for weight in (weight for weight in model_blocks.weights if id(weight.tensor) in here):
            blocks.setdefault(weight.home, []).append(weight.tensor)
        weights = [sum(map(sizes.weight, tensors)) for tensors in blocks.values()]
        gradients = [sum(sizes.gradient(t) for t in tensors if id(t) in self._state) for tensors in blocks.values()]
        return sum(sorted(weights)[-2:]) + sum(sorted(gradients)[-2:])

    def traffic(
        self,
        model_blocks: ModelBlocks,
        placement: Placement,
        shards: int,
        options: Options,
        precision: str,
        passes: int,
    ) -> tuple[list[Exchange], list[tuple[int, int, int]]]:
        """In a step of so many backward `passes`: each pipeline rank's exchange, and the messages for tied weights."""
        sizes, exchanges = _Sizes(options, precision), []
        for rank in range(max(placement.ranks) + 1):
            owned, _, private = self._parameters(model_blocks, placement, rank)
            wire = options.reduce_scatter_dtype or options.all_reduce_dtype
            scattered = sum(sizes.gradient(t, wire) for t in owned) * (passes if options.sharding_stage >= 2 else 1)
            gathers = dict.fromkeys(owned, 1) | dict.fromkeys(private * shards_weights(options, shards), 2 * passes)
            gathered = sum(times * sizes.weight(tensor) for tensor, times in gathers.items())
            exchanges.append(
                Exchange(scattered + gathered, sum(sizes.gradient(t, options.all_reduce_dtype) for t in owned))
            )
        ties = [
            (placement.owner(index), holder, sizes.gradient(weight.tensor) + sizes.weight(weight.tensor))
            for index, weight in enumerate(model_blocks.weights)
            for holder in placement.holders[index]
            if id(weight.tensor) in self._state
        ]
        return exchanges, ties


def _state_sizes(optimizer: Optimizer, notes: list[str]) -> Iterator[tuple[Tensor, int]]:
    """Each trained parameter, and the number of values in its state."""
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
                yield parameter, sum(shape.numel() for shape in _shapes(initial[parameter]))
            else:
                yield parameter, sum(_scaled(shape, parameter.shape) for shape in probe(number, parameter.ndim))
    optimizer.param_groups = groups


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
