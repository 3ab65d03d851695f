"""A user's script, for tests that start it with a real launcher. Its settings are a JSON object, the only argument.

In `folder`, each rank leaves `started-<rank>` (its process id) once it is training, and `ended-<rank>`.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pp import PipelineShardingStrategy

STEPS_IN_EPOCH = 4


def write(path, value):
    draft = path.with_name(f".{path.name}")
    draft.write_text(json.dumps(value))
    draft.rename(path)


class Model(pl.LightningModule):
    def __init__(self, folder, started_at, pause):
        super().__init__()
        self.folder, self.started_at, self.pause = folder, started_at, pause
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.layers(batch[0]), batch[1])

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.started_at:
            write(self.folder / f"started-{self.global_rank}", os.getpid())
            deadline = time.monotonic() + 120
            while self.pause and not (self.folder / "go").exists() and time.monotonic() < deadline:
                time.sleep(0.05)

    def on_train_start(self):
        self.first_step = self.global_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def train_dataloader(self):
        rows = 8 * STEPS_IN_EPOCH * self.trainer.strategy.data_parallel_size
        data = torch.randn(2, rows, 8, generator=torch.Generator().manual_seed(1))
        return DataLoader(TensorDataset(*data), batch_size=8)


def main(folder, epochs, size=2, devices=2, nodes=1, timeout=120, started_at=2, pause=False, checkpoints=None):
    pl.seed_everything(0, verbose=False)
    folder = Path(folder)
    model = Model(folder, started_at, pause)
    trainer = pl.Trainer(
        strategy=PipelineShardingStrategy(pipeline_parallel_size=size, timeout=timeout),
        accelerator="cpu",
        devices=devices,
        num_nodes=nodes,
        max_epochs=epochs,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(checkpoints),
        callbacks=[pl.callbacks.ModelCheckpoint(checkpoints, save_last=True)] if checkpoints else [],
    )
    report = {}
    try:
        trainer.fit(model, ckpt_path="last" if checkpoints else None)
        with trainer.strategy.full_weights():
            report = {"weights": [p.tolist() for p in model.parameters()], "first_step": model.first_step}
    except BaseException as error:
        report = {"error": f"{type(error).__name__}: {error}"}
        raise
    finally:
        threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("lightning_pp")]
        write(folder / f"ended-{trainer.global_rank}", {**report, "threads": threads, "time": time.time()})


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
