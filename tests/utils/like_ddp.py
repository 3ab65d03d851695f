"""The same program under stock DDP and with a batch for each rank, on the same processes."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_pp import PipelineShardingStrategy
from tests.utils.models import Stack, regression
from tests.utils.training import assert_same, from_rank_zero, make_trainer, weights


class Noting(Stack):
    """Whatever is put into `notes` is compared between the runs, rank by rank."""

    def __init__(self, **sizes):
        super().__init__(**sizes)
        self.notes = []

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def table(rows=44, size=4, seed=1, **options):
    """A loader as users write it, which Lightning divides between the ranks."""
    return DataLoader(TensorDataset(*regression(1, rows, seed)[0]), batch_size=size, **options)


def fit(trainer, model):
    validates = type(model).validation_step is not pl.LightningModule.validation_step
    trainer.fit(model, table(), table(76, seed=2) if validates else None)


def run(make, program, options, *, own_seeds=False, callbacks=list, **flags):
    """`options` are the strategy's. With None it is stock DDP."""
    pl.seed_everything(0, verbose=False)
    model = make()
    if own_seeds:
        pl.seed_everything(dist.get_rank(), verbose=False)
    strategy = "ddp" if options is None else PipelineShardingStrategy(batch_per_rank=True, **options)
    flags = {"max_epochs": 2, "num_sanity_val_steps": 2, **flags}
    trainer = make_trainer(strategy=strategy, callbacks=callbacks(), **flags)
    returned = program(trainer, model)
    if options is not None and "rank_order" not in options:
        assert trainer.strategy.pipeline_rank == dist.get_rank() % options.get(
            "pipeline_parallel_size", trainer.world_size
        )
    state = dict(model.state_dict()) if options is None else weights(trainer)
    seen = returned, getattr(model, "notes", None), dict(trainer.callback_metrics), trainer.global_step, torch.rand(1)
    return from_rank_zero(lambda: {name: value.cpu() for name, value in state.items()}), seen


def assert_close(actual, expected):
    """Like torch's, but strings and None may be among the values."""
    if isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), (actual, expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_close([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, (torch.Tensor, float)):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6)
    else:
        assert actual == expected


def like_ddp(make, program=fit, options=None, **flags):
    """For `launch`. Returns how many notes this rank's model has made."""
    expected, actual = run(make, program, None, **flags), run(make, program, options or {}, **flags)
    assert_same(actual[0], expected[0])
    assert_close(actual[1], expected[1])
    return len(expected[1][1] or ())
