"""On CUDA every thread that multiplies has a workspace of its own, so their number matters. `plan` tells it."""

import re
import threading

import pytest

from lightning_pp import plan
from lightning_pp.distributed.rank_status import STEP_THREAD
from lightning_pp.pipeline.schedules import SCHEDULES
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import fit

pytestmark = pytest.mark.usefixtures("shared_workers")
MICROBATCHES = 16


class Counting(Stack):
    def __init__(self):
        super().__init__(depth=8)

    def on_train_batch_end(self, *_):
        self.threads = sum(thread.name == STEP_THREAD for thread in threading.enumerate())


def threads(options):
    fit(model := Counting(), regression(rows=[MICROBATCHES] * 3), options)
    return model.threads


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_plan_has_the_number_of_threads(schedule):
    options = {"pipeline_parallel_size": 2, "num_microbatches": MICROBATCHES, "schedule": schedule}
    planned = int(re.search(r"up to (\d+) thread", str(plan(Counting(), devices=2, **options)))[1])
    assert max(launch(2, threads, options)) == planned
    assert planned <= 4 or schedule == "gpipe"
