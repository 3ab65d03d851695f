"""Hooks, copies, views and writes follow a weight that moves or is tied."""

import copy

import pytest
import torch
from torch import nn

from tests.utils.harness import launch, launch_fresh
from tests.utils.like_ddp import like_ddp
from tests.utils.like_stock import PIPELINE, SHARDED, Noting, like_stock, refused, train
from tests.utils.models import Stack, regression
from tests.utils.training import check_parity

pytestmark = pytest.mark.usefixtures("shared_workers")


class Averaged(Noting):
    def on_fit_start(self):
        self.average = [copy.deepcopy(parameter).detach() for parameter in self.parameters()]

    def on_train_batch_end(self, *_):
        for average, parameter in zip(self.average, self.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.5)

    def on_train_end(self):
        for average, parameter in zip(self.average, self.parameters(), strict=True):
            parameter.data.copy_(average)


class Viewed(Noting):
    def __init__(self):
        super().__init__()
        self.rows = self.head.weight.detach()[:1]
        self.register_buffer("turned", self.first.weight.detach().t())

    def on_train_start(self):
        self.late = self.layers[1].up.bias.data

    def forward(self, x):
        return super().forward(x * self.rows) * self.turned[0, :2]

    def on_train_batch_end(self, *_):
        self.late.mul_(0.5)


class ViewedInConfigureModel(Noting):
    def configure_model(self):
        torch.manual_seed(1)
        self.first = nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 8))
        self.corner = self.first[0].weight.detach()[:2, :2]

    def forward(self, x):
        return super().forward(x) @ self.corner


class Tied(Noting):
    def __init__(self):
        super().__init__()
        self.last = nn.Linear(8, 8)
        self.last.weight = self.first.weight

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.last(x)[:, :2]


def clamp_in_place(parameter):
    parameter.grad.clamp_(-0.03, 0.03)


class TiedAndHooked(Tied):
    def __init__(self):
        super().__init__()
        self.first.weight.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
        self.first.weight.register_post_accumulate_grad_hook(clamp_in_place)


class TiedAndWritten(Tied):
    def on_train_batch_start(self, batch, batch_idx):
        if self.global_rank == self.trainer.world_size - 1:
            with torch.no_grad():
                self.last.weight.mul_(0.9)


class TiedAndClipped(Tied):
    def on_after_backward(self):
        self.note(nn.utils.clip_grad_norm_(self.parameters(), 0.1))


@pytest.mark.parametrize(
    ("make", "layouts"),
    [
        (Averaged, [PIPELINE]),
        (Viewed, [PIPELINE, SHARDED]),
        (ViewedInConfigureModel, [PIPELINE]),
        (TiedAndHooked, [PIPELINE]),
        (TiedAndWritten, [PIPELINE]),
        (TiedAndClipped, [PIPELINE]),
    ],
)
def test_like_stock(make, layouts):
    launch(2, like_stock, make, *layouts, accumulate_grad_batches=2, limit=60)


def _moves():
    model = train(Noting, PIPELINE, batches=0).lightning_module
    before = [type(parameter) for parameter in model.parameters()]
    return before != [type(parameter) for parameter in train(Noting, PIPELINE, batches=1).lightning_module.parameters()]


def test_the_first_step_moves_weights_of_this_model():
    assert all(launch_fresh(2, _moves, limit=60))


def _hooked(schedule):
    check_parity(TiedAndHooked, regression(2), {"pipeline_parallel_size": 2, "schedule": schedule})


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_a_tied_weights_hooks_see_each_microbatch(schedule):
    launch(2, _hooked, schedule, limit=60)


class CalledTwiceAndHooked(Stack):
    """From the second batch on, a block is called again after all the others."""

    def on_train_start(self):
        self.layers[0].up.weight.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))

    def training_step(self, batch, batch_idx):
        x = self.first(batch[0])
        for layer in [*self.layers, *self.layers[: batch_idx > 0]]:
            x = layer(x)
        return nn.functional.mse_loss(self.head(x), batch[1])


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"schedule": "zero_bubble_v"}),
        (4, {"pipeline_parallel_size": 2, "sharding_stage": 1, "bucket_cap_mb": 0.001}),
        (4, {"pipeline_parallel_size": 2, "sharding_stage": 2, "bucket_cap_mb": 0.001}),
    ],
)
def test_a_hook_sees_the_sum_over_the_stages_of_one_rank(ranks, options):
    launch(ranks, like_ddp, CalledTwiceAndHooked, options=options, max_epochs=1, limit=60)


def _kept_state_dict():
    def make():
        model = Noting()
        kept.update(model.state_dict())
        return model

    kept = {}
    trainer = train(make, PIPELINE)
    with trainer.strategy.full_weights():
        torch.testing.assert_close(kept, dict(trainer.lightning_module.state_dict()), rtol=0, atol=0)


def test_a_state_dict_from_before_the_run_follows():
    launch(2, _kept_state_dict, limit=60)


class TiedByView(Noting):
    def __init__(self):
        super().__init__()
        self.layers[2].down.weight = nn.Parameter(self.layers[0].up.weight.t())


class Constrained(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class WrittenInABlock(Tied):
    def __init__(self):
        super().__init__()
        self.last.__class__ = Constrained


@pytest.mark.parametrize(
    ("make", "message"), [(TiedByView, "shares its memory"), (WrittenInABlock, "changes `first.weight` in place")]
)
def test_refused(make, message):
    launch(2, refused, make, PIPELINE, message, limit=60)
