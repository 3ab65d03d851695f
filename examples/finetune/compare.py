"""Teach distilgpt2 to answer questions, in a pipeline and with stock Lightning, and draw both loss curves.

scripts/setup examples && .venv/bin/python examples/finetune/compare.py
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import transformers
from data import Answers
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from model import FineTuner
from torch.utils.data import DataLoader, DistributedSampler

import lightning_pp  # noqa: F401 (registers "pp_sharding")

NAME = "distilbert/distilgpt2"
BATCH_SIZE = 8
ROWS_SEEN: list[int] = []  # By each call of the language model.


class Losses(pl.Callback):
    def __init__(self) -> None:
        self.values: list[float] = []

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.values.append(float(trainer.callback_metrics["train_loss"]))


def fine_tune(data: Answers, sampler: DistributedSampler | None, **flags: Any) -> list[float] | None:
    """Each step's loss, on rank 0."""
    pl.seed_everything(0, verbose=False)
    model, losses = FineTuner(NAME), Losses()
    model.model.register_forward_hook(lambda module, args, output: ROWS_SEEN.append(len(output.logits)))
    trainer = pl.Trainer(callbacks=[losses], **flags)
    trainer.fit(model, DataLoader(data, BATCH_SIZE, sampler=sampler, collate_fn=data.collate))
    return losses.values if trainer.is_global_zero else None


def draw(stock: list[float], pipelined: list[float], difference: float, path: Path) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    steps = range(1, len(stock) + 1)
    axes.plot(steps, stock, color="tab:blue", label="stock Lightning, 1 device")
    axes.plot(steps, pipelined, "o", color="tab:orange", markersize=5, label='strategy="pp_sharding", 2 ranks')
    axes.set(
        xlabel="step",
        ylabel="training loss",
        title=f"Fine-tuning distilgpt2 on padded answers: largest difference {difference:.1e}",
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

    data = Answers(NAME)
    flags = {"accelerator": args.accelerator, "max_steps": args.steps, "default_root_dir": args.output.parent}
    # The pipeline goes first, because Lightning starts the second rank by running this script again.
    pipelined = fine_tune(data, None, strategy="pp_sharding", devices=2, **flags)
    if pipelined is None:
        return
    calls, rows = len(ROWS_SEEN), max(ROWS_SEEN)
    # Under any distributed strategy Lightning adds this sampler, which shuffles. One device has to be given it.
    stock = fine_tune(data, DistributedSampler(data, num_replicas=1, rank=0), devices=1, **flags)
    assert stock is not None

    difference = max(abs(ours - theirs) for ours, theirs in zip(pipelined, stock, strict=True))
    draw(stock, pipelined, difference, args.output)
    print(f"Loss with stock Lightning: {stock[0]:.6f} -> {stock[-1]:.6f}")
    print(f"Loss with pp_sharding:     {pipelined[0]:.6f} -> {pipelined[-1]:.6f}")
    print(
        f"The pipeline ran {len(pipelined)} batches of {BATCH_SIZE} as {calls} micro-batches of at most {rows} row(s)."
    )
    print(f"Largest difference in {len(stock)} steps: {difference:.1e}. Picture: {args.output}")


if __name__ == "__main__":
    main()
