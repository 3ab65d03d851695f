"""The model of the sharding benchmarks, and its training step under DDP, ZeroRedundancyOptimizer and FSDP2."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

DDP, ZERO, FSDP = PEERS = "DDP", "DDP + ZeroRedundancyOptimizer", "FSDP2"


class Wide(pl.LightningModule):
    """Square linear layers, built in `configure_model`. With few rows, weights dominate both memory and time."""

    def __init__(self, depth: int, width: int, fused: bool = False) -> None:
        super().__init__()
        self.depth, self.width = depth, width
        self.adam: dict[str, Any] = {"lr": 1e-5, "fused": fused or None}
        self.layers = nn.ModuleList()

    def configure_model(self) -> None:
        while len(self.layers) < self.depth:
            self.layers.append(nn.Linear(self.width, self.width))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + 0.1 * layer(x).tanh()
        return x.square().mean()

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **self.adam)


def batches(count: int, rows: int, width: int) -> DataLoader:
    """This rank's `count` batches. The loader has a distributed sampler already, so Lightning adds none."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    data: Any = torch.randn(count, rows, width, generator=generator)
    sampler: Any = torch.utils.data.DistributedSampler(data, num_replicas=1, rank=0, shuffle=False)
    return DataLoader(data, batch_size=None, sampler=sampler)


def peer_step(peer: str, model: Wide, microbatches: int = 1, *, reshard: bool = True) -> Callable[[Tensor], None]:
    """Build and wrap `model` in the way that suits `peer` best, and return its optimizer step on a batch.

    Args:
        reshard: FSDP2 frees a layer's weights after its forward pass, which is its default and saves the most memory.
    """
    optimizer: torch.optim.Optimizer
    wrapped: Any = model
    if peer == FSDP:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        while len(model.layers) < model.depth:  # Sharded as it is built, so that the model is never whole.
            layer = nn.Linear(model.width, model.width)
            fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
            model.layers.append(layer)
        fully_shard(model, mesh=mesh)
    else:
        model.configure_model()
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if peer == ZERO:
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **model.adam
        )
    else:
        optimizer = model.configure_optimizers()

    def step(batch: Tensor) -> None:
        for index, part in enumerate(batch.tensor_split(microbatches), 1):
            with wrapped.no_sync() if peer != FSDP and index < microbatches else contextlib.nullcontext():
                (wrapped(part) / microbatches).backward()
        optimizer.step()
        # Under `no_sync`, DDP would allocate new gradients beside its buckets.
        optimizer.zero_grad(set_to_none=peer == FSDP or microbatches == 1)

    return step
