"""A small run whose batches are the same for any number of replicas. The saved fixtures depend on this model."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional as F

TOKENS = torch.arange(3 * 8 * 3).view(3, 8, 3).square() % 11


class Tiny(pl.LightningModule):
    def __init__(self, width=4, seed=0):
        super().__init__()
        self.save_hyperparameters("width")
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks[2].bias.requires_grad_(False)
        self.blocks[3].register_buffer("marker", torch.full((2,), float(seed)))
        with torch.no_grad():
            for index, parameter in enumerate(self.parameters()):
                parameter.copy_(torch.arange(parameter.numel()).add(7 * index + seed).sin().view_as(parameter) / 2)

    def loss(self, tokens):
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = x + block(x).tanh()
        return F.cross_entropy(self.head(x).flatten(0, 1).float(), tokens[:, 1:].flatten())

    def training_step(self, tokens, _):
        return self.loss(tokens)

    def validation_step(self, tokens, _):
        self.log("loss", self.loss(tokens), sync_dist=True, batch_size=len(tokens))

    def train_dataloader(self):
        strategy = self.trainer.strategy
        count = getattr(strategy, "data_parallel_size", self.trainer.world_size)
        rows = TOKENS.chunk(count, dim=1)[getattr(strategy, "data_parallel_rank", self.global_rank)]
        return torch.utils.data.DataLoader(rows, batch_size=None)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        groups = [{"params": [p for p in self.parameters() if p.dim() == dim]} for dim in (2, 1)]
        groups[1]["weight_decay"] = 0.0
        optimizer = torch.optim.AdamW(groups, lr=0.02, eps=1e-4)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def trainer_for(strategy, epochs, *, devices=None, callbacks=(), **options):
    options = {"limit_val_batches": 0, "num_sanity_val_steps": 0, **options}
    return pl.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=devices or torch.distributed.get_world_size(),
        max_epochs=epochs,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks),
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def run(strategy, epochs, path, *, resume=None, model=None, **options):
    """Train up to `epochs` and save. A resumed model starts from other weights, so that loading must replace them."""
    trainer = trainer_for(strategy, epochs, **options)
    trainer.fit(model or Tiny(seed=1 if resume else 0), ckpt_path=resume)
    trainer.save_checkpoint(path)
    return trainer
