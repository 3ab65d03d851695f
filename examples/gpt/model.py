"""A small GPT over UTF-8 bytes: an ordinary LightningModule, which runs under any strategy."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

BYTE_VALUES = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(pl.LightningModule):
    """Predicts the next byte of a text.

    Args:
        layers: Transformer blocks.
        width: Size of the hidden state, a multiple of `heads`.
        heads: Attention heads.
        context: Bytes that the model sees at once.
        learning_rate: The rate between the warm-up and the decay.
    """

    def __init__(
        self, layers: int = 4, width: int = 128, heads: int = 4, context: int = 64, learning_rate: float = 4e-3
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width={width} must be a multiple of heads={heads}.")
        self.save_hyperparameters()
        self.context, self.learning_rate = context, learning_rate
        self.tokens = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, BYTE_VALUES, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.05)
        nn.init.normal_(self.positions.weight, std=0.05)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def loss(self, batch: Tensor) -> Tensor:
        return F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.learning_rate, betas=(0.9, 0.95))
        steps = self.trainer.estimated_stepping_batches
        warmup = max(1, steps // 10)

        def factor(step: int) -> float:
            return min((step + 1) / warmup, 1.0, 2 * (1 - step / steps))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @torch.no_grad()
    def generate(self, prompt: str, length: int = 400, temperature: float = 0.6) -> str:
        tokens = list(prompt.encode())
        for _ in range(length):
            logits = self(torch.tensor([tokens[-self.context :]], device=self.device))[0, -1]
            tokens.append(int(torch.multinomial(torch.softmax(logits / temperature, dim=-1), 1)))
        # An undertrained model draws broken UTF-8 and control codes, which a terminal would act on.
        text = bytes(tokens).decode(errors="replace")
        return "".join(letter if letter.isprintable() or letter in "\n\t" else " " for letter in text)
