"""Steps that could mislead record and replay train to plain PyTorch's weights."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.utils import internals
from tests.utils.harness import launch
from tests.utils.models import Residual, regression
from tests.utils.steps import Step, add_hooks, kept_by_hook
from tests.utils.training import check_parity

pytestmark = pytest.mark.usefixtures("shared_workers")


class Auxiliary(Residual):
    def forward(self, x):
        self.penalty = self.up(x).square().mean()
        return super().forward(x)


def kept_in_attribute(self, x, y, _):
    return F.mse_loss(self(x), y) + sum(layer.penalty for layer in self.layers)


class LateAuxiliary(Residual):
    penalty, active = 0.0, False

    def forward(self, x):
        if self.active:
            self.penalty = self.up(x).square().mean()
        return super().forward(x)


def kept_in_attribute_later(self, x, y, index):
    for layer in self.layers:
        layer.active = index > 1
    return kept_in_attribute(self, x, y, index)


class Appending(Residual):
    def forward(self, x, features):
        features.append(self.up(x))
        return super().forward(x)


def kept_in_argument(self, x, y, _):
    x, features = self.first(x), []
    for layer in self.layers:
        x = layer(x, features)
    return self.loss(x, y) + torch.stack(features).square().mean()


def late_read(self, x, y, index):
    early = self.first(x)
    loss = self.loss(self.through(early * 1), y)
    return loss + early.square().mean() if index > 1 else loss


def late_second_pass(self, x, y, index):
    hidden = self.through(self.first(x))
    return self.loss(self.through(hidden) if index > 0 else hidden, y)


def second_pass_for_some_microbatches(self, x, y, index):
    hidden = self.through(self.first(x))
    return self.loss(self.through(hidden) if index and x[0, 0] > 0 else hidden, y)


def early_exit(self, x, y, index):
    hidden = self.first(x)
    if index % 2 and x[0, 0] > 0:
        return F.mse_loss(hidden[:, :2], y)
    return self.loss(self.through(hidden), y)


def first_step_is_short(self, x, y, index):
    return F.mse_loss(self(x) if index else self.first(x)[:, :2], y)


def skipped_layers(self, x, y, index):
    x = self.first(x)
    for position, layer in enumerate(self.layers):
        if (position + index) % 3:
            x = layer(x)
    return self.loss(x, y)


def long_skips(self, x, y, _):
    skips = [x := self.first(x)]
    for layer in self.layers:
        skips.append(x := layer(x + skips[0] * skips[len(skips) // 2].tanh()))
    return self.loss(sum(skips) / 9, y)


def in_place(self, x, y, _):
    x = self.first(x)
    for layer in self.layers:
        x = layer(x)
        x += 0.1
        x[:, 0] = 0
    x.unsqueeze_(0)
    return self.loss(x[0], y)


def edited_batch(self, x, y, _):
    y[y > 1] = 0
    x[:, :2].mul_(2)
    hidden = self.through(self.first(x))
    y.mul_(0.5)
    return self.loss(hidden + x, y)


def filled_buffer(self, x, y, _):
    total = torch.from_numpy(np.zeros((len(x), 8), dtype=np.float32))
    x = self.first(x)
    for layer in self.layers:
        x = layer(x)
        total += x
    return self.loss(total, y)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy().copy())

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


def custom_function(self, x, y, _):
    first = x = self.first(x)
    for layer in self.layers:
        x = layer(Reverse.apply(x) + Reverse.apply(first))
    return self.loss(x, y)


def checkpointed(self, x, y, _, reentrant):
    x = self.first(x)
    for layer in self.layers:
        x = checkpoint(lambda x, layer=layer: layer(x.sin()), x, use_reentrant=reentrant)
    return self.loss(x, y)


def gradient_hook(self, x, y, _):
    x = self.first(x)
    for layer in self.layers:
        x = layer(x)
        x.register_hook(lambda gradient: gradient * 0.5)
    return self.loss(x, y)


def weights_in_the_step(self, x, y, _):
    penalty = sum(p.square().sum() for p in self.parameters()) + (self.first.weight[:2] * self.head.weight).sum()
    joined = torch.cat([self.first.bias, self.head.bias]).sum()
    return F.mse_loss(self(x) @ self.first.weight[:2, :2], y) + 0.01 * (penalty + joined)


def late_weight(self, x, y, index):
    loss = F.mse_loss(self(x), y)
    return loss + self.first.weight.square().sum() * loss if index > 1 else loss


def host_draws(self, x, y, _):
    share, order = float(np.random.beta(2, 2)), random.sample(range(len(x)), len(x))
    out = self(share * x + (1 - share) * x[order])
    return share * F.mse_loss(out, y) + (1 - share) * F.mse_loss(out, y[order])


def add_queue(self):
    self.register_buffer("queue", torch.zeros(8))
    self.calls = 0


def queue_across_stages(self, x, y, _):
    hidden = self.through(self.first(x + self.queue))
    self.queue.lerp_(hidden.detach().mean(0), 0.5)
    return self.loss(hidden, y)


def queue_in_one_stage(self, x, y, _):
    self.calls += 1
    loss = self.loss(self.through(self.first(x)), y)
    self.queue[self.calls % 8 :][:1].add_(loss.detach())
    return loss * (1 + self.queue.sum().item() * 0.01)


def carried_state(self, x, y, _):
    hidden = self.through(self.first(x + self.queue))
    self.queue = hidden.detach().mean(0) * 0.5
    return self.loss(hidden, y)


def add_norm(self):
    self.norm = nn.BatchNorm1d(2, affine=False)


def bare_batch_norm(self, x, y, _):
    return F.mse_loss(self.norm(self(x).repeat(2, 1) + torch.arange(2 * len(x))[:, None])[: len(x)], y)


class Switched(Residual):
    enabled = True

    def forward(self, x):
        return super().forward(x) if self.enabled else x * self.norm.weight


def switched_pass(self, x, y, _):
    for layer in self.layers:
        layer.enabled = False
    with torch.no_grad():
        target = self(x)
    for layer in self.layers:
        layer.enabled = True
    return F.mse_loss(self(x), y + target)


def add_bare(self):
    self.scale = nn.Parameter(torch.tensor(1.0))


def clamped_weight(self, x, y, _):
    out = self(x)
    self.scale.data.clamp_(0.9, 0.99)
    return F.mse_loss(out * self.scale, y)


def swish(x):
    return x * torch.sigmoid(1.7 * x)


class Scripted(Residual):
    def __init__(self, width):
        super().__init__(width)
        self.activation, self.function = torch.jit.script(nn.GELU()), torch.jit.script(swish)

    def forward(self, x):
        return x + self.function(self.down(self.activation(self.up(x))))


def scripted(self, x, y, _):
    return self.loss(self.layers[0].function(self.through(self.first(x))), y)


CASES = {
    "kept_in_attribute": (kept_in_attribute, None, Auxiliary),
    "kept_in_attribute_later": (kept_in_attribute_later, None, LateAuxiliary),
    "kept_in_argument": (kept_in_argument, None, Appending),
    "kept_by_hook": (kept_by_hook, add_hooks),
    "reentrant_checkpoint": (partial(checkpointed, reentrant=True),),
    "checkpoint": (partial(checkpointed, reentrant=False),),
    "queue_across_stages": (queue_across_stages, add_queue),
    "queue_in_one_stage": (queue_in_one_stage, add_queue),
    "carried_state": (carried_state, add_queue),
    "bare_batch_norm": (bare_batch_norm, add_norm),
    "switched_pass": (switched_pass, None, Switched),
    "scripted": (scripted, None, Scripted),
    "clamped_weight": (clamped_weight, add_bare),
    **{
        step.__name__: (step,)
        for step in [
            *(late_read, late_second_pass, second_pass_for_some_microbatches, early_exit, first_step_is_short),
            *(skipped_layers, long_skips, in_place, edited_batch, filled_buffer, custom_function, gradient_hook),
            *(weights_in_the_step, late_weight, host_draws),
        ]
    },
}


SERIAL = {"kept_by_hook", "queue_across_stages", "carried_state"}


def train(name, schedule, **options):
    options = {"pipeline_parallel_size": dist.get_world_size(), "schedule": schedule, **options}
    replicas = dist.get_world_size() // options["pipeline_parallel_size"]
    trainer = check_parity(partial(Step, *CASES[name]), regression(5 * replicas), options)
    return bool(internals.pipeline_plan(trainer).serial)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("ranks", "schedule"), [(3, "1f1b"), (2, "zero_bubble_v"), (2, "interleaved")])
def test_equals_plain_pytorch_and_overlaps_where_it_may(name, ranks, schedule):
    assert launch(ranks, train, name, schedule) == [name in SERIAL] * ranks


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("name", ["second_pass_for_some_microbatches", "early_exit", "reentrant_checkpoint"])
def test_replicas_that_take_different_routes(name, stage):
    launch(4, train, name, "zero_bubble", pipeline_parallel_size=2, sharding_stage=stage)
