"""The total that `plan` gives for each rank, against the peak resident memory of a whole `fit` on the CPU.

python examples/benchmarks/plan_accuracy.py [llama] [convnet] [resnet]
"""

from __future__ import annotations

import sys
from typing import Any

import lightning.pytorch as pl
import torch
import transformers as hf
from gauges import Resident, return_freed_memory
from ranks import QUIET, print_table, run_ranks
from torch.utils.data import DataLoader

from lightning_pp import PipelineShardingStrategy, plan

SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "1f1b": {"schedule": "1f1b"},
    "gpipe": {"schedule": "gpipe"},
    "recomputed": {"activation_checkpointing": True},
    "1f1b, recomputed": {"schedule": "1f1b", "activation_checkpointing": True},
    "batch_per_rank": {"batch_per_rank": True},
    "no pipeline": {"pipeline_parallel_size": 1},
    "no pipeline, release_grads": {"pipeline_parallel_size": 1, "release_grads": True},
    "no pipeline, stage 3": {"pipeline_parallel_size": 1, "sharding_stage": 3},
    "no pipeline, stage 2, recomputed": {
        "pipeline_parallel_size": 1,
        "sharding_stage": 2,
        "activation_checkpointing": True,
    },
}


class Module(pl.LightningModule):
    """Models of transformers'. That with batch norm, `resnet`, keeps its batches whole."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        widths, depths = [width // 8, width // 4, width // 2, width], [2, 2, 2, 2]
        if name == "llama":
            sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 8 * width}
            self.model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=8, num_attention_heads=4))
        elif name == "convnet":
            self.model = hf.ConvNextForImageClassification(hf.ConvNextConfig(hidden_sizes=widths, depths=depths))
        else:
            config = hf.ResNetConfig(embedding_size=widths[0], hidden_sizes=widths, depths=depths, layer_type="basic")
            self.model = hf.ResNetForImageClassification(config)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def make_batch(name: str, size: int) -> dict[str, torch.Tensor]:
    if name == "llama":
        return {key: torch.ones(8, size, dtype=torch.long) for key in ("input_ids", "labels")}
    return {"pixel_values": torch.ones(32, 3, size, size), "labels": torch.ones(32, dtype=torch.long)}


def fit(name: str, size: int, options: dict[str, Any]) -> None:
    trainer = pl.Trainer(
        strategy=PipelineShardingStrategy(**options), accelerator="cpu", devices=2, max_steps=2, **QUIET
    )
    trainer.fit(Module(name, size), DataLoader([make_batch(name, size)] * 4, batch_size=None))  # type: ignore[arg-type]


def peak(name: str, options: dict[str, Any]) -> int:
    return_freed_memory()
    fit(name, 32, options)  # So that the libraries' own memory is there already.
    memory = Resident()
    fit(name, 256, options)
    return memory.take_peak()


def row(name: str, setting: str) -> list[str]:
    options = SETTINGS[setting]
    ranks = plan(Module(name, 256), batch=make_batch(name, 256), accelerator="cpu", devices=2, **options).ranks
    pairs = list(zip((ranks * 2)[:2], run_ranks(peak, 2, name, options), strict=True))
    return [
        name,
        setting,
        ", ".join(f"{rank.activations / 1e6:.0f}" for rank, _ in pairs),
        ", ".join(f"{rank.total / 1e6:.0f}" for rank, _ in pairs),
        ", ".join(f"{measured / 1e6:.0f}" for _, measured in pairs),
        ", ".join(f"{rank.total / measured - 1:+.0%}" for rank, measured in pairs),
    ]


if __name__ == "__main__":
    names = ["llama", "convnet", "resnet"]
    if unknown := set(sys.argv[1:]) - set(names):
        sys.exit(f"Unknown model {unknown.pop()!r}.\n{__doc__}")
    rows = (row(name, setting) for name in sys.argv[1:] or names for setting in SETTINGS)
    print_table(["Model", "Setting", "Planned activations, MB", "Planned total", "Measured", "Error"], rows)
