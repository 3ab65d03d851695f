"""A module with hooks, trained on stock Lightning and under the strategy in the same processes."""

import lightning.pytorch as pl
import pytest
import torch

from lightning_pp import PipelineError
from tests.utils.models import Stack, regression
from tests.utils.training import assert_same, loader, make_trainer, weights

PIPELINE = {"pipeline_parallel_size": 2, "num_microbatches": 1}
SHARDED = {"pipeline_parallel_size": 1, "bucket_cap_mb": 0.001}
UNSHARDED = {"pipeline_parallel_size": 1, "sharding_stage": 0}


class Noting(Stack):
    """Most of its work is in the last layer, so the first step moves a block. `notes` are compared too."""

    def __init__(self):
        super().__init__(depth=3)
        self.notes = []

    def forward(self, x):
        x = self.layers[1](self.layers[0](self.first(x)))
        return self.head(self.layers[2](x[:, None].expand(-1, 1024, -1)).mean(1).tanh())

    def note(self, *values):
        self.notes += [torch.as_tensor(value).detach().clone() for value in values]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, eps=1e-3)


def train(make, options, batches=4, ckpt_path=None, plugins=list, **flags):
    """Every replica gets all batches, so one device is the reference. Without `options`, it is that device."""
    pl.seed_everything(0, verbose=False)
    model = make()
    if options is None:
        flags.update(strategy="auto", devices=1)
    trainer = make_trainer(options, plugins=plugins(), **flags)
    trainer.fit(model, loader(regression(batches)), ckpt_path=ckpt_path)
    return trainer


def like_stock(make, *layouts, **flags):
    expected = train(make, None, **flags).lightning_module
    for options in layouts:
        trainer = train(make, options, **flags)
        assert_same(weights(trainer), expected.state_dict())
        torch.testing.assert_close(trainer.lightning_module.notes, expected.notes, rtol=1e-4, atol=1e-6, equal_nan=True)


def refused(make, options, message, **flags):
    with pytest.raises(PipelineError, match=message):
        train(make, options, **flags)
