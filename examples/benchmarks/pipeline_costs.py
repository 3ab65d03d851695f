"""What pipelining costs besides speed against its peers.

    python examples/benchmarks/pipeline_costs.py [replay] [scaling] [memory] [overlap] [balance]

replay   Replay's own CPU time for a micro-batch on each rank, for transformers' Llama with thin layers.
scaling  The CPU time of a step of 800 micro-batches against that of one of 80, with tiny layers.
memory   Peak resident memory of a training step, ours and torch.distributed.pipelining's, each in fresh processes.
overlap  Batch size 1 with accumulation, with and without `overlap_accumulation`, in alternating runs.
balance  The slowest stage of the automatic split of GPT-2, against the best split of the blocks' measured times.
"""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import lightning.pytorch as pl
import torch
import transformers as hf
from gauges import Resident, mapped_files, return_freed_memory
from ranks import QUIET, print_table, run_ranks
from torch.utils.data import DataLoader
from workloads import WORK, Module, Work, torch_step

from lightning_pp import PipelineShardingStrategy
from lightning_pp.engine.engine import Engine
from lightning_pp.engine.model import PartitionedModel
from lightning_pp.utils import torch_compat


class Language(pl.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, ids: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.model(input_ids=ids, labels=ids).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-4, fused=True)


class EachBatch(pl.Callback):
    def __init__(self, read: Callable[[], float]) -> None:
        self.read, self.values = read, []

    def on_train_batch_end(self, *_: Any) -> None:
        self.values.append(self.read())

    def median_increase(self, stride: int = 1) -> float:
        return statistics.median(b - a for a, b in itertools.pairwise(self.values[2 * stride - 1 :: stride]))


def fit(module: pl.LightningModule, data: Any, options: dict[str, Any], **flags: Any) -> None:
    strategy, devices = PipelineShardingStrategy(**options), torch.distributed.get_world_size()
    flags = {**QUIET, "max_epochs": 1, **flags}
    pl.Trainer(strategy=strategy, accelerator="cpu", devices=devices, **flags).fit(module, data)


def time_outside_layers(depth: int, cache: bool) -> float:
    """A micro-batch's CPU time in this process, less that in the layers' forward passes, autograd and the update."""
    useful = 0.0

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal useful
            start = time.thread_time()
            result = function(*args, **kwargs)
            useful += time.thread_time() - start
            return result

        return wrapper

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    module = Language(hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=depth, use_cache=cache)))
    layer = type(module.model.model.layers[0])
    layer.forward = counted(layer.forward)
    torch_compat._engine_run_backward = counted(torch_compat._engine_run_backward)
    Engine.optimizer_step = counted(Engine.optimizer_step)
    clock = EachBatch(lambda: time.process_time() - useful)
    data = DataLoader([torch.zeros(8, 4, dtype=torch.long)] * 5, batch_size=None)
    fit(module, data, {"num_microbatches": 8, "schedule": "1f1b"}, callbacks=[clock])
    return clock.median_increase() / 8


def replay() -> None:
    def row(depth: int, cache: bool) -> list[Any]:
        runs = [[max(run_ranks(time_outside_layers, ranks, depth, cache)) for ranks in (1, 2)] for _ in range(3)]
        alone, piped = map(statistics.median, zip(*runs, strict=True))
        return [depth, cache, *(f"{cost * 1e3:.1f}" for cost in (alone, piped, piped - alone))]

    header = ["Layers", "`use_cache`", "Without a pipeline, ms", "On the slower rank", "Replay's"]
    print_table(header, itertools.starmap(row, itertools.product((20, 80), (True, False))))


def step_time(microbatches: int) -> float:
    """The mean over 4,000 micro-batches, so that Python's collector counts."""
    work, clock = replace(WORK["overhead-16"], rows=microbatches), EachBatch(time.process_time)
    steps = 4000 // microbatches
    fit(Module(work), work.loader(2 + steps), {"num_microbatches": microbatches}, callbacks=[clock])
    return (clock.values[-1] - clock.values[1]) / steps


def scaling() -> None:
    runs = ([max(run_ranks(step_time, 2, count)) for count in (80, 800)] for _ in range(3))
    rows = ([f"{few * 1e3:.0f}", f"{many * 1e3:.0f}", f"{many / few:.1f}x"] for few, many in runs)
    print_table(["80 micro-batches, ms", "800", "Ratio"], rows)


def peak(contender: str, ours: bool, full_width: int) -> float:
    """Above the memory after training a tiny model. Libraries' code that only the large one brings in is left out."""
    return_freed_memory()
    for width in (16, full_width):
        work, memory, code = replace(WORK["transformer-8"], width=width), Resident(), mapped_files()
        if ours:
            fit(Module(work), work.loader(2), {"num_microbatches": work.microbatches, "schedule": contender})
        else:
            step = torch_step(work, contender)
            for _ in range(2):
                step()
    return memory.take_peak() - (mapped_files() - code)


def memory() -> None:
    contenders = [("auto", True), ("1f1b", True), ("1f1b", False), ("interleaved", False), ("zbv", False)]
    rows = (
        [width, f"{'ours' if ours else 'torch'}, {name}"]
        + [f"{size / 2**20:.1f}" for size in run_ranks(peak, 2, name, ours, width)]
        for width in (256, 512)
        for name, ours in contenders
    )
    print_table(["Width", "Contender", "Rank 0, MiB", "Rank 1, MiB"], rows)


def window_time(overlapping: bool) -> float:
    work, clock = Work(width=256, length=256, rows=1, microbatches=1, steps=0), EachBatch(time.perf_counter)
    options = {"overlap_accumulation": overlapping}
    fit(Module(work), work.loader(8 * 8), options, accumulate_grad_batches=8, callbacks=[clock])
    return clock.median_increase(stride=8)


def overlap() -> None:
    runs = ([run_ranks(window_time, 2, overlapping)[0] for overlapping in (False, True)] for _ in range(3))
    rows = ([f"{without * 1e3:.0f}", f"{within * 1e3:.0f}", f"{without / within:.2f}x"] for without, within in runs)
    print_table(["Without, ms for 8 batches", "With", "Ratio"], rows)


def gpt2() -> tuple[Language, torch.Tensor]:
    torch.manual_seed(0)
    return Language(hf.GPT2LMHeadModel(hf.GPT2Config())), torch.randint(50257, (1, 256))


def chosen_starts() -> list[int]:
    module, ids = gpt2()
    fit(module, DataLoader([ids], batch_size=None), {"schedule": "1f1b"})
    split = PartitionedModel.of(module)
    return [split.placement.chunk_of.index(stage) for stage in range(split.mesh.pipeline_size)]


def block_times() -> list[float]:
    """Forward and backward of each block alone: the two embeddings, a layer (12 times), the norm, head and loss."""
    module, ids = gpt2()
    net, hidden = module.model.train(), torch.randn(1, 256, 768, requires_grad=True)
    passes = [
        lambda: net.transformer.wte(ids).sum(),
        lambda: net.transformer.wpe(torch.arange(256)).sum(),
        lambda: net.transformer.h[0](hidden).sum(),
        lambda: net.transformer.ln_f(hidden).sum(),
        lambda: net.loss_function(net.lm_head(hidden), ids, vocab_size=50257),
    ]
    times: list[list[float]] = [[] for _ in passes]
    for _, (found, forward) in itertools.product(range(5), zip(times, passes, strict=True)):
        start = time.perf_counter()
        forward().backward()
        found.append(time.perf_counter() - start)
    tokens, positions, layer, norm, head = map(statistics.median, times)
    return [tokens, positions, *[layer] * 12, norm, head]


def balance() -> None:
    (times,) = run_ranks(block_times, 1)

    def slowest(starts: Any) -> float:
        return max(sum(times[a:b]) for a, b in itertools.pairwise([*starts, len(times)]))

    def row(stages: int) -> list[Any]:
        ours = slowest(run_ranks(chosen_starts, stages)[0])
        best = min(slowest((0, *cuts)) for cuts in itertools.combinations(range(1, len(times)), stages - 1))
        return [stages, f"{ours * 1e3:.0f}", f"{best * 1e3:.0f}", f"{ours / best:.2f}x"]

    print_table(["Stages", "Slowest stage, ms", "In the best split", "Ratio"], map(row, (2, 4)))


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (replay, scaling, memory, overlap, balance)}
    if unknown := set(sys.argv[1:]) - set(benchmarks):
        sys.exit(f"Unknown benchmark {unknown.pop()!r}.\n{__doc__}")
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
        print()
