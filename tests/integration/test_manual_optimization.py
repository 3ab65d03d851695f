"""Manual optimization and several optimizers, against stock Lightning."""

import functools
import re

import pytest
import torch
import torch.distributed as dist

from tests.utils import manual
from tests.utils.harness import launch
from tests.utils.manual import outcome, train
from tests.utils.training import assert_same

pytestmark = pytest.mark.usefixtures("shared_workers")

PIPELINE = {"pipeline_parallel_size": 2}
PER_RANK = {"pipeline_parallel_size": 2, "batch_per_rank": True}
SHARDED = {"pipeline_parallel_size": 1, "bucket_cap_mb": 0.001}
LAYOUTS = {
    "pipeline": PIPELINE,
    "per rank": PER_RANK,
    "stage 0": {**SHARDED, "sharding_stage": 0},
    "stage 1": SHARDED,
    "stage 2": {**SHARDED, "sharding_stage": 2},
}


@functools.cache
def stock(make, **flags):
    return outcome(train(make, None, **flags))


def like_stock(make, options):
    trainer = train(make, options)
    (state, notes), expected = outcome(trainer), stock(make)
    assert_same(state, expected[0])
    torch.testing.assert_close(notes, expected[1], rtol=1e-5, atol=1e-6)
    if dist.get_rank() == 0 and options["pipeline_parallel_size"] > 1:
        assert (
            re.search(f"stay whole.*({make.whole})", trainer.warnings)
            if make.whole
            else "whole" not in trainer.warnings
        ), trainer.warnings
    assert "lr_scheduler.step()" not in trainer.warnings


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("make", manual.COMMON + manual.GENERAL)
def test_forms(make, layout):
    launch(2, like_stock, make, LAYOUTS[layout], limit=60)
