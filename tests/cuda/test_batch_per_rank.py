"""A batch for each rank, and pipelined evaluation, against stock DDP on the same devices."""

from unittest import mock

import pytest
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.fake_cuda.harness import launch_cuda
from tests.utils.like_ddp import Noting, like_ddp

pytestmark = [pytest.mark.fake_cuda, pytest.mark.usefixtures("shared_workers")]


def coupled(width):
    return nn.Sequential(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2))


class Summing(Noting):
    def __init__(self):
        super().__init__(layer=coupled)
        self.total = 0

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.total += loss
        self.notes.append(self.total.cpu())


def compare(options):
    """In double precision, since normalising four rows magnifies rounding."""
    # Lightning builds DDP on a stream that it does not wait for.
    with mock.patch.object(DDPStrategy, "_setup_model", lambda _, model: DistributedDataParallel(model)):
        return like_ddp(Summing, options=options, accelerator="cuda", max_epochs=1, precision="64-true")


@pytest.mark.parametrize(
    ("ranks", "options", "worst"),
    [
        (2, {"schedule": "zero_bubble_v"}, False),
        (3, {"schedule": "zero_bubble_v"}, True),
        (4, {"pipeline_parallel_size": 2, "sharding_stage": 2}, True),
        (4, {"pipeline_parallel_size": 2, "rank_order": "replica_first"}, True),
    ],
)
def test_training_and_validation(ranks, options, worst):
    assert all(launch_cuda(ranks, compare, options, worst=worst, limit=60))
