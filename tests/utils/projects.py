"""Classes for yaml files to name, written as users write them."""

import lightning.pytorch as pl
import pytorch_lightning as legacy
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.utils.models import Stack


class Regressor(Stack):
    def __init__(self, depth: int = 4, width: int = 8, rate: float = 1e-3):
        super().__init__(depth, width)
        self.save_hyperparameters()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)
        steps = len(self.trainer.datamodule.train_dataloader()) * self.trainer.max_epochs
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)]


def _loader(batch_size):
    return DataLoader(TensorDataset(torch.randn(32, 8), torch.randn(32, 2)), batch_size, shuffle=True)


class Rows(pl.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return _loader(self.batch_size)


class Legacy(legacy.LightningModule):
    def __init__(self, width: int = 8):
        super().__init__()
        self.width = width

    def configure_model(self):
        self.net = nn.Sequential(nn.Linear(8, self.width), nn.Tanh(), nn.Linear(self.width, 2))

    def training_step(self, batch):
        return {"loss": F.mse_loss(self.net(batch[0]), batch[1])}

    def train_dataloader(self):
        return _loader(8)


class Causal(pl.LightningModule):
    def __init__(self, config: dict | None = None, pretrained: str | None = None):
        super().__init__()
        self.config, self.pretrained = config, pretrained

    def configure_model(self):
        if self.pretrained:
            self.model = hf.AutoModelForCausalLM.from_pretrained(self.pretrained)
        else:
            self.model = hf.LlamaForCausalLM(hf.LlamaConfig(**self.config))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def valid_targets(batch):
    return (batch["labels"][:, 1:] != -100).sum()


YAML = """\
seed_everything: 1
model:
  class_path: tests.utils.projects.Regressor
  init_args:
    depth: 8
    width: 32
    rate: 1e-3
data:
  class_path: tests.utils.projects.Rows
  init_args:
    batch_size: 8
trainer:
  devices: 4
  precision: bf16-true
  accumulate_grad_batches: 2
  strategy:
    class_path: lightning_pp.PipelineShardingStrategy
    init_args:
      pipeline_parallel_size: 2
      schedule: zero_bubble
      sharding_stage: 2
      grad_dtype: float16
      offload_optimizer: true
"""


def write(folder, text, name="config.yaml"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
