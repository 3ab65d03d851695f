"""Other kinds of model against torch.distributed.pipelining on a hand-split copy, as in `pipeline_speed.py`.

Ours gets the model as it is. Afterwards each contender's weights are compared with ours: the last column is the largest
distance, relative to how far training has moved them.

    python examples/benchmarks/model_speed.py [--work gpt2 convolutions compiled few-rows] [--steps 15] [--small]

`compiled` runs only when it is named, since compiling takes minutes.
"""

from __future__ import annotations

import argparse
import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from pipeline_speed import PEERS, WARM_UP, TakeTurns
from ranks import QUIET, print_table, run_ranks
from torch import Tensor, nn
from workloads import VOCABULARY, Work, optimizer_for, torch_step

from lightning_pp import PipelineShardingStrategy

MOST_DISTANCE = 0.02  # Adam magnifies the rounding in gradients that are nearly zero.


@dataclass(frozen=True)
class Model(Work):
    """The GPT of the other benchmarks. A copy of this notes the model and the stages that a contender was given."""

    models: list[nn.Module] = field(default_factory=list, init=False)
    stages: list[nn.Module] = field(default_factory=list, init=False)

    peers: ClassVar = tuple(PEERS)

    def build(self) -> nn.Module:
        return nn.Sequential(*super().layers())

    def ours(self) -> nn.Module:
        return self.build()

    def call(self, model: nn.Module, x: Tensor) -> Tensor:
        return model(x)

    def split(self, model: Any) -> list[nn.Module]:
        return list(model)

    def layers(self) -> list[nn.Module]:
        self.models.append(self.build())
        return self.split(self.models[-1])

    def stage(self, layers: list[nn.Module]) -> nn.Module:
        self.stages.append(super().stage(layers))
        return self.stages[-1]


class Positions(nn.Module):
    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        self.table = table

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table(torch.arange(x.shape[1]))


class GPT2(Model):
    """transformers' model. Its head is not tied, since torch would not sum the two gradients."""

    def build(self) -> nn.Module:
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        settings: dict[str, Any] = {"n_positions": self.length, "n_embd": self.width, "n_layer": 8, "n_head": 4}
        settings.update(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0)
        return GPT2LMHeadModel(
            GPT2Config(vocab_size=VOCABULARY, use_cache=False, tie_word_embeddings=False, **settings)
        )

    def call(self, model: nn.Module, x: Tensor) -> Tensor:
        return model(x).logits

    def split(self, model: Any) -> list[nn.Module]:
        body = model.transformer
        first, *middle, last = body.h
        ends = nn.Sequential(body.wte, Positions(body.wpe), first), nn.Sequential(last, body.ln_f, model.lm_head)
        return [ends[0], *middle, ends[1]]


class Residual(nn.Module):
    """With GroupNorm, since BatchNorm would see other statistics in a micro-batch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norm1, self.norm2 = nn.GroupNorm(8, width), nn.GroupNorm(8, width)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.norm2(self.second(F.relu(self.norm1(self.first(x))))))


class Convolutions(Model):
    """Eight residual blocks of `width` channels, which label each pixel of a square picture with sides of `length`."""

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        first, *middle, last = (Residual(self.width) for _ in range(8))
        stem, head = nn.Conv2d(3, self.width, 3, padding=1), nn.Conv2d(self.width, 10, 1)
        return nn.Sequential(nn.Sequential(stem, first), *middle, nn.Sequential(last, head))

    def batch(self) -> tuple[Tensor, Tensor]:
        generator, side = torch.Generator().manual_seed(0), self.length or 1
        pictures = torch.randn(self.rows, 3, side, side, generator=generator)
        return pictures, torch.randint(10, (self.rows, side, side), generator=generator)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(output, target)


class Compiled(Model):
    """Our blocks are compiled, and torch's whole stages. Its ZBV fails in the backward pass of those."""

    peers: ClassVar = ("torch 1F1B", "torch interleaved")

    def ours(self) -> nn.Module:
        model = self.build()
        for block in model.children():
            block.compile()
        return model

    def stage(self, layers: list[nn.Module]) -> nn.Module:
        (stage := super().stage(layers)).compile()
        return stage


WORK = {
    "gpt2": GPT2(width=256, length=64, rows=16, microbatches=4, steps=15),
    "convolutions": Convolutions(width=64, length=24, rows=16, microbatches=4, steps=15),
    "compiled": Compiled(width=256, length=64, rows=16, microbatches=4, steps=15),
    "few-rows": Model(width=512, length=8, rows=16, microbatches=8, steps=10),
}


class Module(pl.LightningModule):
    def __init__(self, work: Model) -> None:
        super().__init__()
        self.work, self.model = work, work.ours()

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self.work.loss(self.work.call(self.model, batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizer_for(self.parameters())


@torch.no_grad()
def distance(ours: nn.Module, peer: Model) -> float:
    """Over the weights that the peer has trained on this rank."""
    trained = {id(weight) for stage in peer.stages for weight in stage.parameters()}
    apart = moved = 0.0
    for own, theirs, first in zip(*(m.parameters() for m in (ours, peer.models[0], peer.build())), strict=True):
        if id(theirs) in trained:
            apart += float((own - theirs).square().sum())
            moved += float((first - theirs).square().sum())
    return math.sqrt(apart / moved)


def measure(work: Model, schedule: str) -> Any:
    peers = {label: replace(work) for label in work.peers}
    turns = TakeTurns({label: torch_step(peer, PEERS[label]) for label, peer in peers.items()})
    strategy = PipelineShardingStrategy(pipeline_parallel_size=2, num_microbatches=work.microbatches, schedule=schedule)
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, callbacks=[turns], **QUIET)
    trainer.fit(module := Module(work), work.loader(work.steps + WARM_UP))
    with strategy.full_weights():
        apart = max(distance(module.model, peer) for peer in peers.values())
    times = {label: values[-work.steps :] for label, values in turns.times.items()}
    return strategy._state.engine.plan.schedule, times, apart


def row(name: str, arguments: argparse.Namespace) -> list[str]:
    work = replace(WORK[name], steps=arguments.steps or WORK[name].steps)
    work = replace(work, width=16, length=4) if arguments.small else work
    results = run_ranks(measure, 2, work, arguments.schedule)
    (schedule, times, _), apart = results[0], max(result[2] for result in results)
    if not apart <= MOST_DISTANCE:
        raise SystemExit(f"{name}: the contenders trained different weights, at a relative distance of {apart:.3g}.")
    medians = {label: statistics.median(values) for label, values in times.items()}
    best = times[min(work.peers, key=medians.__getitem__)]
    ratio = statistics.median(a / b for a, b in zip(best, times["ours"], strict=True))
    cells = (f"{medians[label] * 1e3:.1f}" if label in medians else "" for label in ["ours", *PEERS])
    return [name, schedule, *cells, f"{ratio:.2f}x", f"{apart:.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", nargs="+", choices=WORK, default=[name for name in WORK if name != "compiled"])
    parser.add_argument("--schedule", default="auto")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--small", action="store_true", help="tiny models, to see that it runs")
    arguments = parser.parse_args()
    times = (f"{label}, ms" for label in ["ours", *PEERS])
    header = ["Work", "Our schedule", *times, "Against torch's best", "Distance of the weights"]
    print_table(header, (row(name, arguments) for name in arguments.work))


if __name__ == "__main__":
    main()
