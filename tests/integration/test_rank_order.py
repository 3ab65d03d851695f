"""`rank_order` changes which ranks form a pipeline, and nothing else."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_pp import PipelineShardingStrategy as Strategy
from tests.utils.checkpoint_runs import Tiny, run
from tests.utils.harness import launch
from tests.utils.like_ddp import Noting, like_ddp, table
from tests.utils.training import assert_same, make_trainer, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


class Validating(Noting):
    def validation_step(self, batch, batch_idx):
        self.notes.append(loss := self.loss(batch))
        self.log("validation", loss, sync_dist=True)


def fit_on_lightnings_sampler(make, **options):
    """Every rank but the first starts from other weights."""
    pl.seed_everything(dist.get_rank(), verbose=False)
    model, trainer = make(), make_trainer(**options)
    pl.seed_everything(0, verbose=False)
    trainer.fit(model, table(24), table(16, seed=2))
    return model, trainer


def under_ddp():
    model, trainer = fit_on_lightnings_sampler(Validating, strategy="ddp")
    return model.state_dict(), model.notes, trainer.callback_metrics


def replica_first(stage):
    options = {"pipeline_parallel_size": 2, "rank_order": "replica_first", "sharding_stage": stage}
    model, trainer = fit_on_lightnings_sampler(Validating, options=options)
    strategy, mesh = trainer.strategy, model.device_mesh
    assert mesh.mesh.tolist() == [[0, 2], [1, 3]]
    place = [strategy.data_parallel_rank, strategy.pipeline_rank]
    assert place == list(mesh.get_coordinate()) == [dist.get_rank() % 2, dist.get_rank() // 2]
    return weights(trainer), model.notes, trainer.callback_metrics


def test_a_pipeline_is_the_ddp_rank_of_its_replica():
    expected = launch(2, under_ddp) * 2
    for actual, theirs in zip(launch(4, replica_first, 2), expected, strict=True):
        assert_same(actual[0], theirs[0])
        torch.testing.assert_close(actual[1:], theirs[1:])


def test_a_batch_for_each_rank():
    options = {"pipeline_parallel_size": 2, "rank_order": "replica_first"}
    assert all(launch(4, like_ddp, Validating, options=options, max_epochs=1))


def with_dropout():
    make = partial(Validating, depth=2, layer=lambda width: nn.Sequential(nn.Linear(width, width), nn.Dropout()))
    options = [{"pipeline_parallel_size": 2, "rank_order": order} for order in ("pipeline_first", "replica_first")]
    assert_same(*(weights(fit_on_lightnings_sampler(make, options=each)[1]) for each in options))


def test_both_orders_draw_the_same_numbers():
    launch(4, with_dropout)


def change_orders(path):
    """The first two legs go through checkpoints. The last Trainer takes the module as the one before has divided it."""
    for epochs, (order, form) in enumerate([("pipeline_first", "full"), ("replica_first", "sharded")], 1):
        strategy = Strategy(pipeline_parallel_size=2, rank_order=order, state_dict_type=form)
        resume = path / "1.ckpt" if epochs > 1 else None
        trainer = run(strategy, epochs, path / f"{epochs}.ckpt", resume=resume)
    strategy = Strategy(pipeline_parallel_size=2, state_dict_type="sharded")
    return weights(run(strategy, 3, path / "3.ckpt", resume=path / "2.ckpt", model=trainer.lightning_module))


def test_checkpoints_and_modules_move_between_orders(tmp_path):
    run("auto", 3, tmp_path / "stock.ckpt", model=(model := Tiny()), devices=1)
    for actual in launch(4, change_orders, tmp_path):
        assert_same(actual, model.state_dict())
