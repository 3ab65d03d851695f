"""A language model with tied embeddings, on random tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader


class Size(NamedTuple):
    """`rows` is for each rank. Without `heads`, a block is one linear layer, so activations cost little memory."""

    depth: int
    width: int
    heads: int
    vocabulary: int
    length: int
    rows: int


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norms[0](x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class LinearBlock(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * super().forward(x)


class LanguageModel(pl.LightningModule):
    """Its weights and its `steps` global batches depend only on the arguments. Each replica trains on its share."""

    def __init__(self, size: Size, ranks: int, steps: int, *, adam: bool = False) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.adam, width = adam, size.width
        self.tokens = torch.randint(size.vocabulary, (steps, ranks * size.rows, size.length + 1))
        self.embed = nn.Embedding(size.vocabulary, width)
        self.blocks = nn.Sequential(
            *(Block(width, size.heads) if size.heads else LinearBlock(width, width) for _ in range(size.depth))
        )
        self.head = nn.Linear(width, size.vocabulary, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=width**-0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        scores = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return F.cross_entropy(scores.flatten(0, 1).float(), tokens[:, 1:].flatten())

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        return self(tokens)

    def train_dataloader(self) -> DataLoader:
        strategy = self.trainer.strategy
        replicas = getattr(strategy, "data_parallel_size", self.trainer.world_size)
        share: Any = self.tokens.chunk(replicas, 1)[getattr(strategy, "data_parallel_rank", self.global_rank)]
        return DataLoader(share, batch_size=None, pin_memory=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.adam:
            return torch.optim.AdamW(self.parameters(), 1e-4)
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)  # Adam would hide a gradient's wrong scale.


class FullySharded(LanguageModel):
    """For Lightning's `ModelParallelStrategy`. FSDP2 gathers and computes in bf16, as is usual."""

    def configure_model(self) -> None:
        assert self.device_mesh is not None
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for module in (*self.blocks, self):
            fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=policy)
