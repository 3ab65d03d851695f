"""What it saves to begin the next forward pass while the new weights are being gathered.

    python examples/benchmarks/gather_overlap.py

On one machine a gather is a copy, which needs the cores that the forward pass needs. For a link that is slower than
memory, run this as root in a network namespace of its own:

    unshare -n sh -c 'ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 1mb latency 50ms &&
        python examples/benchmarks/gather_overlap.py'
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time

import lightning.pytorch as pl
from contenders import Wide, batches
from ranks import QUIET, print_table, run_ranks
from torch import Tensor

from lightning_pp import PipelineShardingStrategy

WIDTH = 1024
WARM_UP = 2


class Timed(Wide):
    def on_train_start(self) -> None:
        self.starts: list[float] = []

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        self.starts.append(time.perf_counter())
        return self(batch)


def step_time(args: argparse.Namespace, overlap: bool) -> float:
    # A hook of the user's between two steps makes the update wait for its gather.
    callbacks = [] if overlap else [pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)]
    strategy = PipelineShardingStrategy(pipeline_parallel_size=1, bucket_cap_mb=4)
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, callbacks=callbacks, **QUIET)
    trainer.fit(model := Timed(args.depth, WIDTH, fused=True), batches(WARM_UP + args.steps + 1, args.rows, WIDTH))
    return statistics.median(b - a for a, b in itertools.pairwise(model.starts[WARM_UP:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--rows", type=int, default=512, help="of a replica's batch")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("needs positive numbers")
    runs = ([run_ranks(step_time, 2, args, overlap)[0] for overlap in (False, True)] for _ in range(args.runs))
    rows = ([f"{without * 1e3:.0f}", f"{within * 1e3:.0f}", f"{without / within:.2f}x"] for without, within in runs)
    print_table(["Without overlap, ms per step", "With", "Ratio"], rows)


if __name__ == "__main__":
    main()
