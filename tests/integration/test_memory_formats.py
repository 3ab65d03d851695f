"""Weights whose strides are not the usual ones."""

import pytest
import torch
from torch import nn

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import parity

pytestmark = pytest.mark.usefixtures("shared_workers")


class ChannelsLast(Stack):
    """A 1x1 kernel is contiguous in both formats, with different strides."""

    def __init__(self):
        super().__init__(depth=1)
        self.first = nn.Sequential(
            nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 2, 1), nn.Flatten()
        )
        self.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("stage", [1, 3])
def test_replicas_of_a_channels_last_model(stage):
    options = {"pipeline_parallel_size": 1, "sharding_stage": stage, "num_microbatches": 1}
    launch(2, parity, ChannelsLast, regression(), options)
