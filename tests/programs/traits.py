"""The traits from which programs are put together. Each adds code to a model, at the places that `Code` lists.

A trait gets the model and its `Spot`: two blocks, and the step from which it acts.
"""

import contextvars
import copy
import random
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 6
TRAITS = {}
SEPARABLE = set()
"""The traits with which an explicit `num_microbatches` gives the result of whole batches."""


class Spot(NamedTuple):
    early: int
    late: int
    start: int


@dataclass
class Code:
    inputs: list = field(default_factory=list)  # (x, context) -> x, before the first block.
    calls: dict = field(default_factory=dict)  # By a block's index: (block, *arguments) -> x, in place of its call.
    between: list = field(default_factory=list)  # (index, x, context) -> x, after each block.
    terms: list = field(default_factory=list)  # (output, target, context) -> a term of the loss, or None.
    on_train_start: list = field(default_factory=list)
    on_train_batch_start: list = field(default_factory=list)
    on_before_optimizer_step: list = field(default_factory=list)
    on_train_batch_end: list = field(default_factory=list)
    passes_context: bool = False


def trait(function):
    TRAITS[function.__name__] = function
    return function


def separable(function):
    SEPARABLE.add(function.__name__)
    return trait(function)


def once(m, spot, action):
    m.code.on_train_batch_start.append(lambda: action() if m.at == spot.start else None)


def after_block(m, index, spot, change):
    m.code.between.append(lambda i, x, context: change(x, context) if i == index and m.at >= spot.start else x)


def term(m, spot, compute):
    m.code.terms.append(lambda *arguments: compute(*arguments) if m.at >= spot.start else None)


def inside(block, spot, change):
    """`change(block, hidden, context)` refers to nothing but its arguments, as a method would."""
    block.inner += ((spot.start, change),)


# The model's structure.


@separable
def tied_head(m, spot):
    m.head.weight = m.blocks[spot.early].linear.weight


@separable
def tied_blocks(m, spot):
    m.blocks[spot.late].linear.weight = m.blocks[spot.early].linear.weight


@separable
def shared_layer(m, spot):
    m.blocks[spot.early].shared = m.blocks[spot.late].shared = nn.Linear(WIDTH, WIDTH)
    for index in spot[:2]:
        inside(m.blocks[index], spot, lambda block, h, _: block.shared(h))


@separable
def skip(m, spot):
    after_block(m, spot.late, spot, lambda x, context: x + 0.5 * context.outputs[spot.early])


@separable
def repeated_block(m, spot):
    after_block(m, spot.late, spot, lambda x, context: m.call(spot.early, x, context))


@separable
def dropped_block(m, spot):
    m.code.calls[spot.late] = lambda block, x, *rest: x if m.at >= spot.start and m.at % 2 else block(x, *rest)


@separable
def inner_layer_called(m, spot):
    after_block(m, spot.early, spot, lambda x, _: x + 0.2 * m.blocks[spot.late].linear(x))


@separable
def weight_used_outside(m, spot):
    after_block(m, spot.late, spot, lambda x, _: x + 0.2 * x @ m.blocks[spot.early].linear.weight)


@separable
def bare_parameter(m, spot):
    m.gain = nn.Parameter(torch.ones(WIDTH))
    for index in spot[:2]:
        after_block(m, index, spot, lambda x, _: x * m.gain)


@separable
def checkpointed(m, spot):
    m.code.calls[spot.early] = lambda block, *arguments: checkpoint(block, *arguments, use_reentrant=False)


@separable
def weight_normed(m, spot):
    m.blocks[spot.late].normed = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))
    inside(m.blocks[spot.late], spot, lambda block, h, _: block.normed(h))


@separable
def detached(m, spot):
    after_block(m, spot.early, spot, lambda x, _: 0.5 * x + 0.5 * x.detach())


@separable
def wide_block(m, spot):
    """Many operations on few weights, so that the first step moves blocks to other ranks."""
    inside(m.blocks[spot.early], spot._replace(start=0), lambda block, h, _: _iterate(block.linear, h))


def _iterate(layer, h):
    for _ in range(5):
        h = layer(h).tanh()
    return h


@trait
def branch_on_value(m, spot):
    after_block(m, spot.early, spot, lambda x, _: x * 0.8 if x[:, 0].mean() > 0 else x)


@separable
def view_changed_in_place(m, spot):
    def change(x, _):
        x = x.clone()
        x[:, :2].mul_(0.5)
        return x

    after_block(m, spot.early, spot, change)


@separable
def without_gradients(m, spot):
    def target(x, context):
        with torch.no_grad():
            other = m.head(m.blocks[spot.early].linear(x))
        return x + 0.2 * other

    after_block(m, spot.late, spot, target)


@separable
def functional_call(m, spot):
    def call(x, _):
        layer = m.blocks[spot.late].linear
        return x + 0.2 * torch.func.functional_call(layer, {"weight": layer.weight * 0.5}, (x,))

    after_block(m, spot.late, spot, call)


_SCALE = contextvars.ContextVar("scale", default=1.0)


@separable
def context_variable(m, spot):
    def call(block, *arguments):
        token = _SCALE.set(0.5)
        try:
            return block(*arguments)
        finally:
            _SCALE.reset(token)

    m.code.calls[spot.late] = call
    for index in spot[:2]:
        inside(m.blocks[index], spot, lambda block, h, _: h * _SCALE.get())


_SETTINGS = threading.local()


@separable
def thread_local(m, spot):
    def call(block, *arguments):
        _SETTINGS.scale = 0.5
        try:
            return block(*arguments)
        finally:
            _SETTINGS.scale = 1.0

    m.code.calls[spot.late] = call
    inside(m.blocks[spot.late], spot, lambda block, h, _: h * getattr(_SETTINGS, "scale", 1.0))


# Losses.


@separable
def auxiliary_attribute(m, spot):
    def keep(block, h, _):
        block.auxiliary = h.square().mean()
        return h

    inside(m.blocks[spot.early], spot, keep)
    term(m, spot, lambda *_: 0.3 * m.blocks[spot.early].auxiliary)


@separable
def auxiliary_argument(m, spot):
    def add(block, h, context):
        context.total = context.total + h.square().mean()
        return h

    m.code.passes_context = True
    for index in spot[:2]:
        inside(m.blocks[index], spot, add)
    term(m, spot, lambda output, target, context: 0.3 * context.total)


@separable
def auxiliary_list(m, spot):
    m.code.passes_context = True
    inside(m.blocks[spot.early], spot, lambda block, h, context: context.items.append(h) or h)
    term(m, spot, lambda output, target, context: sum(0.3 * h.square().mean() for h in context.items))


@separable
def weight_penalty(m, spot):
    term(m, spot, lambda *_: 0.05 * sum(m.blocks[index].linear.weight.square().sum() for index in spot[:2]))


@trait
def masked_loss(m, spot):
    term(m, spot, lambda output, target, _: (output.square() * (target > 0)).sum() / (target > 0).sum())


@trait
def summed_loss(m, spot):
    term(m, spot, lambda output, target, _: 0.01 * (output - target).square().sum())


@trait
def contrastive_loss(m, spot):
    term(m, spot, lambda output, target, _: 0.2 * F.cross_entropy(output @ target.T, torch.arange(len(target))))


# Hooks of modules and tensors.


@separable
def forward_hook(m, spot):
    once(m, spot, lambda: m.blocks[spot.late].linear.register_forward_hook(lambda module, args, h: h * 0.7))


@separable
def capturing_hook(m, spot):
    def keep(module, args, h):
        m.captured = h

    once(m, spot, lambda: m.blocks[spot.early].linear.register_forward_hook(keep))
    term(m, spot, lambda *_: 0.3 * m.captured.square().mean())


@separable
def module_backward_hook(m, spot):
    def halve(module, inputs, outputs):
        return tuple(None if gradient is None else gradient * 0.5 for gradient in inputs)

    once(m, spot, lambda: m.blocks[spot.late].linear.register_full_backward_hook(halve))


@separable
def activation_hook(m, spot):
    def reverse(output, target, context):
        if context.outputs[spot.early].requires_grad:
            context.outputs[spot.early].register_hook(lambda gradient: gradient * -0.5)

    term(m, spot, reverse)


@trait
def weight_hook(m, spot):
    def register():
        if (weight := m.blocks[spot.early].linear.weight).requires_grad:
            weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))

    once(m, spot, register)


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 0.5


@separable
def custom_function(m, spot):
    after_block(m, spot.early, spot, lambda x, _: _Scale.apply(x))


# State that is shared, or carried from batch to batch.


@trait
def batch_norm(m, spot):
    m.blocks[spot.early].norm = nn.BatchNorm1d(WIDTH)
    inside(m.blocks[spot.early], spot, lambda block, h, _: 0.3 * block.norm(h))


@trait
def shared_batch_norm(m, spot):
    m.blocks[spot.early].common = m.blocks[spot.late].common = nn.BatchNorm1d(WIDTH)
    for index in spot[:2]:
        inside(m.blocks[index], spot, lambda block, h, _: 0.3 * block.common(h))


@trait
def centre_buffer(m, spot):
    def update(output, target, context):
        m.centre.mul_(0.5).add_(output.detach().mean(0))

    m.register_buffer("centre", torch.zeros(WIDTH))
    m.code.inputs.append(lambda x, _: x - 0.3 * m.centre)
    term(m, spot, update)


@trait
def block_buffer(m, spot):
    def update(block, h, _):
        block.mean.lerp_(h.detach().mean(0), 0.5)
        return h - block.mean

    m.blocks[spot.late].register_buffer("mean", torch.zeros(WIDTH))
    inside(m.blocks[spot.late], spot, update)


@trait
def hidden_state(m, spot):
    def keep(output, target, context):
        m.hidden = output.detach()

    m.hidden = None
    m.code.inputs.append(lambda x, _: x if m.hidden is None else x + 0.3 * m.hidden.mean(0))
    term(m, spot, keep)


@trait
def queue(m, spot):
    def compare(output, target, context):
        m.queue[:] = [*m.queue[-1:], context.outputs[spot.early].detach().mean(0)]
        return 0.2 * (output * m.queue[0]).mean()

    m.queue = []
    term(m, spot, compare)


@trait
def counter(m, spot):
    def count(block, h, _):
        block.calls += 1
        return h * (1 + 0.05 * block.calls)

    m.blocks[spot.late].calls = 0
    inside(m.blocks[spot.late], spot, count)


@trait
def shared_dictionary(m, spot):
    def write(block, h, _):
        block.board["mean"] = h.detach().mean(0)
        return h

    m.blocks[spot.early].board = m.blocks[spot.late].board = {"mean": torch.zeros(WIDTH)}
    inside(m.blocks[spot.early], spot, write)
    inside(m.blocks[spot.late], spot, lambda block, h, _: h + block.board["mean"])


@trait
def shared_generator(m, spot):
    m.blocks[spot.early].draws = m.blocks[spot.late].draws = random.Random(0)
    for index in spot[:2]:
        inside(m.blocks[index], spot, lambda block, h, _: h * block.draws.random())


@trait
def retained_gradient(m, spot):
    def retain(x, _):
        if x.requires_grad:
            x.retain_grad()
            m.retained = x
        return x

    def keep():
        if m.retained is not None and m.retained.grad is not None:
            m.kept[f"gradient {m.at}"] = m.retained.grad

    m.retained = None
    after_block(m, spot.early, spot, retain)
    m.code.on_train_batch_end.append(keep)


@trait
def weight_changed_in_step(m, spot):
    def shrink(x, _):
        m.blocks[spot.late].linear.bias.data.mul_(0.9)
        return x

    m.code.inputs.append(lambda x, context: shrink(x, context) if m.at >= spot.start else x)


# Lightning's hooks.


@separable
def mode_switched(m, spot):
    inside(m.blocks[spot.late], spot._replace(start=0), lambda block, h, _: h if block.training else 0.5 * h)
    once(m, spot, m.blocks[spot.late].eval)


@separable
def weight_copied(m, spot):
    once(m, spot, lambda: m.blocks[spot.late].linear.bias.data.copy_(m.blocks[spot.early].linear.bias.data))


@separable
def weights_restored(m, spot):
    def save():
        m.saved = [parameter.detach().clone() for parameter in m.blocks.parameters()]

    def restore():
        for parameter, saved in zip(m.blocks.parameters(), m.saved, strict=True):
            parameter.data.lerp_(saved, 0.5)

    m.code.on_train_start.append(save)
    once(m, spot, restore)


@separable
def gradient_norm_read(m, spot):
    def read():
        norms = [parameter.grad.norm() for parameter in m.parameters() if parameter.grad is not None]
        m.kept[f"gradient norm {m.at}"] = torch.tensor(torch.stack(norms).norm().item())

    m.code.on_before_optimizer_step.append(read)


@separable
def frozen_later(m, spot):
    once(m, spot, lambda: m.blocks[spot.early].requires_grad_(False))


@separable
def thawed_later(m, spot):
    m.blocks[spot.late].requires_grad_(False)
    once(m, spot, lambda: m.blocks[spot.late].requires_grad_(True))


@separable
def clamped_weights(m, spot):
    def clamp():
        for parameter in m.blocks.parameters() if m.at >= spot.start else ():
            parameter.data.clamp_(-0.3, 0.3)

    m.code.on_train_batch_end.append(clamp)


@separable
def initialised_again(m, spot):
    def initialise():
        torch.manual_seed(spot.start)
        nn.init.trunc_normal_(m.blocks[spot.early].linear.weight, std=0.3, a=-0.4, b=0.4)
        m.blocks[spot.late].linear.reset_parameters()

    once(m, spot, initialise)


@separable
def averaged_copy(m, spot):
    def begin():
        m.kept["average"] = copy.deepcopy(m.blocks[spot.late].linear).requires_grad_(False)

    @torch.no_grad()
    def update():
        m.kept["average"].weight.lerp_(m.blocks[spot.late].linear.weight, 0.3)

    m.code.on_train_start.append(begin)
    m.code.on_train_batch_end.append(update)


@separable
def weight_norm_read(m, spot):
    def read():
        m.kept[f"norm {m.at}"] = torch.tensor(sum(m.blocks[index].linear.weight.norm().item() for index in spot[:2]))

    m.code.on_train_batch_end.append(read)


@separable
def clipped_gradients(m, spot):
    m.code.on_before_optimizer_step.append(
        lambda: nn.utils.clip_grad_norm_(m.parameters(), 0.2) if m.at >= spot.start else None
    )


@separable
def scaled_gradient(m, spot):
    def scale():
        if m.at >= spot.start and (gradient := m.blocks[spot.late].linear.weight.grad) is not None:
            gradient.mul_(0.25)

    m.code.on_before_optimizer_step.append(scale)


# The optimizer.


@separable
def lower_rate(m, spot):
    once(m, spot, lambda: [group.update(lr=group["lr"] / 2) for group in m.current_optimizers()[0].param_groups])


@separable
def state_reset(m, spot):
    def reset():
        if not isinstance(optimizer := m.current_optimizers()[0], torch.optim.Adagrad):  # It makes its state only once.
            optimizer.state.pop(m.blocks[spot.late].linear.weight, None)

    once(m, spot, reset)


@separable
def state_scaled(m, spot):
    def scale():
        for value in m.current_optimizers()[0].state.get(m.blocks[spot.early].linear.weight, {}).values():
            if torch.is_tensor(value) and value.dim():
                value.mul_(0.5)

    once(m, spot, scale)


@separable
def new_optimizer(m, spot):
    def replace():
        m.use_optimizer(torch.optim.SGD(m.parameters(), lr=0.03, momentum=0.5))

    once(m, spot, replace)


@separable
def new_group(m, spot):
    def add():
        optimizer = m.current_optimizers()[0]
        if not any(m.offset is parameter for group in optimizer.param_groups for parameter in group["params"]):
            optimizer.add_param_group({"params": [m.offset]})

    m.offset = nn.Parameter(torch.zeros(WIDTH))
    m.left_out = ("offset",)
    after_block(m, spot.late, spot, lambda x, _: x + m.offset)
    once(m, spot, add)
