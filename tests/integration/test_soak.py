"""A long run with ever-changing shapes holds on to nothing."""

import gc
import random

import lightning.pytorch as pl
import psutil
import pytest
import torch
from torch import nn

from tests.utils.harness import launch
from tests.utils.models import Stack
from tests.utils.training import loader, make_trainer

STEPS, WARM = 2000, 500


class Logged(Stack):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss, on_epoch=True, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("mean", self(batch[0]).mean(), batch_size=len(batch[0]))


class Shapes:
    """Batches of changing rows and lengths, few of which repeat."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if isinstance(index, slice):
            return self
        draws = random.Random(index)
        shape = draws.randint(1, 8), draws.randint(1, 400)
        return torch.randn(*shape, 8), torch.randn(*shape, 2)


class Gauge(pl.Callback):
    def __init__(self):
        self.readings = []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in (WARM, STEPS):
            gc.collect()
            process = psutil.Process()
            counts = {"threads": process.num_threads(), "files": process.num_fds(), "objects": len(gc.get_objects())}
            self.readings.append({"bytes": process.memory_info().rss, **counts})


def soak():
    gc.freeze()  # Collections then skip what the imports made.
    gauge = Gauge()
    options = {"pipeline_parallel_size": 2, "num_microbatches": 2, "schedule": "zero_bubble"}
    trainer = make_trainer(options, callbacks=[gauge], val_check_interval=100)
    trainer.fit(Logged(depth=2, layer=lambda width: nn.Linear(width, width)), loader(Shapes(STEPS)), loader(Shapes(2)))
    return gauge.readings


@pytest.mark.timeout(620)
@pytest.mark.slow
def test_memory_and_threads_stay_flat():
    for early, late in launch(2, soak, limit=600):
        print(early, late)
        assert (late["threads"], late["files"]) == (early["threads"], early["files"])
        # One object a step would be 1,500, and one activation a step 40 MB.
        assert late["objects"] - early["objects"] < 500
        assert late["bytes"] - early["bytes"] < 4 * 2**20
