"""One rank's Trainers, and the comparison of their results with plain PyTorch's."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch import Tensor

from gpu_check.model import LanguageModel
from gpu_check.plan import Layout
from lightning_pp import PipelineShardingStrategy

Contender = str | dict[str, Any]
"""The name "ddp" or "fsdp2", or the options of `PipelineShardingStrategy`."""


@dataclass
class Rank:
    index: int
    layout: Layout
    fake: bool

    @property
    def world(self) -> int:
        return self.layout.ranks

    def trainer(self, contender: Contender, **flags: Any) -> pl.Trainer:
        """The first one starts the process group, as it does for a user."""
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        flags = {"max_epochs": 1, "use_distributed_sampler": False, **dict.fromkeys(quiet, False), **flags}
        devices = 1 if self.layout.shared else self.world
        return pl.Trainer(strategy=self._strategy(contender), accelerator="cuda", devices=devices, **flags)

    def _strategy(self, contender: Contender) -> Strategy:
        if contender == "ddp":
            return DDPStrategy(gradient_as_bucket_view=True)
        if isinstance(contender, str):
            return ModelParallelStrategy(data_parallel_size=self.world, tensor_parallel_size=1)
        if not self.layout.shared:
            return PipelineShardingStrategy(**contender)
        devices = [torch.device("cuda", 0)] * self.world
        return PipelineShardingStrategy(**contender, parallel_devices=devices, process_group_backend="gloo")


def largest(value: float) -> float:
    """Over all ranks. NaN counts as infinite."""
    tensor = torch.tensor(value, dtype=torch.float64, device="cuda").nan_to_num(torch.inf)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


class Overflows(pl.Callback):
    """Notes the steps that float16's loss scale has skipped."""

    def __init__(self) -> None:
        self.steps: set[int] = set()
        self._scale = 1.0

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._scale = trainer.strategy.loss_scale

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if trainer.strategy.loss_scale < self._scale:
            self.steps.add(trainer.global_step - 1)


def update_error(trainer: Any, fresh: LanguageModel, skipped: Container[int] = (), parts: int = 1) -> float:
    """How far the trained weights are from plain PyTorch's in float32, as a share of how far those have moved.

    Args:
        fresh: The same model, untrained.
        parts: Plain PyTorch accumulates over so many equal parts of a batch, to save memory.
    """

    def flat(model: torch.nn.Module) -> Tensor:
        return torch.cat([weight.detach().flatten().cuda().double() for weight in model.parameters()])

    with trainer.strategy.full_weights():
        actual = flat(trainer.lightning_module)
    initial, optimizer = flat(fresh.cuda()), fresh.configure_optimizers()
    for step, tokens in enumerate([*fresh.tokens] * trainer.max_epochs):
        if step not in skipped:
            for part in tokens.cuda().chunk(parts):
                (fresh(part) / parts).backward()
            optimizer.step()
            optimizer.zero_grad()
    return largest(((actual - flat(fresh)).norm() / (flat(fresh) - initial).norm()).item())
