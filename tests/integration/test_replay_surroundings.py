"""A suspended step keeps its surroundings, and disturbs nobody else's."""

import contextlib
import contextvars
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import Precision
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from tests.utils.harness import launch
from tests.utils.models import regression
from tests.utils.steps import Step
from tests.utils.training import assert_same, check_parity, fit, reference, weights

pytestmark = pytest.mark.usefixtures("shared_workers")

OPTIONS = {"pipeline_parallel_size": 2, "schedule": "zero_bubble_v", "num_microbatches": 4}


def with_kernel_choice(self, x, y, _):
    assert torch.backends.cuda.flash_sdp_enabled()
    with sdpa_kernel(SDPBackend.MATH):
        for layer in (self.first, *self.layers):
            x = layer(x)
            assert not torch.backends.cuda.flash_sdp_enabled()
    return self.loss(x, y)


def add_weight_norm(self):
    for layer in self.layers:
        nn.utils.parametrizations.weight_norm(layer.up)


def with_cached_parametrizations(self, x, y, index):
    with nn.utils.parametrize.cached() if index else contextlib.nullcontext():
        return F.mse_loss(self(x), y)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def beside_another_thread(self, x, y, _):
    found = []
    thread = threading.Thread(target=lambda: found.append(Doubled.apply(torch.ones(1 + self.global_rank)).sum().item()))
    thread.start()
    thread.join()
    assert found == [2 + 2 * self.global_rank]
    return F.mse_loss(self(x), y)


def train(*parts):
    check_parity(partial(Step, *parts), regression(), OPTIONS)
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(
    "parts",
    [(with_kernel_choice,), (with_cached_parametrizations, add_weight_norm), (beside_another_thread,)],
    ids=lambda parts: parts[0].__name__,
)
def test_equals_plain_pytorch(parts):
    launch(2, train, *parts)


VARIABLE = contextvars.ContextVar("variable")


class WithLocals(Step):
    """The thread-local is made in mid-run, and has a stack that the step pushes onto."""

    local = None

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx >= 1:
            self.local = self.local or threading.local()
            self.local.stack, self.local.seen = [0.5], []

    def training_step(self, batch, batch_idx):
        VARIABLE.set(batch_idx)
        if self.local is None:
            return F.mse_loss(self(batch[0]), batch[1])
        self.local.stack.append(3.0)
        loss = F.mse_loss(self(batch[0]), batch[1]) * sum(self.local.stack)
        self.local.stack.pop()
        self.local.seen.append(batch_idx)
        self.local.last = batch_idx
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert VARIABLE.get() == batch_idx
        assert batch_idx < 1 or (self.local.last, set(self.local.seen)) == (batch_idx, {batch_idx})


def scaled_later(self, x, y, index):
    return F.mse_loss(self(x), y) * (3.5 if index else 1)


def same_as(step, make, **flags):
    torch.manual_seed(0)
    actual = weights(fit(make(), regression(), OPTIONS, **flags))
    torch.manual_seed(0)
    assert_same(actual, reference(Step(step), regression(), 4))


def test_thread_locals_and_context_variables_go_to_the_step_and_back():
    launch(2, same_as, scaled_later, partial(WithLocals, None))


class Steeper(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {})) * 2 if func is F.relu else func(*args, **(kwargs or {}))


class SteeperPrecision(Precision):
    def forward_context(self):
        return Steeper()


def plain_step(self, x, y, _):
    return F.mse_loss(self(x), y)


def steeper_step(self, x, y, _):
    with Steeper():
        return F.mse_loss(self(x), y)


def test_a_precision_plugins_context_surrounds_the_step():
    launch(2, same_as, steeper_step, partial(Step, plain_step), plugins=[SteeperPrecision()])
