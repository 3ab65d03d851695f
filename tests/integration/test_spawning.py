"""Ranks that are forked or spawned for one run leave the trained model in their parent, as Lightning's own do."""

import os
from unittest import mock

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, TensorDataset

from lightning_pp import PipelineShardingStrategy, UnsupportedError
from tests.utils.cuda_training import build
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.spawned import Late, Legacy, Model, Unbuilt, train, without_rank
from tests.utils.training import QUIET, assert_same, loader, reference


def in_a_parent(function, *args, **kwargs):
    """In a process that has run no backward pass, after which torch refuses to run one in a fork."""
    return launch(1, without_rank, function, *args, init=False, **kwargs)[0]


def compare(kind, strategy, stock, **flags):
    """On one device, nothing may be trained before the forks."""
    strategy = PipelineShardingStrategy(**strategy) if isinstance(strategy, dict) else strategy
    actual = train(kind, strategy, 2, **flags)
    torch.testing.assert_close(actual, train(kind, stock, 1 if stock == "auto" else 2, **flags), rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("kind", "strategy", "stock"),
    [
        (Model, "pp_sharding_notebook", "auto"),
        (Legacy, {"start_method": "fork", "batch_per_rank": True, "state_dict_type": "sharded"}, "ddp_notebook"),
        (Late, {"start_method": "fork", "pipeline_parallel_size": 1, "sharding_stage": 3}, "auto"),
    ],
)
def test_the_parent_has_the_trained_model(kind, strategy, stock):
    in_a_parent(compare, kind, strategy, stock)


@pytest.mark.slow
def test_spawned_ranks():
    in_a_parent(compare, Model, {"start_method": "spawn"}, "auto", evaluate=False, limit=200)


def on_one_of_two_nodes():
    os.environ["NODE_RANK"] = os.environ.pop("RANK")
    del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
    strategy, model = PipelineShardingStrategy(start_method="fork", pipeline_parallel_size=2), build(Stack)
    pl.Trainer(strategy=strategy, accelerator="cpu", devices=1, num_nodes=2, max_epochs=1, **QUIET).fit(
        model, loader(regression(2))
    )
    return model.state_dict()


def test_the_parent_on_each_node_has_the_trained_model():
    expected = reference(build(Stack), regression(2))
    for actual in launch(2, on_one_of_two_nodes, init=False):
        assert_same(actual, expected)


def mistakes():
    def trainer(package=pl):
        flags = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_steps": 1}
        return package.Trainer(strategy="pp_sharding_notebook", accelerator="cpu", devices=2, **flags)

    rows = DataLoader(TensorDataset(torch.ones(2, 8), torch.ones(2, 8)), batch_size=2)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="`LearningRateFinder` callback"):
        Tuner(trainer()).lr_find(Model(), rows)
    with pytest.raises(Exception, match="`return_predictions` should be set to `False`"):
        trainer(pytorch_lightning).predict(Legacy(), rows, return_predictions=True)
    with pytest.warns(UserWarning, match="`extra.bias` and 1 more weights"):
        trainer().fit(Unbuilt(), rows)


def test_what_the_parent_cannot_get_is_reported():
    in_a_parent(mistakes)


def test_a_notebook_is_told_its_alias():
    with mock.patch("lightning.fabric.utilities.imports._IS_INTERACTIVE", True):
        pl.Trainer(strategy="pp_sharding_notebook", accelerator="cpu", devices=2, logger=False)
        with pytest.raises(UnsupportedError, match="pp_sharding_notebook"):
            pl.Trainer(strategy="pp_sharding", accelerator="cpu", devices=2, logger=False)


def test_an_unknown_start_method():
    with pytest.raises(ValueError, match="'spawn'"):
        PipelineShardingStrategy(start_method="spwan")
