"""A batch for each rank against DDP and FSDP2, and a validation epoch against one rank, with the 8-block GPT.

python examples/benchmarks/per_rank_speed.py    # 2 ranks, one thread each

The contenders take turns within one run. Ours is timed inside Lightning's loops; the others are bare PyTorch loops.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from ranks import QUIET, print_table, run_ranks
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from workloads import WORK, Module, Work, optimizer_for

from lightning_pp.tensors.placeholder import is_placeholder

OURS, WARM_UP, VALIDATION_BATCHES = "ours", 4, 16
Times = dict[str, list[float]]


def timed(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def peer_step(work: Work, sharded: bool) -> Callable[[], None]:
    model: Any = nn.Sequential(*work.layers())
    if sharded:  # At its fastest, which keeps the weights from the forward to the backward pass.
        mesh = init_device_mesh("cpu", (2,))
        for part in (*model, model):
            fully_shard(part, mesh=mesh, reshard_after_forward=False)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, (x, y) = optimizer_for(model.parameters()), work.batch()

    def step() -> None:
        work.loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def held_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if not is_placeholder(tensor))


class Turns(pl.Callback):
    """Runs the peers' steps between ours. Ours lasts from the end of one call to the start of the next."""

    def __init__(self, peers: dict[str, Callable[[], None]]) -> None:
        self._peers, self._start = peers, 0.0
        self.times: Times = defaultdict(list)

    def on_train_batch_end(self, *_: object) -> None:
        dist.barrier()
        self.times[OURS].append(time.perf_counter() - self._start)
        for name, step in self._peers.items():
            self.times[name].append(timed(step))
        self._start = time.perf_counter()


def train(work: Work, steps: int) -> tuple[Times, float]:
    """The times, and this rank's share of the weights, and so of the gradients and the optimizer's state."""
    turns, model = Turns({"DDP": peer_step(work, False), "FSDP2": peer_step(work, True)}), Module(work)
    whole = held_bytes(model.parameters())
    trainer = pl.Trainer(
        strategy="pp_sharding_ddp", accelerator="cpu", devices=2, max_epochs=1, callbacks=[turns], **QUIET
    )
    trainer.fit(model, work.loader(2 * (steps + WARM_UP)))
    return {name: times[WARM_UP:] for name, times in turns.times.items()}, held_bytes(model.parameters()) / whole


class Validated(Module):
    def on_validation_epoch_start(self) -> None:
        dist.barrier()
        self.start = time.perf_counter()

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("loss", self.training_step(batch, batch_idx))

    def on_validation_epoch_end(self) -> None:
        dist.barrier()
        self.seconds = time.perf_counter() - self.start


def validate(work: Work, strategy: str, epochs: int) -> Times:
    """With the placement that training has chosen."""
    model, plain, batch, times = Validated(work), Module(work), work.batch(), defaultdict(list)
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_steps=2, limit_val_batches=0, **QUIET)
    trainer.fit(model, work.loader(4))
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, **QUIET)

    @torch.inference_mode()
    def on_one_rank() -> None:
        for index in range(VALIDATION_BATCHES if dist.get_rank() == 0 else 0):
            plain.training_step(list(batch), index)

    for _ in range(epochs + 1):
        trainer.validate(model, work.loader(VALIDATION_BATCHES), verbose=False)
        times[OURS].append(model.seconds)
        times["one rank"].append(timed(on_one_rank))
    return {name: found[1:] for name, found in times.items()}


def rows(what: str, times: Times) -> list[list[str]]:
    return [
        [
            what,
            peer,
            *(f"{1000 * statistics.median(times[name]):.0f}" for name in (OURS, peer)),
            f"{statistics.median(theirs / ours for theirs, ours in zip(times[peer], times[OURS], strict=True)):.2f}x",
        ]
        for peer in times
        if peer != OURS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=7, help="of validation")
    args = parser.parse_args()
    work, table = replace(WORK["transformer-4"], rows=8), []
    if args.steps:
        times, shares = zip(*run_ranks(train, 2, work, args.steps), strict=True)
        table += rows(f"A training step, with {max(shares):.2f}x DDP's bytes on the fuller rank", times[0])
    for strategy in ("pp_sharding", "pp_sharding_ddp") if args.epochs else ():
        table += rows(
            f"{VALIDATION_BATCHES} validation batches, `{strategy}`",
            run_ranks(validate, 2, work, strategy, args.epochs)[0],
        )
    print_table(["Work", "Against", "Ours, ms", "Theirs, ms", "Our speed"], table)


if __name__ == "__main__":
    main()
