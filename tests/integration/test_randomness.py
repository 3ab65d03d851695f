"""Dropout, noise, and Python's and NumPy's generators, across stages, micro-batches and replicas."""

import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.utils.harness import launch
from tests.utils.like_stock import Noting, like_stock
from tests.utils.models import Stack, regression
from tests.utils.steps import Step
from tests.utils.training import assert_same, fit, reference, weights

pytestmark = pytest.mark.usefixtures("shared_workers")

TWO = {"pipeline_parallel_size": 2}


class Noisy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Dropout()) for _ in range(2))
        self.masks = []

    def training_step(self, x, batch_idx):
        for layer in self.layers:
            x = layer(x)
            self.masks.append(x == 0)
        return x.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def dropout_masks():
    runs = []
    for _ in range(2):
        pl.seed_everything(0, verbose=False)
        model = Noisy()
        fit(model, [torch.ones(2, 64)] * 4, {**TWO, "num_microbatches": 2})
        runs.append(sorted(tuple(mask.flatten().tolist()) for mask in model.masks))
    assert runs[0] == runs[1]
    return runs[0]


def test_dropout_differs_between_stages_microbatches_and_replicas_and_repeats_under_a_seed():
    masks = launch(4, dropout_masks)
    assert masks[0] == masks[1] and masks[2] == masks[3]
    assert len({*masks[0], *masks[2]}) == 16


class Diffusing(Stack):
    def training_step(self, batch, batch_idx):
        noise = torch.randn_like(batch[1])
        return F.mse_loss(self(batch[0] + noise.sum(1, keepdim=True)), noise)


def default_noise():
    batches = regression()
    torch.manual_seed(0)
    model = Diffusing()
    model.on_train_epoch_start = lambda: torch.manual_seed(1)
    trainer = fit(model, batches, {**TWO, "num_microbatches": 4})
    torch.manual_seed(0)
    plain = Diffusing()
    torch.manual_seed(1)
    assert_same(weights(trainer), reference(plain, batches, 4))


def test_noise_from_the_default_generator_is_plain_pytorchs():
    launch(2, default_noise)


def layer_drop(self, x, y, _):
    x, kept = self.first(x), []
    for layer in self.layers:
        kept.append(random.random() + np.random.rand())
        x = layer(x) * kept[-1]
    self.drawn = [*getattr(self, "drawn", []), kept]
    return self.loss(x, y)


def draws_in_every_stage():
    random.seed(dist.get_rank())
    model = Step(layer_drop)
    fit(model, regression(), {"pipeline_parallel_size": 2, "num_microbatches": 4, "schedule": "interleaved"})
    return model.drawn


def test_host_generators_agree_between_ranks_and_differ_between_microbatches():
    first, second = launch(2, draws_in_every_stage)
    assert first == second
    assert len({draw for kept in first for draw in kept}) == 64


class DrawingEverywhere(Noting):
    def forward(self, x):
        for layer in (self.first, *self.layers, self.head):
            x = layer(x) * (0.5 + random.random()) + np.random.rand()
        return x


def test_whole_batches_that_draw_in_every_stage_get_stock_lightnings_numbers():
    launch(2, like_stock, DrawingEverywhere, {}, {"num_microbatches": 1})
