"""Our step, inside `Trainer.fit`, against torch.distributed.pipelining and DeepSpeed, on two ranks.

All contenders take turns, one step each, in the same processes, with the same fused optimizer. Our time is that of a
whole turn of Lightning's loop. Only one of our settings runs at a time, so each row is a run of its own.

    python examples/benchmarks/pipeline_speed.py [--work transformer-4 ...] [--schedule auto ...] [--deepspeed]
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from ranks import QUIET, print_table, run_ranks
from workloads import WORK, Module, deepspeed_step, half_the_work, torch_step

from lightning_pp import PipelineShardingStrategy

WARM_UP = 3
PEERS = {"torch 1F1B": "1f1b", "torch interleaved": "interleaved", "torch ZBV": "zbv"}


class TakeTurns(pl.Callback):
    def __init__(self, others: dict[str, Callable[[], Any]]) -> None:
        self.others = others
        self.times: dict[str, list[float]] = {name: [] for name in ["ours", *others]}
        self._started: float | None = None

    def on_train_batch_end(self, *_: Any) -> None:
        for name, step in [("ours", None), *self.others.items()]:
            if step is not None:
                step()
            dist.barrier()  # A step is over when it is over on both ranks.
            now = time.perf_counter()
            if self._started is not None:
                self.times[name].append(now - self._started)
            self._started = now


def measure(name: str, options: dict[str, Any], steps: int, deepspeed: bool, timeline: str | None) -> Any:
    work = WORK[name]
    others = {label: torch_step(work, schedule) for label, schedule in PEERS.items()}
    others["half the work"] = half_the_work(work)
    if deepspeed:
        others["DeepSpeed"] = deepspeed_step(work)
    turns = TakeTurns(others)
    strategy = PipelineShardingStrategy(pipeline_parallel_size=2, num_microbatches=work.microbatches, **options)
    if timeline:
        strategy.record_timeline(timeline, step=steps + WARM_UP - 1)
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, callbacks=[turns], **QUIET)
    trainer.fit(Module(work), work.loader(steps + WARM_UP))
    return strategy._state.engine.plan.schedule, {name: times[-steps:] for name, times in turns.times.items()}


def row(name: str, options: dict[str, Any], arguments: argparse.Namespace) -> list[str]:
    steps = arguments.steps or WORK[name].steps
    schedule, times = run_ranks(measure, 2, name, options, steps, arguments.deepspeed, arguments.timeline)[0]
    medians = {label: statistics.median(values) for label, values in times.items()}

    def ratio(label: str) -> str:
        return f"{statistics.median(a / b for a, b in zip(times[label], times['ours'], strict=True)):.2f}x"

    setting = schedule + " (auto)" * (options["schedule"] == "auto") + ", sync_recv" * (options["sync_recv"] is True)
    best = min(PEERS, key=medians.__getitem__)
    return [name, setting, *(f"{value * 1e3:.1f}" for value in medians.values()), ratio("torch 1F1B"), ratio(best)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--schedule", nargs="+", default=["auto"])
    parser.add_argument("--sync-recv", nargs="+", choices=["auto", "true"], default=["auto"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--deepspeed", action="store_true", help="needs deepspeed, ninja and g++")
    parser.add_argument("--timeline", help="record the last step to this path, plus .svg and .json")
    arguments = parser.parse_args()
    times = ["ours", *PEERS, "half the work", *["DeepSpeed"] * arguments.deepspeed]
    print_table(
        ["Work", "Our schedule", *(f"{label}, ms" for label in times), "Against 1F1B", "Against torch's best"],
        (
            row(name, {"schedule": schedule, "sync_recv": sync == "true" or "auto"}, arguments)
            for name in arguments.work
            for schedule in arguments.schedule
            for sync in arguments.sync_recv
        ),
    )


if __name__ == "__main__":
    main()
