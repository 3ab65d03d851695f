"""Whole runs of several epochs, under the strategy and on stock Lightning."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import QUIET, assert_same, loader, weights


def run(make, data, ours, callbacks=list, package=pl, **flags):
    """A whole run, under the strategy or on stock Lightning. Returns the weights and the module's `notes`."""
    pl.seed_everything(0, verbose=False)
    model = make()
    model.notes = []
    strategy = "pp_sharding" if ours else "auto"
    flags = {**QUIET, "max_epochs": 3, "use_distributed_sampler": False, "accelerator": "cpu", **flags}
    trainer = package.Trainer(strategy=strategy, devices=dist.get_world_size(), callbacks=callbacks(), **flags)
    trainer.fit(model, *data())
    return weights(trainer) if ours else dict(model.state_dict()), model.notes


def assert_like_stock(make, data, **flags):
    (expected,) = launch(1, run, make, data, False, **flags)
    for actual in launch(2, run, make, data, True, **flags):
        assert_same(actual[0], expected[0])
        torch.testing.assert_close(actual[1], expected[1])
    return expected[1]


def rows():
    return (loader(regression()),)


class Validated(Stack):
    def validation_step(self, batch, batch_idx):
        self.notes.append(self(batch[0]))


def with_validation():
    return loader(regression()), loader(regression(2, seed=2))
