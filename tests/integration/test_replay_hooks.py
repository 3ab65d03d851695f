"""Forward and gradient hooks, also those that are added after the step was recorded."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.steps import Step, add_hooks, kept_by_hook
from tests.utils.training import assert_same, fit, reference, split, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


def kept_by_hook_later(self, x, y, index):
    return kept_by_hook(self, x, y, index) if hasattr(self, "features") else F.mse_loss(self(x), y)


class LateHooks(Step):
    def training_step(self, batch, batch_idx):
        return kept_by_hook_later(self, *batch, batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 1:
            add_hooks(self)


def late_hooks():
    torch.manual_seed(0)
    model = LateHooks(None)
    trainer = fit(model, regression(), {"pipeline_parallel_size": 2})
    with trainer.strategy.full_weights():
        return {name: value.clone() for name, value in model.state_dict().items()}


def test_a_hook_added_in_mid_run_is_followed():
    torch.manual_seed(0)
    model = LateHooks(None)
    optimizer = model.configure_optimizers()
    for index, batch in enumerate(regression()):
        optimizer.zero_grad()
        model.training_step(batch, index).backward()
        optimizer.step()
        model.on_train_batch_end(None, batch, index)
    torch.testing.assert_close(launch(2, late_hooks)[0], dict(model.state_dict()))


def before_accumulation(parameter, mask):
    parameter.register_hook(mask)


def after_accumulation(parameter, mask):
    def hook(parameter):
        parameter.grad.copy_(mask(parameter.grad))

    parameter.register_post_accumulate_grad_hook(hook)


class Masked(Stack):
    def __init__(self, register, since):
        super().__init__()
        self.register, self.since = register, since

    def on_train_batch_start(self, batch, batch_idx):
        for layer in self.layers if batch_idx == self.since else ():
            self.register(layer.up.weight, torch.triu)
            self.register(layer.down.bias, torch.zeros_like)


def gradient_hooks(register, since):
    torch.manual_seed(0)
    options = {"pipeline_parallel_size": 2, "num_microbatches": 4, "schedule": "zero_bubble"}
    actual = weights(fit(Masked(register, since), regression(), options))
    torch.manual_seed(0)
    model, indices = Masked(register, since), itertools.count()

    def cut(batch, count):
        model.on_train_batch_start(batch, next(indices))
        return split(batch, count)

    assert_same(actual, reference(model, regression(), 4, cut=cut))


@pytest.mark.parametrize("since", [0, 2])
@pytest.mark.parametrize("register", [before_accumulation, after_accumulation])
def test_a_gradient_hook_is_called_under_a_zero_bubble_schedule(register, since):
    launch(2, gradient_hooks, register, since)
