"""Fine-tune distilgpt2 on Python's documentation, in a pipeline and with stock Lightning, and draw both loss curves.

scripts/setup examples && .venv/bin/python examples/finetune/compare.py
"""

import argparse
import warnings
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning.pytorch as pl
import torch
import transformers
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from model import FineTuner
from torch import Tensor
from torch.utils.data import DataLoader

import lightning_pp  # noqa: F401 (registers "pp_sharding")

NAME = "distilbert/distilgpt2"
BATCH_SIZE, LENGTH = 8, 32


class Losses(pl.Callback):
    def __init__(self) -> None:
        self.values: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.values.append(float(trainer.callback_metrics["train_loss"]))


def shuffled_rows() -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def fine_tune(rows: Tensor, steps: int, accelerator: str, strategy: str, devices: int) -> list[float] | None:
    """Each step's loss, on rank 0."""
    pl.seed_everything(0, verbose=False)
    losses = Losses()
    trainer = pl.Trainer(
        accelerator=accelerator,
        strategy=strategy,
        devices=devices,
        max_epochs=1,
        limit_train_batches=steps,
        gradient_clip_val=1.0,
        callbacks=[losses],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        use_distributed_sampler=False,  # There is one replica, and Lightning's sampler would shuffle its rows again.
    )
    trainer.fit(FineTuner(NAME), DataLoader(rows, BATCH_SIZE))
    return losses.values if trainer.is_global_zero else None


def draw(stock: list[float], pipelined: list[float], difference: float, path: Path) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    steps = range(1, len(stock) + 1)
    axes.plot(steps, stock, color="tab:blue", label="stock Lightning, 1 device")
    axes.plot(steps, pipelined, "o", color="tab:orange", markersize=5, label='strategy="pp_sharding", 2 ranks')
    axes.set(
        xlabel="step", ylabel="training loss", title=f"Fine-tuning distilgpt2: largest difference {difference:.1e}"
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--accelerator", default="cpu", help="cpu, or cuda with two GPUs")
    parser.add_argument("--output", type=Path, default=Path("runs/finetune/finetune.png"), help="the picture")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    transformers.logging.disable_progress_bar()
    # Lightning gives these two under any strategy, and neither applies here.
    warnings.filterwarnings("ignore", ".*(LeafSpec|does not have many workers)")

    rows = shuffled_rows()
    # The pipeline goes first, because Lightning starts the second rank by running this script again.
    pipelined = fine_tune(rows, args.steps, args.accelerator, strategy="pp_sharding", devices=2)
    if pipelined is None:
        return
    stock = fine_tune(rows, args.steps, args.accelerator, strategy="auto", devices=1)
    assert stock is not None

    difference = max(abs(ours - theirs) for ours, theirs in zip(pipelined, stock, strict=True))
    draw(stock, pipelined, difference, args.output)
    print(f"Loss with stock Lightning: {stock[0]:.6f} -> {stock[-1]:.6f}")
    print(f"Loss with pp_sharding:     {pipelined[0]:.6f} -> {pipelined[-1]:.6f}")
    print(f"Largest difference in {len(stock)} steps: {difference:.1e}. Picture: {args.output}")


if __name__ == "__main__":
    main()
