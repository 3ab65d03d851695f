"""A step computes under our function modes what it does without them."""

import pytest
import torch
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
