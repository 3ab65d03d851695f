"""Ranks that were given different options, models or data get an error or the right result."""

import time

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.utils.harness import Failure, launch
from tests.utils.models import Stack, regression
from tests.utils.training import Stream, assert_same, loader, make_trainer, reference, weights

pytestmark = pytest.mark.timeout(150)


class Validated(Stack):
    def validation_step(self, batch, batch_idx):
        self.log("count", 1.0, reduce_fx="sum", sync_dist=True, batch_size=1)


def make_loader(count, sized):
    return loader(regression(count)) if sized else DataLoader(Stream(regression(count)), batch_size=None)


def check_refused(results, *words):
    for result in results:
        assert isinstance(result, Failure), results
        assert all(word in result.message for word in words), result.traceback


def fit_own(options=({}, {}), models=({}, {}), flags=({}, {})):
    rank = dist.get_rank()
    make_trainer(options[rank], **flags[rank]).fit(Stack(**models[rank]), loader(regression(2)))


@pytest.mark.parametrize(
    ("differences", "words"),
    [
        ({"options": ({"num_microbatches": 2}, {"num_microbatches": 4})}, "`num_microbatches` is 2 on rank 0 and 4"),
        ({"flags": ({}, {"check_val_every_n_epoch": 2})}, "`check_val_every_n_epoch` is 1 on rank 0 and 2"),
        ({"models": ({}, {"width": 16})}, "different models: `first.weight`"),
    ],
    ids=["option", "trainer flag", "model"],
)
def test_different_settings_are_refused(differences, words):
    check_refused(launch(2, fit_own, may_fail=True, limit=60, **differences), words)


class Single(Stack):
    def __init__(self):
        pl.LightningModule.__init__(self)
        self.only = torch.nn.Linear(8, 2)


def fit_models_of_different_layouts():
    make_trainer().fit((Stack, Single)[dist.get_rank()](), loader(regression(2)))


def test_models_that_get_different_layouts_are_refused():
    check_refused(launch(2, fit_models_of_different_layouts, may_fail=True, limit=60), "same model on every rank")


def fit_lengths(size, sized, train=(2, 2), validation=(2, 2), **flags):
    rank = dist.get_rank()
    sized = sized[rank] if isinstance(sized, tuple) else sized
    pl.seed_everything(0, verbose=False)
    trainer = make_trainer({"pipeline_parallel_size": size, "num_microbatches": 2}, **flags)
    started = time.monotonic()
    try:
        trainer.fit(Validated(), make_loader(train[rank], sized), make_loader(validation[rank], sized))
    finally:
        assert time.monotonic() - started < 30
    return weights(trainer), float(trainer.callback_metrics["count"])


@pytest.mark.parametrize("size", [2, 1], ids=["pipeline", "replicas"])
@pytest.mark.parametrize(("sized", "train"), [(True, (2, 3)), (False, (2, 3)), (False, (3, 2)), (False, (2, 0))])
def test_training_loaders_of_different_lengths_are_refused(size, sized, train):
    check_refused(launch(2, fit_lengths, size, sized, train, may_fail=True, limit=60), "training loaders")


@pytest.mark.parametrize(
    ("sized", "validation"), [(True, (2, 3)), (False, (2, 3)), (False, (3, 2)), (False, (2, 0)), (False, (0, 2))]
)
def test_validation_loaders_of_different_lengths_in_a_pipeline_are_refused(sized, validation):
    results = launch(2, fit_lengths, 2, sized, validation=validation, may_fail=True, limit=60)
    check_refused(results, "loaders", "length")


def test_a_loader_with_a_length_and_one_without_are_refused_in_a_pipeline():
    results = launch(2, fit_lengths, 2, (True, False), (3, 3), may_fail=True, limit=60)
    check_refused(results, "training loaders")


@pytest.mark.parametrize("sized", [True, False])
def test_replicas_may_validate_on_different_numbers_of_batches(sized):
    assert [count for _, count in launch(2, fit_lengths, 1, sized, validation=(2, 3), limit=60)] == [5, 5]


@pytest.mark.parametrize("size", [2, 1], ids=["pipeline", "replicas"])
@pytest.mark.parametrize("sized", [True, False])
def test_a_limit_makes_different_lengths_agree(size, sized):
    results = launch(2, fit_lengths, size, sized, (2, 4), (4, 2), limit_train_batches=2, limit_val_batches=2, limit=60)
    pl.seed_everything(0, verbose=False)
    expected = reference(Validated(), regression(2), microbatches=2)
    for actual, count in results:
        assert_same(actual, expected)
        assert count == 2 * (2 // size)
