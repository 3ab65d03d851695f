"""What it costs to cut batches exactly, with default options on two ranks.

    python examples/benchmarks/cutting_costs.py

The trial's time is given in steady steps. Runs of three steady steps take turns, with and without tracer and guards.
The first of each is not counted, since ranks may still be catching up with the step before.
"""

from __future__ import annotations

import statistics
import time
from typing import Any

import lightning.pytorch as pl
import torch
import transformers as hf
from gauges import Resident, return_freed_memory
from pipeline_costs import Language, fit
from ranks import print_table, run_ranks
from torch.utils.data import DataLoader
from workloads import WORK, Module

from lightning_pp.strategy.cutting import Cutting

PAIRS = {"8-block GPT": 10, "transformers' Llama": 10, "Tiny layers": 100}


def workload(name: str, steps: int) -> tuple[pl.LightningModule, Any]:
    if name != "transformers' Llama":
        work = WORK["transformer-8" if name == "8-block GPT" else "overhead-16"]
        return Module(work), work.loader(steps)
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "vocab_size": 1024}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=8))
    return Language(model), DataLoader([torch.randint(1024, (16, 64))] * steps, batch_size=None)


class Alternate(pl.Callback):
    """Takes the trial's rules away in every other run of three steps, which leaves plain accumulation by rows."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.rules: Any = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        cutting = trainer.strategy._state.fitting.cutting
        self.rules = self.rules or cutting.verdict.rules
        cutting.verdict = cutting.verdict._replace(rules=None if batch_idx // 3 % 2 else self.rules)
        self.start = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(time.perf_counter() - self.start)


def times(name: str) -> tuple[float, float, float]:
    """The trial's seconds, a step's, and the median ratio of a guarded run to the plain one after it."""
    spent, hold_trial = [], Cutting._hold_trial

    def timed(*args: Any) -> bool:
        torch.distributed.barrier()
        start = time.perf_counter()
        held = hold_trial(*args)
        spent.append(time.perf_counter() - start)
        return held

    Cutting._hold_trial = timed
    clock = Alternate()
    fit(*workload(name, 6 + 6 * PAIRS[name]), {}, callbacks=[clock])
    runs = [statistics.mean(clock.times[start + 1 : start + 3]) for start in range(6, len(clock.times), 3)]
    guarded, plain = runs[::2], runs[1::2]
    return sum(spent), statistics.median(guarded), statistics.median(a / b for a, b in zip(guarded, plain, strict=True))


def peaks(name: str) -> tuple[float, float]:
    """Peak resident memory until the end of the trial, and in the steps after it."""
    return_freed_memory()
    memory, found, hold_trial = Resident(), [], Cutting._hold_trial

    def measured(*args: Any) -> bool:
        held = hold_trial(*args)
        found.append(memory.take_peak())
        return held

    Cutting._hold_trial = measured
    fit(*workload(name, 4), {})
    return found[0], memory.take_peak()


def row(name: str) -> list[str]:
    runs = [run_ranks(times, 2, name)[0] for _ in range(3)]
    step, ratio = (statistics.median(run[index] for run in runs) for index in (1, 2))
    trial = statistics.median(run[0] / run[1] for run in runs)
    during, after = (max(each) / 2**20 for each in zip(*run_ranks(peaks, 2, name), strict=True))
    return [name, f"{step * 1e3:.0f}", f"{trial:.1f}", f"{ratio - 1:+.1%}", f"{during:.0f} / {after:.0f}"]


if __name__ == "__main__":
    print_table(["Work", "Step, ms", "Trial, in steps", "Guards", "Peak MiB: trial / steps"], map(row, PAIRS))
