"""A program for a parent of ranks. Spawned ones import this file, so it leaves out the libraries of models."""

import os
import tempfile

import lightning.pytorch as pl
import pytorch_lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class _Steps:
    def __init__(self):
        super().__init__()
        self.layers = None
        self.build()

    def build(self):
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))
        self.layers[3][0].weight = self.layers[0][0].weight
        self.layers[3].register_buffer("batches", torch.zeros(()))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := F.mse_loss(self(batch[0]), batch[1]))
        return loss

    def on_train_batch_end(self, *_):
        self.layers[3].batches += 1

    def test_step(self, batch, batch_idx):
        self.log("error", F.mse_loss(self(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Model(_Steps, pl.LightningModule):
    pass


class Legacy(_Steps, pytorch_lightning.LightningModule):
    pass


class Late(Model):
    def build(self):
        pass

    def configure_model(self):
        if self.layers is None:
            super().build()


class Unbuilt(Model):
    def setup(self, stage):
        self.extra = nn.Linear(1, 1)


def without_rank(function, *args, **kwargs):
    """For `launch(1, ..., init=False)`, whose process is then no rank but a parent of ranks."""
    for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "NODE_RANK", "LOCAL_RANK", "RANK"):
        del os.environ[name]
    return function(*args, **kwargs)


def train(kind, strategy, devices, *, evaluate=True, accelerator="cpu"):
    """What the calling process has after a fit, and after a test of its model and of the last checkpoint."""
    pl.seed_everything(0, verbose=False)
    data = DataLoader(TensorDataset(torch.randn(24, 8), torch.randn(24, 8)), batch_size=4)
    trainer = (pytorch_lightning if kind is Legacy else pl).Trainer(
        strategy=strategy,
        accelerator=accelerator,
        devices=devices,
        max_epochs=1,
        use_distributed_sampler=kind is Legacy,
        default_root_dir=tempfile.mkdtemp(dir="."),
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := kind(), data)
    with getattr(trainer.strategy, "full_weights", torch.no_grad)():
        found = {"weights": model.state_dict(), "output": model(torch.ones(8)), **trainer.callback_metrics}
    assert model.layers[3][0].weight is model.layers[0][0].weight
    found["loaded"] = kind.load_from_checkpoint(trainer.checkpoint_callback.best_model_path).state_dict()
    return {**found, "test": trainer.test(model, data, verbose=False)} if evaluate else found
