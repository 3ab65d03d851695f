"""Tiny, unmodified models with their data. Each entry of `MODELS` gives a LightningModule and a batch maker."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn


class Trained(pl.LightningModule):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


class Pretrained(Trained):
    def __init__(self, model, **arguments):
        super().__init__()
        self.model, self.arguments = model.train(), arguments

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch, **self.arguments).loss
        self.log("loss", loss)
        return loss


class Residual(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.relu(self.up(self.norm(x)), inplace=True))


class Stack(Trained):
    """A regression model to subclass: `self.layers`, between `self.first` and `self.head`."""

    def __init__(self, depth=4, width=8, layer=Residual):
        super().__init__()
        self.first = nn.Linear(8, width)
        self.layers = nn.ModuleList(layer(width) for _ in range(depth))
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[1])


class UNet(Trained):
    """Registered out of order, with skips, a branch on a value, a bare parameter and noise drawn in the step."""

    def __init__(self):
        super().__init__()
        self.out = nn.Conv2d(4, 1, 1)
        self.ups = nn.ModuleList(nn.Conv2d(8, 4, 3, padding=1) for _ in range(3))
        self.downs = nn.ModuleList(nn.Conv2d(4 if i else 1, 4, 3, padding=1) for i in range(3))
        self.middle = nn.Conv2d(4, 4, 3, padding=1)
        self.gain = nn.Parameter(torch.ones(4, 1, 1))

    def training_step(self, batch, batch_idx):
        images, seeds = batch
        generator = torch.Generator().manual_seed(int(seeds[0]))
        noise = torch.randn(images.shape, generator=generator)
        x, skips = images + noise, []
        for down in self.downs:
            skips.append(x := F.silu(down(x)))
        x = self.middle(x)
        if noise.mean().item() > 0:
            x = x * self.gain
        for up in self.ups:
            x = F.silu(up(torch.cat([x, skips.pop()], 1)))
        return F.mse_loss(self.out(x), noise)


def regression(count=4, rows=8, seed=1):
    generator = torch.Generator().manual_seed(seed)
    sizes = [rows] * count if isinstance(rows, int) else rows
    return [(torch.randn(n, 8, generator=generator), torch.randn(n, 2, generator=generator)) for n in sizes]


def text(count=4, rows=4, lengths=(6, 9, 4), masked=True):
    """Token batches whose length grows and shrinks."""
    generator, batches = torch.Generator().manual_seed(1), []
    for index in range(count):
        ids = torch.randint(2, 32, (rows, lengths[index % len(lengths)]), generator=generator)
        mask = torch.ones_like(ids)
        mask[0, -2:] = int(not masked)
        batches.append({"input_ids": ids, "attention_mask": mask, "labels": ids.clone()})
    return batches


def pictures(count=4):
    generator = torch.Generator().manual_seed(1)
    return [
        {
            "pixel_values": torch.randn(8, 3, 16, 16, generator=generator),
            "labels": torch.randint(3, (8,), generator=generator),
        }
        for _ in range(count)
    ]


def noisy(count=4):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(4, 1, 6, 6, generator=generator), torch.arange(4) + 4 * index) for index in range(count)]


SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def gpt2(**changes):
    sizes = {
        "vocab_size": 32,
        "n_positions": 32,
        "n_embd": 16,
        "n_layer": 4,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    config = hf.GPT2Config(**{**sizes, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, **changes})
    return Pretrained(hf.GPT2LMHeadModel(config))


def llama(**changes):
    return Pretrained(hf.LlamaForCausalLM(hf.LlamaConfig(**{**SIZES, "vocab_size": 32, **changes})))


def t5():
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 3, "num_heads": 2}
    return Pretrained(hf.T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)))


def bert():
    return Pretrained(
        hf.BertForMaskedLM(hf.BertConfig(**SIZES, **NO_DROPOUT, vocab_size=32, max_position_embeddings=16))
    )


def mixtral():
    config = hf.MixtralConfig(
        **SIZES, vocab_size=32, num_key_value_heads=2, num_local_experts=4, router_aux_loss_coef=0.5
    )
    return Pretrained(hf.MixtralForCausalLM(config), output_router_logits=True)


def vit():
    config = hf.ViTConfig(**SIZES, **NO_DROPOUT, image_size=16, patch_size=8, num_labels=3)
    return Pretrained(hf.ViTForImageClassification(config))


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[2, 2], layer_type="basic", num_labels=3)
    return Pretrained(hf.ResNetForImageClassification(config))


MODELS = {
    "gpt2": (gpt2, text),
    "llama": (llama, text),
    "t5": (t5, text),
    "bert": (bert, text),
    "mixtral": (mixtral, text),
    "vit": (vit, pictures),
    "resnet": (resnet, pictures),
    "unet": (UNet, noisy),
}
