"""`torch.autograd.grad` in a manual step, against stock Lightning."""

import pytest
import torch
from torch.autograd import grad

from tests.integration.test_manual_optimization import PER_RANK, PIPELINE, STAGES, like_stock, name, refused, train_with
from tests.utils import differentiating as steps
from tests.utils.harness import launch
from tests.utils.manual import Manual, outcome, train
from tests.utils.training import assert_same

pytestmark = pytest.mark.usefixtures("shared_workers")


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (steps.GradientPenalty, PIPELINE),
        (steps.GradientPenalty, PER_RANK),
        (steps.GradientPenalty, STAGES[3]),
        (steps.SmallCritic, PIPELINE),
        (steps.Adversarial, PIPELINE),
        (steps.Adversarial, PER_RANK),
        (steps.WeightGradients, PIPELINE),
        (steps.HookedActivation, {**PIPELINE, "activation_checkpointing": True}),
        (steps.AdaptiveWeight, PIPELINE),
        (steps.SecondDerivatives, PIPELINE),
    ],
    ids=name,
)
def test_forms(make, options):
    launch(2, like_stock, make, options, batches=3, limit=90)


def with_autocast():
    assert_same(
        *(outcome(train(steps.GradientPenalty, each, 2, precision="bf16-mixed"))[0] for each in (PIPELINE, None))
    )


def test_mixed_precision():
    launch(2, with_autocast, limit=90)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (steps.WeightGradients, {"pipeline_parallel_size": 4}),
        (steps.GradientPenalty, {"pipeline_parallel_size": 4, "activation_checkpointing": True}),
        (steps.GradientPenalty, {**PIPELINE, "sharding_stage": 2}),
        (steps.GradientPenalty, {**PER_RANK, "sharding_stage": 3}),
    ],
    ids=name,
)
def test_four_ranks(make, options):
    launch(4, like_stock, make, options, batches=3, limit=90)


class Mistaken(Manual):
    whole = "autograd.grad"

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        with pytest.raises(RuntimeError, match="does not require grad"):
            grad(loss, batch[0])
        with pytest.raises(RuntimeError, match="allow_unused=True"):
            grad(loss, torch.ones(2, requires_grad=True), retain_graph=True)
        self.manual_backward(loss)
        self.optimizers().step()


def test_torchs_errors_are_raised_on_all_ranks():
    launch(2, like_stock, Mistaken, PIPELINE, batches=2, limit=90)


def batched(self, optimizer, loss):
    grad(loss, self.head.weight, torch.ones(2), is_grads_batched=True)


def hooks_late(self, optimizer, loss):
    early = self.first(torch.ones(8))
    output = self.head(early)
    early.register_hook(torch.tanh)
    grad(output.sum(), early)


def test_a_hook_that_the_result_would_miss_is_refused():
    failures = launch(2, train_with, hooks_late, PIPELINE, may_fail=True, limit=90)
    assert all("Register it right after making the tensor" in failure.message for failure in failures)


def test_batched_gradients_are_refused():
    launch(2, refused, batched, PIPELINE, "once for each vector", limit=90)


def transforms(self, optimizer, loss):
    slope = torch.func.grad(lambda inputs: self(inputs).sum())(torch.ones(3, 8))
    optimizer.zero_grad()
    self.manual_backward(loss + slope.square().sum())
    optimizer.step()


def test_a_functional_transform_is_refused():
    failures = launch(2, train_with, transforms, PIPELINE, may_fail=True, limit=90)
    assert all("The step calls `torch.func.grad`" in failure.message for failure in failures)


class Transforming(Manual):
    def training_step(self, batch, batch_idx):
        transforms(self, self.optimizers(), self.loss(batch))


def test_a_functional_transform_without_a_pipeline():
    launch(2, like_stock, Transforming, STAGES[1], batches=3, limit=90)
