"""LoRA, checkpointed and compiled blocks, timm, and models that are no plain list of layers."""

import importlib.util
import sys
from functools import partial
from unittest.mock import MagicMock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pp.tensors.placeholder import is_placeholder
from tests.utils.harness import launch, launch_fresh
from tests.utils.models import Pretrained, Stack, Trained, llama, regression, text
from tests.utils.training import check_parity

pytestmark = pytest.mark.usefixtures("shared_workers")

TWO = {"pipeline_parallel_size": 2}


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return Pretrained(peft.get_peft_model(llama().model, config))


class Preference(Pretrained):
    """The reference model is the policy with its adapters switched off."""

    def __init__(self):
        super().__init__(lora().model)

    def training_step(self, batch, batch_idx):
        with torch.no_grad(), self.model.disable_adapter():
            baseline = self.model(**batch).loss
        return -F.logsigmoid(baseline - self.model(**batch).loss)


def checkpointing(reentrant):
    module = llama()
    module.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return module


class Timm(Trained):
    def __init__(self, name, **sizes):
        super().__init__()
        if importlib.util.find_spec("torchvision") is None:  # timm imports it, but its models do not use it.
            for module in [
                "",
                ".ops",
                ".ops.misc",
                ".models",
                ".models.feature_extraction",
                ".transforms",
                ".datasets",
            ]:
                sys.modules[f"torchvision{module}"] = MagicMock(__path__=[], FrozenBatchNorm2d=type("Frozen", (), {}))
            sys.modules["torchvision.transforms.functional"] = MagicMock()
        import timm

        self.net = timm.create_model(name, num_classes=3, **sizes)
        sys.modules["torchvision"].__spec__ = importlib.util.spec_from_loader("torchvision", None)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])


def images(count=3):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(4, 3, 32, 32, generator=generator), torch.arange(4) % 3) for _ in range(count)]


class NoList(Trained):
    def __init__(self):
        super().__init__()
        self.embed, self.recurrent, self.head = nn.Linear(8, 8), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 2)

    def training_step(self, batch, batch_idx):
        _, (hidden, _) = self.recurrent(self.embed(batch[0]).view(-1, 2, 4))
        return F.mse_loss(self.head(hidden[0]), batch[1])


class Reused(Stack):
    def __init__(self):
        super().__init__(depth=1)
        self.layers = nn.ModuleList([self.layers[0]] * 4)


class Encoder(Trained):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True), 4)
        self.head = nn.Linear(8, 2)

    def training_step(self, batch, batch_idx):
        x = batch[0].view(-1, 2, 4).to(next(self.parameters()).device, self.head.weight.dtype)
        return F.mse_loss(
            self.head(self.encoder(x, nn.Transformer.generate_square_subsequent_mask(2)).flatten(1)), batch[1]
        )


class Direct(Stack):
    def training_step(self, batch, batch_idx):
        x = self.first.forward(batch[0])
        for layer in self.layers:
            x = layer.forward(x) + layer.norm(x)
        return F.mse_loss(self.head.forward(x), batch[1])


class TwoViews(Stack):
    def training_step(self, batch, batch_idx):
        first, second = self(batch[0]), self(batch[0].flip(1))
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def compiled_blocks():
    model = Stack()
    model.layers[0].compile(backend="aot_eager")
    model.layers[1].forward = torch.compile(model.layers[1].forward, backend="aot_eager")
    model.layers[3] = torch.compile(model.layers[3], backend="aot_eager")
    return model


STRUCTURES = {
    "lora": (lora, text),
    "lora_reference_pass": (Preference, text),
    "transformers_checkpointing": (partial(checkpointing, False), text),
    "transformers_reentrant_checkpointing": (partial(checkpointing, True), text),
    "no_module_list": (NoList, regression),
    "one_layer_reused": (Reused, regression),
    "transformer_encoder": (Encoder, regression),
    "forward_called_directly": (Direct, regression),
    "two_views": (TwoViews, regression),
    "compiled_blocks": (compiled_blocks, regression),
}


def share_held(make, batches, options=TWO):
    model = check_parity(make, batches, options).lightning_module
    return sum(p.numel() for p in model.parameters() if not is_placeholder(p)) / sum(
        p.numel() for p in model.parameters()
    )


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_equals_plain_pytorch_with_memory_divided(name, schedule):
    make, data = STRUCTURES[name]
    shares = launch(2, share_held, make, data(), {**TWO, "schedule": schedule})
    assert sum(shares) < 1.05 and max(shares) < 0.95


TIMM = {
    "vit_tiny_patch16_224": {"img_size": 32, "embed_dim": 12, "depth": 4},
    "convnext_atto": {"dims": (4, 8, 8, 8), "depths": (1, 1, 2, 1), "ls_init_value": 0.5},
}


@pytest.mark.skipif(importlib.util.find_spec("timm") is None, reason="needs timm")
@pytest.mark.parametrize("name", TIMM)
def test_timm_models(name):
    launch_fresh(2, share_held, partial(Timm, name, **TIMM[name]), images())  # It leaves a mock of torchvision.
