"""The models of the pipeline benchmarks, and one training step of each for every contender."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.utils.data import DataLoader

VOCABULARY = 256


class Embedding(nn.Module):
    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Parameter(torch.zeros(length, width))

    def forward(self, ids: Tensor) -> Tensor:
        return self.tokens(ids) + self.positions


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


@dataclass(frozen=True)
class Work:
    """Eight blocks. With a `length`, a GPT; without, linear layers."""

    width: int
    length: int | None
    rows: int
    microbatches: int
    steps: int

    def layers(self) -> list[nn.Module]:
        """Eight parts, which the peers are given ready-made."""
        torch.manual_seed(0)
        if self.length is None:
            return [nn.Sequential(nn.Linear(self.width, self.width), nn.Tanh()) for _ in range(8)]
        first, *middle, last = (Block(self.width) for _ in range(8))
        head = nn.LayerNorm(self.width), nn.Linear(self.width, VOCABULARY)
        return [nn.Sequential(Embedding(self.width, self.length), first), *middle, nn.Sequential(last, *head)]

    def stage(self, layers: list[nn.Module]) -> nn.Module:
        return nn.Sequential(*layers)

    def batch(self) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(0)
        if self.length is None:
            x, y = torch.randn(2, self.rows, self.width, generator=generator)
        else:
            x, y = torch.randint(VOCABULARY, (2, self.rows, self.length), generator=generator)
        return x, y

    def loader(self, steps: int) -> DataLoader[Any]:
        return DataLoader([self.batch()] * steps, batch_size=None)  # type: ignore[arg-type]

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (
            F.mse_loss(output, target)
            if self.length is None
            else F.cross_entropy(output.flatten(0, 1), target.flatten())
        )


WORK = {
    "transformer-4": Work(width=256, length=64, rows=16, microbatches=4, steps=15),
    "transformer-8": Work(width=256, length=64, rows=16, microbatches=8, steps=15),
    "overhead-16": Work(width=64, length=None, rows=64, microbatches=16, steps=60),
}


def optimizer_for(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4, fused=True)


class Module(pl.LightningModule):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work, self.layers = work, nn.Sequential(*work.layers())

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.work.loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizer_for(self.parameters())


def torch_step(work: Work, name: str) -> Callable[[], None]:
    rank, layers, (x, y) = dist.get_rank(), work.layers(), work.batch()
    own, count = {"1f1b": ([rank], 2), "interleaved": ([rank, rank + 2], 4), "zbv": ([rank, 3 - rank], 4)}[name]
    size, group = len(layers) // count, dist.new_group()
    modules = [work.stage(layers[stage * size : (stage + 1) * size]) for stage in own]
    stages = [
        pipelining.PipelineStage(module, stage, count, torch.device("cpu"), group=group)
        for module, stage in zip(modules, own, strict=True)
    ]
    if name == "1f1b":
        schedule: Any = pipelining.Schedule1F1B(stages[0], work.microbatches, loss_fn=work.loss)
    else:
        kind = pipelining.ScheduleInterleaved1F1B if name == "interleaved" else pipelining.ScheduleZBVZeroBubble
        schedule = kind(stages, work.microbatches, loss_fn=work.loss)
    optimizer = optimizer_for(nn.ModuleList(modules).parameters())

    def step() -> None:
        optimizer.zero_grad()
        schedule.step(*[x] * (0 in own), target=y if count - 1 in own else None, return_outputs=False)
        optimizer.step()

    return step


def half_the_work(work: Work) -> Callable[[], None]:
    """The whole model on half of the micro-batches and half an update, with no communication: about the limit."""
    model, (x, y) = nn.Sequential(*work.layers()), work.batch()
    optimizer = optimizer_for(model[:4].parameters())
    parts = list(zip(x.chunk(work.microbatches), y.chunk(work.microbatches), strict=True))[::2]

    def step() -> None:
        model.zero_grad()
        for inputs, target in parts:
            work.loss(model(inputs), target).backward()
        optimizer.step()

    return step


def deepspeed_step(work: Work) -> Callable[[], None]:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.pipe import PipelineModule

    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    with contextlib.redirect_stdout(sys.stderr):  # It prints its layers, into our table.
        model = PipelineModule(work.layers(), num_stages=2, loss_fn=work.loss, partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": work.rows // work.microbatches,
        "gradient_accumulation_steps": work.microbatches,
        "gradient_clipping": 0.0,
        "steps_per_print": 1 << 30,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_for(model.parameters()), config=config)
    x, y = work.batch()
    parts = list(zip(x.chunk(work.microbatches), y.chunk(work.microbatches), strict=True))
    return lambda: engine.train_batch(iter(parts))
