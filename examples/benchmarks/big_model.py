"""Train a model that no rank could hold with its optimizer state, and find the largest that fits a memory cap.

python examples/benchmarks/big_model.py    # 4 ranks, fp32, fused AdamW (Linux only)

The cap is RLIMIT_DATA, on top of what a rank uses after training a tiny model. An allocation beyond it fails.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from contenders import DDP, FSDP, ZERO, Wide, batches, peer_step
from gauges import Resident, cap_memory, record_no_collectives, return_freed_memory, use_huge_pages
from ranks import QUIET, RankError, print_table, run_ranks

from lightning_pp import PipelineShardingStrategy

RANKS, WIDTH, STEPS, MICROBATCHES = 4, 1024, 2, 2
LAYER = WIDTH * (WIDTH + 1)
OURS: dict[str, dict[str, Any]] = {
    "Ours, pipeline of 4": {"pipeline_parallel_size": 4},
    "Ours, 4 replicas, stage 2": {"pipeline_parallel_size": 1, "sharding_stage": 2},
    "Ours, 4 replicas, stage 3": {"pipeline_parallel_size": 1, "sharding_stage": 3, "release_grads": True},
}
# The bytes for each parameter that a rank cannot do without. The search starts at the model that this allows.
FLOORS = {**dict(zip(OURS, (4, 7, 4), strict=True)), DDP: 16, ZERO: 10, FSDP: 4}


class Peaks(pl.Callback):
    def __init__(self) -> None:
        self.resident = Resident()
        self.values: list[int] = []

    def read(self, *args: Any) -> None:
        self.values.append(self.resident.take_peak())

    on_train_start = on_train_batch_end = read


def train(name: str, depth: int, width: int) -> list[int]:
    """This rank's peak while the model is built, and in each step."""
    peaks = Peaks()
    model, data = Wide(depth, width, fused=True), batches(STEPS, MICROBATCHES, width)
    if name in OURS:
        strategy = PipelineShardingStrategy(num_microbatches=MICROBATCHES, **OURS[name])
        flags = {"devices": dist.get_world_size(), "max_epochs": 1, "callbacks": [peaks], **QUIET}
        pl.Trainer(accelerator="cpu", strategy=strategy, **flags).fit(model, data)
        return peaks.values
    step = peer_step(name, model, MICROBATCHES)
    peaks.read()
    for batch in data:
        step(batch)
        peaks.read()
    return peaks.values


def on_rank(name: str, depth: int, cap: int) -> list[int]:
    return_freed_memory()
    train(name, 8, 64)  # Thread stacks count against the cap, so the threads start first.
    cap_memory(cap)
    return train(name, depth, WIDTH)


def attempt(name: str, depth: int, cap: int) -> list[list[int]] | None:
    """Each rank's peaks, or None if memory ran out."""
    try:
        return run_ranks(on_rank, RANKS, name, depth, cap)
    except RankError as error:
        if any(sign in str(error) for sign in ("allocate memory", "MemoryError", "bad_alloc", "start new thread")):
            return None
        raise


def under_cap(depth: int, cap: int) -> Iterator[list[str]]:
    for name in (next(iter(OURS)), DDP):
        ranks = attempt(name, depth, cap)
        if ranks is None:
            yield [name, *["out of memory"] * (1 + STEPS)]
        else:
            yield [name, *(", ".join(f"{peak / 1e6:.0f}" for peak in phase) for phase in zip(*ranks, strict=True))]


def largest(name: str, cap: int) -> list[str]:
    """Comes down from the bound by one layer at a time or, for a pipeline, by one for each rank."""
    stride, failed = OURS.get(name, {}).get("pipeline_parallel_size", 1), None
    for depth in range(int(cap / FLOORS[name] / LAYER) // stride * stride, 0, -stride):
        if (ranks := attempt(name, depth, cap)) is not None:
            failure = "" if failed is None else f"{failed * LAYER / 1e6:.1f}"
            return [name, f"{depth * LAYER / 1e6:.1f}", failure, f"{max(map(max, ranks)) / 1e6:.0f}"]
        failed = depth
    return [name, "none", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cap-mb", type=int, default=400, help="for each rank")
    parser.add_argument("--only", nargs="+", help="search only for those whose name contains one of these")
    parser.add_argument("--no-search", action="store_true")
    args = parser.parse_args()
    if args.cap_mb < 200:
        parser.error("the cap must be at least 200 MB")
    use_huge_pages()
    record_no_collectives()
    cap = args.cap_mb * 10**6
    if not args.only:
        depth = int(cap / 6 / LAYER) // RANKS * RANKS
        size = depth * LAYER / 1e6
        print(f"{size:.0f}M parameters: {12 * size:.0f} MB of weights and state. Cap: {args.cap_mb} MB a rank.\n")
        phases = ["construction", *(f"step {step + 1}" for step in range(STEPS))]
        print_table(["Strategy", *(f"Peak MB of each rank, {phase}" for phase in phases)], under_cap(depth, cap))
        print()
    if not args.no_search:
        header = ["Strategy", "Largest that trained, M parameters", "Next size, which failed", "Peak MB"]
        chosen = [name for name in FLOORS if any(word in name for word in args.only or [""])]
        print_table(header, (largest(name, cap) for name in chosen))


if __name__ == "__main__":
    main()
