"""The time of a step that is mostly communication and the update, against ZeroRedundancyOptimizer and FSDP2.

python examples/benchmarks/sharding_speed.py              # 2 replicas, one thread each
python examples/benchmarks/sharding_speed.py --stage 3    # the like of FSDP2's default, which reshards

The contenders take turns within one run, so that a change in the machine's load reaches all of them. Ours is timed
inside `Trainer.fit`, with Lightning's whole loop; the others are bare PyTorch loops.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from contenders import FSDP, ZERO, Wide, batches, peer_step
from ranks import QUIET, print_table, run_ranks
from torch import Tensor

from lightning_pp import PipelineShardingStrategy

OURS = "Ours"
WARM_UP = 3


class Turns(pl.Callback):
    """After each of the Trainer's steps, every peer makes one on the same batch."""

    def __init__(self, peers: dict[str, Callable[[Tensor], None]]) -> None:
        self.peers = peers
        self.times: dict[str, list[float]] = defaultdict(list)
        self._start = time.perf_counter()

    def _lap(self, name: str) -> None:
        dist.barrier()
        self._start, start = time.perf_counter(), self._start
        self.times[name].append(self._start - start)

    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, batch: Tensor, batch_idx: int) -> None:
        self._lap(OURS)
        peers = list(self.peers.items())
        turn = batch_idx % len(peers)  # A step pays for the heap that the one before left, so the order rotates.
        for name, step in peers[turn:] + peers[:turn]:
            step(batch)
            self._lap(name)


def on_rank(args: argparse.Namespace) -> dict[str, list[float]]:
    def model() -> Wide:
        return Wide(args.depth, args.width, args.fused)

    peers = {ZERO: peer_step(ZERO, model()), FSDP: peer_step(FSDP, model())}
    peers[f"{FSDP}, reshard_after_forward=False"] = peer_step(FSDP, model(), reshard=False)
    turns = Turns(peers)
    strategy = PipelineShardingStrategy(pipeline_parallel_size=1, sharding_stage=args.stage, release_grads=args.release)
    flags = {"devices": args.replicas, "max_epochs": 1, "callbacks": [turns], **QUIET}
    trainer = pl.Trainer(accelerator="cpu", strategy=strategy, **flags)
    trainer.fit(model(), batches(WARM_UP + args.steps, args.rows, args.width))
    return {name: times[WARM_UP:] for name, times in turns.times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--rows", type=int, default=8, help="of a replica's batch")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--stage", type=int, default=1, choices=[0, 1, 2, 3])
    parser.add_argument("--release", action="store_true", help="release_grads=True")
    parser.add_argument("--fused", action="store_true", help="fused AdamW, for every contender")
    args = parser.parse_args()
    if min(args.depth, args.width, args.rows) < 1 or min(args.steps, args.replicas) < 2:
        parser.error("needs positive sizes, and at least 2 steps and 2 replicas")
    times = run_ranks(on_rank, args.replicas, args)[0]

    def row(name: str) -> list[str]:
        low, median, high = (1e3 * value for value in statistics.quantiles(times[name], n=4))
        ratio = median / 1e3 / statistics.median(times[OURS])
        return [name, f"{median:.1f}", f"{low:.1f}-{high:.1f}", f"{ratio:.2f}x"]

    print(
        f"{args.depth * args.width * (args.width + 1) / 1e6:.0f}M parameters, {args.replicas} replicas of {args.rows} "
        f"rows, {'fused ' * args.fused}AdamW, stage {args.stage}, {args.steps} steps.\n"
    )
    print_table(["Strategy", "Median ms per step", "Quartiles", "Time over ours"], map(row, times))


if __name__ == "__main__":
    main()
