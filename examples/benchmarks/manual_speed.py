"""Manual optimization in its common form against automatic optimization, under a pipeline of two ranks.

Both train the same model with the same clipping, optimizer and scheduler. Short fits of each take turns in the same
processes, and a step's time is that of a whole turn of Lightning's loop.

    python examples/benchmarks/manual_speed.py [--work transformer-4 ...] [--rounds 3] [--steps 8]
"""

from __future__ import annotations

import argparse
import statistics
import time
from itertools import pairwise
from typing import Any

import lightning.pytorch as pl
import torch
from ranks import QUIET, print_table, run_ranks
from torch import Tensor
from workloads import WORK, Module, Work

from lightning_pp import PipelineShardingStrategy
from lightning_pp.strategy.strategy import session_of

WARM_UP = 3
CLIP = 1.0


class Automatic(Module):
    def configure_optimizers(self) -> Any:
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer), "interval": "step"}]


class Manual(Automatic):
    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.automatic_optimization = False

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        optimizer: Any = self.optimizers()
        scheduler: Any = self.lr_schedulers()
        optimizer.zero_grad()
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        self.clip_gradients(optimizer, CLIP)
        optimizer.step()
        scheduler.step()
        return loss


class Clock(pl.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.ends.append(time.perf_counter())


def step_time(kind: type[Automatic], work: Work, per_rank: bool, steps: int) -> float:
    options: dict[str, Any] = {"batch_per_rank": True} if per_rank else {"num_microbatches": work.microbatches}
    strategy, clock = PipelineShardingStrategy(pipeline_parallel_size=2, **options), Clock()
    flags = {**QUIET, "gradient_clip_val": None if kind is Manual else CLIP, "use_distributed_sampler": False}
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, callbacks=[clock], **flags)
    trainer.fit(kind(work), work.loader(steps + WARM_UP))
    if whole := session_of(strategy).fitting.whole:
        raise RuntimeError(f"The step was not pipelined, because {whole}.")
    return statistics.median(end - start for start, end in pairwise(clock.ends[WARM_UP - 1 :]))


def measure(name: str, per_rank: bool, rounds: int, steps: int) -> list[list[float]]:
    return [[step_time(kind, WORK[name], per_rank, steps) for kind in (Automatic, Manual)] for _ in range(rounds)]


def row(name: str, per_rank: bool, arguments: argparse.Namespace) -> list[str]:
    rounds = run_ranks(measure, 2, name, per_rank, arguments.rounds, arguments.steps)[0]
    medians = (f"{statistics.median(times) * 1e3:.1f}" for times in zip(*rounds, strict=True))
    ratio = statistics.median(automatic / manual for automatic, manual in rounds)
    return [name, "pp_sharding_ddp" if per_rank else "pp_sharding", *medians, f"{ratio:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", nargs="+", choices=WORK, default=["transformer-4"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    print_table(
        ["Work", "Strategy", "Automatic, ms", "Manual, ms", "Manual's speed"],
        (row(name, per_rank, arguments) for name in arguments.work for per_rank in (False, True)),
    )


if __name__ == "__main__":
    main()
