"""A step computes under our function modes what it does without them."""

import pytest
import torch
from torch import nn
from torch.nn.functional import l1_loss

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import assert_same, fit, reference, weights

pytestmark = pytest.mark.torch_versions


class Weighted(Stack):
    def __init__(self, reduction):
        torch.manual_seed(0)
        super().__init__(depth=2)
        self.reduction = reduction

    def training_step(self, batch, batch_idx):
        return l1_loss(self(batch[0]), batch[1], reduction=self.reduction, weight=(batch[1] > 0) / 4)


def train():
    for reduction, size in (("mean", 2), ("sum", 2), ("sum", 1)):
        actual = weights(fit(Weighted(reduction), regression(), {"pipeline_parallel_size": size}))
        assert_same(actual, reference(Weighted(reduction), regression(), replicas=2 // size))


def test_an_l1_loss_keeps_its_weight():
    launch(2, train)


class Pooling(Stack):
    """The mean takes in the padded positions of a frozen encoder's output."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(depth=2)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval().requires_grad_(False)
        nn.init.normal_(self.encoder.norm.bias)

    def training_step(self, batch, batch_idx):
        pooled = self.encoder(batch[0][:, None].repeat(1, 3, 1), src_key_padding_mask=batch[2]).mean(1)
        return super().training_step((pooled, batch[1]), batch_idx)


def train_on_padded_sequences():
    padding = torch.arange(3) >= torch.tensor([3, 1, 2, 3] * 2)[:, None]
    batches = [(*batch, padding.flip(1) if index == 2 else padding) for index, batch in enumerate(regression())]
    for size, stage in ((2, 1), (1, 3)):
        actual = weights(fit(Pooling(), batches, {"pipeline_parallel_size": size, "sharding_stage": stage}))
        assert_same(actual, reference(Pooling(), batches, replicas=2 // size))


def test_an_encoder_gives_the_results_of_its_fast_path():
    launch(2, train_on_padded_sequences)
