"""Train a convolutional network with BatchNorm and dropout under "pp_sharding_ddp" and under "ddp", and compare.

pip install scikit-learn    # It ships the data: UCI's handwritten digits, by E. Alpaydin and C. Kaynak.
python examples/digits/compare.py

BatchNorm couples a batch's rows, so it cannot be cut. A whole batch from each rank fills the pipeline instead.
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import lightning_pp  # noqa: F401  # Registers the alias.

WIDTH, TRAINING_ROWS = 24, 1500


def layer(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH), nn.SiLU(), nn.Dropout2d(0.05)
    )


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(layer(1), *(layer(WIDTH) for _ in range(5)))
        self.head = nn.Linear(WIDTH, 10)
        self.accuracy = MulticlassAccuracy(10, average="micro")
        self.losses: list[float] = []

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.layers(images).mean((2, 3)))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.accuracy.update(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def train(strategy: str, **flags: Any) -> tuple[list[float], float] | None:
    """Rank 0's losses, and the accuracy on the held-out digits. None on the other rank."""
    pl.seed_everything(0, verbose=False)
    digits, model = load_digits(), Classifier()
    rows = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16, torch.tensor(digits.target)
    parts = slice(TRAINING_ROWS), slice(TRAINING_ROWS, None)
    trainer = pl.Trainer(strategy=strategy, devices=2, logger=False, enable_checkpointing=False, **flags)
    trainer.fit(model, *(DataLoader(TensorDataset(*(tensor[part] for tensor in rows)), 32) for part in parts))
    return (model.losses, float(trainer.callback_metrics["accuracy"])) if trainer.is_global_zero else None


def draw(stock: list[float], ours: list[float], difference: float, path: Path) -> None:
    axes = (figure := Figure(figsize=(7, 3.4), layout="constrained")).subplots()
    axes.plot(stock, color="tab:blue", label='strategy="ddp"')
    axes.plot(ours, ".", color="tab:orange", label='strategy="pp_sharding_ddp"')
    title = f"Digits, with BatchNorm and dropout on 2 ranks: largest difference {difference:.1e}"
    axes.set(xlabel="step", ylabel="rank 0's training loss", title=title)
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=5, choices=range(1, 101), metavar="N")
    parser.add_argument("--accelerator", default="cpu", help="cpu, or cuda with two GPUs")
    parser.add_argument("--output", type=Path, default=Path("runs/digits/digits.png"), help="the picture")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(LeafSpec|does not have many workers)")
    ours, stock = (
        train(name, accelerator=args.accelerator, max_epochs=args.epochs) for name in ("pp_sharding_ddp", "ddp")
    )
    if ours is not None and stock is not None:
        difference = max(abs(first - second) for first, second in zip(ours[0], stock[0], strict=True))
        draw(stock[0], ours[0], difference, args.output)
        print(f"Accuracy: {stock[1]:.4f} under ddp, and {ours[1]:.4f} under pp_sharding_ddp.")
        print(f"Largest difference in {len(stock[0])} losses: {difference:.1e}. Picture: {args.output}")


if __name__ == "__main__":
    main()
