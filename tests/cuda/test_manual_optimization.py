"""Manual optimization on CUDA, against stock Lightning on one device."""

import pytest

from tests.fake_cuda.harness import launch_cuda
from tests.utils import differentiating, manual
from tests.utils.training import assert_same

pytestmark = [pytest.mark.fake_cuda, pytest.mark.usefixtures("shared_workers")]


def like_stock(make, options):
    actual = manual.outcome(manual.train(make, options, batches=4, accelerator="cuda"))
    assert_same(actual[0], manual.outcome(manual.train(make, None, batches=4))[0])


@pytest.mark.parametrize(
    ("ranks", "make", "options"),
    [
        (2, manual.TwoOptimizers, {"pipeline_parallel_size": 2}),
        (2, manual.Clamping, {"pipeline_parallel_size": 2, "batch_per_rank": True}),
        (2, manual.UsingState, {"pipeline_parallel_size": 2}),
        (2, manual.Gan, {"pipeline_parallel_size": 1, "sharding_stage": 3}),
        (2, differentiating.GradientPenalty, {"pipeline_parallel_size": 2}),
        (2, manual.Accumulating, {"pipeline_parallel_size": 1, "offload_optimizer": True}),
        (4, manual.SeveralPasses, {"pipeline_parallel_size": 2, "sharding_stage": 2}),
    ],
)
def test_on_the_worst_device(ranks, make, options):
    launch_cuda(ranks, like_stock, make, options, worst=True, limit=90)
