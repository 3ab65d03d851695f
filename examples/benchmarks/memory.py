"""Resident bytes per parameter on each rank, and bytes sent per step, beside DDP, ZeroRedundancyOptimizer and FSDP2.

python examples/benchmarks/memory.py            # 100M parameters, fused AdamW, 2 replicas (Linux only)
python examples/benchmarks/memory.py --scale    # 10M against 100M
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from contenders import DDP, PEERS, ZERO, Wide, batches, peer_step
from gauges import Resident, bytes_sent, record_no_collectives, return_freed_memory, use_huge_pages
from ranks import QUIET, print_table, run_ranks

from lightning_pp import PipelineShardingStrategy
from lightning_pp.tensors.placeholder import is_placeholder

MICROBATCHES = 2
WIDTH = 1024


@dataclass
class Setting:
    """One of `PEERS`, or ours with the given options."""

    peer: str | None = None
    stage: int = 1
    release: bool = False
    half: bool = False
    half_grads: bool = False
    pipeline: int = 1

    def __str__(self) -> str:
        notes = ["release_grads"] * self.release + [f"pipeline of {self.pipeline}"] * (self.pipeline > 1)
        return self.peer or ", ".join([f"stage {self.stage}", *notes])

    def dtypes(self) -> str:
        return " / ".join("bf16" if half else "fp32" for half in (self.half, self.half_grads))

    def matches(self, words: list[str]) -> bool:
        return any(word in f"{self} {self.dtypes()}" for word in words)

    def formula(self, replicas: int) -> float:
        """Bytes for each parameter of a stage between steps: weight, gradient, master weight and Adam's moments."""
        shards = replicas if self.stage else 1
        gradient = 0 if self.release else (2 if self.half_grads else 4) / (shards if self.stage >= 2 else 1)
        weight = (2 if self.half else 4) / (shards if self.stage == 3 else 1)
        return weight + gradient + (12 if self.half else 8) / shards


@dataclass
class Meter(pl.Callback):
    """Takes its readings after each optimizer step. The first peak counts from before the model is built."""

    resident: Resident = field(default_factory=Resident)
    peaks: list[int] = field(default_factory=list)
    between: list[int] = field(default_factory=list)
    sent: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def read(self) -> None:
        dist.barrier()
        self.times.append(time.perf_counter())
        self.sent.append(bytes_sent())
        self.peaks.append(self.resident.take_peak())
        self.between.append(self.resident.now())

    def on_train_batch_end(self, *args: Any) -> None:
        self.read()


def train(setting: Setting, depth: int, width: int, steps: int) -> tuple[Meter, int]:
    """Returns the readings and the number of parameters of this rank's stages."""
    meter = Meter()
    data = batches(steps, MICROBATCHES, width)
    model = Wide(depth, width, fused=True)
    if setting.peer:
        step = peer_step(setting.peer, model, MICROBATCHES)
        for batch in data:
            step(batch)
            meter.read()
        return meter, depth * width * (width + 1)
    strategy = PipelineShardingStrategy(
        pipeline_parallel_size=setting.pipeline,
        num_microbatches=MICROBATCHES,
        schedule="1f1b",
        sharding_stage=setting.stage,
        release_grads=setting.release,
        grad_dtype="bf16" if setting.half_grads else None,
    )
    precision: Any = "bf16-true" if setting.half else "32-true"
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        precision=precision,
        max_epochs=1,
        callbacks=[meter],
        **QUIET,
    )
    trainer.fit(model, data)
    return meter, sum(parameter.numel() for parameter in model.parameters() if not is_placeholder(parameter))


def on_rank(setting: Setting, depth: int, steps: int, default_malloc: bool) -> dict[str, float]:
    if not default_malloc:
        return_freed_memory()
    train(setting, 4, WIDTH, 2)  # Loads the code and starts the threads, which are no cost of a parameter.
    meter, parameters = train(setting, depth, WIDTH, steps)
    return {
        "parameters": parameters,
        "between": meter.between[-1],
        "first": max(meter.peaks[:-1]),
        "later": meter.peaks[-1],
        "sent": meter.sent[-1] - meter.sent[-2],
        "seconds": statistics.median(b - a for a, b in zip(meter.times, meter.times[1:], strict=False)),
    }


def settings() -> Iterator[Setting]:
    yield from (Setting(peer) for peer in PEERS)
    yield Setting(stage=0)
    for half, half_grads in [(False, False), (True, False), (True, True)]:
        for stage, release in [(1, False), (1, True), (2, False), (2, True), (3, False), (3, True)]:
            yield Setting(None, stage, release, half, half_grads)
    for half, stage, release in [
        (False, 1, False),
        (False, 2, False),
        (False, 2, True),
        (True, 2, False),
        (False, 3, True),
    ]:
        yield Setting(None, stage, release, half, pipeline=2)


def row(setting: Setting, args: argparse.Namespace) -> list[str]:
    depth = 2 * round(args.millions * 1e6 / WIDTH**2 / 2)
    steps = 3 if setting.peer in (DDP, ZERO) else 2  # DDP builds its buckets again in the second step.
    ranks = run_ranks(on_rank, args.replicas * setting.pipeline, setting, depth, steps, args.default_malloc)

    def per_parameter(key: str) -> str:
        low, high = (f"{pick(rank[key] / rank['parameters'] for rank in ranks):.{args.digits}f}" for pick in (min, max))
        return low if low == high else f"{low}-{high}"

    formula = "" if setting.peer else f"{setting.formula(args.replicas):g}"
    return [str(setting), setting.dtypes(), formula, *map(per_parameter, ["between", "first", "later", "sent"])]


def scale_row(setting: Setting, args: argparse.Namespace) -> list[str]:
    world = args.replicas * setting.pipeline
    small, large = (run_ranks(on_rank, world, setting, depth, 8, args.default_malloc) for depth in (10, 100))

    def growth(unit: float, *keys: str) -> str:
        before, after = (max(rank[key] for rank in ranks for key in keys) / unit for ranks in (small, large))
        return f"{before:.0f} to {after:.0f} ({after / before:.2f}x)"

    return [str(setting), growth(1e6, "between"), growth(1e6, "first", "later"), growth(1e-3, "seconds")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", type=float, default=100, help="of parameters")
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose name and dtypes contain one of these")
    parser.add_argument("--digits", type=int, default=1)
    parser.add_argument("--scale", action="store_true", help="compare 10M with 100M parameters")
    parser.add_argument("--default-malloc", action="store_true", help="let glibc keep freed memory for reuse")
    args = parser.parse_args()
    if args.millions < 4 or args.replicas < 2:
        parser.error("needs at least 4 million parameters and 2 replicas")
    use_huge_pages()
    record_no_collectives()
    if args.scale:
        chosen = [Setting(), Setting(stage=2, release=True), Setting(stage=2, pipeline=2)]
        header = ["Setting", "MB between steps", "MB at the peak", "ms per step"]
        print_table(header, (scale_row(setting, args) for setting in chosen if setting.matches(args.only)))
        return
    print(f"Bytes on a rank for each parameter of its stage; {args.replicas} replicas, {MICROBATCHES} micro-batches.\n")
    header = ["Setting", "Weights / gradients", "Formula", "Between steps", "Peak at the start", "Peak later"]
    chosen = [setting for setting in settings() if setting.matches(args.only)]
    print_table([*header, "Sent per step"], (row(setting, args) for setting in chosen))


if __name__ == "__main__":
    main()
