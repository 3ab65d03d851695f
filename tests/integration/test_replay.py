"""Steps that could mislead record and replay. Each trains to plain PyTorch's weights, or gets a clear error."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.utils import internals
from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, llama, regression, text
from tests.utils.training import assert_same, check_parity, fit, reference, split, weights


class Step(Stack):
    """`step(self, x, y, batch_idx)` is the training step; `setup(self)` may add to the model."""

    def __init__(self, step, setup=None, layer=Residual):
        super().__init__(layer=layer)
        self.step = step
        if setup:
            setup(self)

    def training_step(self, batch, batch_idx):
        return self.step(self, *batch, batch_idx)

    def through(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def loss(self, x, y):
        return F.mse_loss(self.head(x), y)


class Auxiliary(Residual):
    def forward(self, x):
        self.penalty = self.up(x).square().mean()
        return super().forward(x)


def attribute_leak(self, x, y, _):
    return F.mse_loss(self(x), y) + sum(layer.penalty for layer in self.layers)


class LateAuxiliary(Residual):
    penalty, active = 0.0, False

    def forward(self, x):
        if self.active:
            self.penalty = self.up(x).square().mean()
        return super().forward(x)


def late_attribute_leak(self, x, y, index):
    for layer in self.layers:
        layer.active = index > 1
    return attribute_leak(self, x, y, index)


class Appending(Residual):
    def forward(self, x, features):
        features.append(self.up(x))
        return super().forward(x)


def argument_leak(self, x, y, _):
    x, features = self.first(x), []
    for layer in self.layers:
        x = layer(x, features)
    return self.loss(x, y) + torch.stack(features).square().mean()


def add_hooks(self):
    self.features = {}
    for index, layer in enumerate(self.layers):
        layer.up.register_forward_hook(lambda _, __, out, index=index: self.features.__setitem__(index, out * 1))


def hook_leak(self, x, y, _):
    return F.mse_loss(self(x), y) + sum(feature.mean() for feature in self.features.values())


def late_hook_leak(self, x, y, index):
    return hook_leak(self, x, y, index) if hasattr(self, "features") else F.mse_loss(self(x), y)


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
    "attribute_leak": (attribute_leak, None, Auxiliary),
    "late_attribute_leak": (late_attribute_leak, None, LateAuxiliary),
    "argument_leak": (argument_leak, None, Appending),
    "hook_leak": (hook_leak, add_hooks),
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
SERIAL = {"hook_leak", "queue_across_stages", "carried_state"}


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


class LateHooks(Step):
    def training_step(self, batch, batch_idx):
        return late_hook_leak(self, *batch, batch_idx)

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


def layer_drop(self, x, y, _):
    x, kept = self.first(x), []
    for layer in self.layers:
        kept.append(random.random() + np.random.rand())
        x = layer(x) * kept[-1]
    self.drawn = [*getattr(self, "drawn", []), kept]
    return self.loss(x, y)


def draws_in_every_stage():
    random.seed(dist.get_rank())
    model = Step(layer_drop)
    fit(model, regression(), {"pipeline_parallel_size": 2, "num_microbatches": 4, "schedule": "interleaved"})
    return model.drawn


def test_host_generators_agree_between_ranks_and_differ_between_microbatches():
    first, second = launch(2, draws_in_every_stage)
    assert first == second
    assert len({draw for kept in first for draw in kept}) == 64


def by_rank(self, x, y, _):
    return F.mse_loss(self(x) * (1 + self.global_rank), y)


def alias_changed_after_a_cut(self, x, y, _):
    hidden = self.first(x)
    view = hidden[:, :2]
    out = self.through(hidden * 1)
    hidden.mul_(2)
    return self.loss(out, y) + view.mean()


def input_gradient(self, x, y, _):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(self(x).sum(), x, create_graph=True)[0].square().mean()


def raw_collective(self, x, y, _):
    loss = F.mse_loss(self(x), y)
    dist.all_gather([torch.zeros(()), torch.zeros(())], loss.detach())
    return loss


def checkpoint_over_ranks(self, x, y, _):
    return self.loss(checkpoint_sequential([*self.layers, nn.Identity()] * 2, 2, self.first(x), use_reentrant=True), y)


_SHARED = []


def global_list(self, x, y, _):
    _SHARED.clear()
    _SHARED.append(self.first(x))
    return self.loss(self.through(_SHARED[0]) + _SHARED[0], y)


def late_freezing(self, x, y, index):
    if index:
        self.requires_grad_(False)
    target = self(x).detach()
    self.requires_grad_(True)
    return F.mse_loss(self(x), y + target)


def mapped(self, x, y, _):
    return self.loss(self.through(torch.vmap(torch.tanh)(self.first(x) * 2)), y)


def sparse_at_a_cut(self, x, y, _):
    neighbours = (x @ x.T).relu().to_sparse()
    return self.loss(torch.sparse.mm(neighbours, self.through(self.first(x))), y)


def train_step(step):
    fit(Step(step), regression(), {"pipeline_parallel_size": 2, "num_microbatches": 4})


@pytest.mark.parametrize(
    ("step", "remedy"),
    [
        (by_rank, "must not compute differently by rank"),
        (alias_changed_after_a_cut, "`.clone()` one of them"),
        (input_gradient, "pipeline_parallel_size=1"),
        (raw_collective, "self.all_gather"),
        (checkpoint_over_ranks, "Checkpoint one block at a time"),
        (global_list, "num_microbatches=1"),
        (mapped, "torch.vmap"),
        (sparse_at_a_cut, "Keep its indices and values"),
        (late_freezing, "on_train_batch_start"),
    ],
)
def test_what_cannot_be_right_is_an_error_on_every_rank(step, remedy):
    for failure in launch(2, train_step, step, may_fail=True):
        assert remedy in failure.message


def sent_bytes():
    model, sizes = llama(), []

    def count(*_):
        transport = internals.transport(model)
        send = type(transport).send
        sizes.clear()
        transport.send = lambda peer, key, values, tensors=(): (
            sizes.append((key[0], [tuple(t.shape) for t in tensors])),
            send(transport, peer, key, values, tensors),
        )

    model.on_train_batch_start = count
    trainer = fit(model, text(2, lengths=(6,), masked=False), {"pipeline_parallel_size": 2, "num_microbatches": 2})
    return sizes, len(internals.pipeline_plan(trainer).profile.opaque)


def test_a_cache_that_nobody_reads_costs_nothing_and_only_what_is_read_is_sent():
    (forward, closed), (backward, _) = launch(2, sent_bytes)
    assert closed == 7
    assert [shapes.count((2, 6, 16)) for kind, shapes in forward if kind == "activations"] == [1, 1]
    # With each gradient go the loss and the copy of it that was logged.
    assert [shapes for kind, shapes in backward if kind != "vote"] == [[(2, 6, 16), (), ()]] * 2
