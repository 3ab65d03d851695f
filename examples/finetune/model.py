"""A pretrained GPT-2 in an ordinary LightningModule, which runs under any strategy."""

import lightning.pytorch as pl
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM


class FineTuner(pl.LightningModule):
    def __init__(self, name: str, learning_rate: float = 1e-4) -> None:
        super().__init__()
        self.save_hyperparameters()
        # Without dropout, two runs on the same batches can be compared step by step.
        self.model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        loss = self.model(**batch).loss
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)
