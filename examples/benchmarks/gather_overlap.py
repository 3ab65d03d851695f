"""What it saves to begin the next forward pass while the new weights are being gathered.

    python examples/benchmarks/gather_overlap.py

On one machine a gather is a copy, which needs the cores that the forward pass needs. For a link that is slower than
memory, run this as root in a network namespace of its own:

    unshare -n sh -c 'ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 1mb latency 50ms &&
        python examples/benchmarks/gather_overlap.py'
"""

from __future__ import annotations

import argparse
import operator
import statistics
import time

import lightning.pytorch as pl
from contenders import Wide, batches
from ranks import QUIET, print_table, run_ranks
from torch import Tensor

from lightning_pp import PipelineShardingStrategy

WIDTH = 1024
TURN = 3  # Steps. The first of a turn is not counted, since the update before it was made the other way.


class Alternating(Wide):
    """Turns the overlap off with a hook between two steps, which makes the update wait for its gather."""

    def on_train_start(self) -> None:
        self.starts: list[float] = []

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        self.starts.append(time.perf_counter())
        vars(self).pop("on_train_batch_end", None)
        if batch_idx // TURN % 2 == 0:
            self.on_train_batch_end = lambda *_: None
        return self(batch)


def turn_times(args: argparse.Namespace) -> list[float]:
    strategy = PipelineShardingStrategy(pipeline_parallel_size=1, bucket_cap_mb=4)
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **QUIET)
    model = Alternating(args.depth, WIDTH, fused=True)
    trainer.fit(model, batches(2 * args.turns * TURN + 1, args.rows, WIDTH))
    return [
        (end - start) / (TURN - 1) for start, end in zip(model.starts[1::TURN], model.starts[TURN::TURN], strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--rows", type=int, default=512, help="of a replica's batch")
    parser.add_argument("--turns", type=int, default=20, help="with the overlap, and as many without")
    args = parser.parse_args()
    if min(args.depth, args.rows) < 1 or args.turns < 2:
        parser.error("needs positive sizes, and at least 2 turns")
    times = run_ranks(turn_times, 2, args)[0]
    without, within = times[::2], times[1::2]
    low, median, high = statistics.quantiles(map(operator.truediv, without, within), n=4)
    medians = [f"{statistics.median(found) * 1e3:.0f}" for found in (without, within)]
    header = ["Without overlap, ms per step", "With", "Ratio", "Quartiles"]
    print_table(header, [[*medians, f"{median:.2f}x", f"{low:.2f}-{high:.2f}"]])


if __name__ == "__main__":
    main()
