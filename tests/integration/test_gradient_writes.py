"""Whole gradients that the replicas write: equal values train as under DDP, and different ones are refused."""

import pytest
import torch

from lightning_pp import PipelineError
from tests.integration.test_manual_optimization import PIPELINE, STAGES, like_stock, name
from tests.utils.harness import launch
from tests.utils.manual import Manual, train
from tests.utils.models import Stack


class Assigning(Manual):
    def prepare(self, gradient):
        return gradient

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        parameters = list(self.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(self.loss(batch), parameters), strict=True):
            parameter.grad = self.prepare(gradient)
        self.optimizers().step()


class Averaging(Assigning):
    def prepare(self, gradient):
        return self.trainer.strategy.reduce(gradient)


class Rounding(Averaging):
    def prepare(self, gradient):
        mean = super().prepare(gradient)
        return mean.nextafter(2 * mean) if self.global_rank else mean


class Discarding(Manual):
    """What it writes is zeroed before anything uses it."""

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.head.weight.grad = torch.full_like(self.head.weight, self.global_rank)
        self.head.bias.grad.add_(batch[1][0])
        self.head.bias.grad.zero_()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        *((Averaging, each) for each in STAGES[1:]),
        (Averaging, {**STAGES[2], "release_grads": True}),
        (Rounding, STAGES[1]),
        (Discarding, STAGES[1]),
    ],
    ids=name,
)
@pytest.mark.usefixtures("shared_workers")
def test_what_keeps_the_replicas_alike_is_accepted(make, options):
    launch(2, like_stock, make, options, limit=90)


class InHook(Stack):
    """In a batch after which the replicas compare only when the fit ends."""

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 4:
            self.head.weight.grad += torch.full(self.head.weight.shape, 0.01 * self.trainer.strategy.global_rank)


class OnOneRank(Stack):
    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 1:
            self.head.weight.grad = torch.zeros_like(self.head.weight)


def refused(make, options):
    with pytest.raises(PipelineError, match="have written different values into the gradient of"):
        train(make, options)


@pytest.mark.parametrize(
    ("make", "options"), [(Assigning, STAGES[1]), (InHook, STAGES[3]), (OnOneRank, STAGES[2])], ids=name
)
@pytest.mark.usefixtures("shared_workers")
def test_different_values_are_refused_on_all_ranks(make, options):
    launch(2, refused, make, options, limit=90)


@pytest.mark.slow
@pytest.mark.usefixtures("shared_workers")
def test_all_stages_of_a_pipeline_hear_of_it():
    launch(4, refused, InHook, PIPELINE, limit=90)


def test_replicas_that_shard_nothing():
    """In processes of its own, where no earlier layout has made the group in which they meet."""
    launch(2, like_stock, Averaging, STAGES[0], limit=90)
