"""State that blocks share, and behaviour that the first step did not show, train to plain PyTorch's result."""

import collections
import contextlib
import dataclasses
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.utils import internals
from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, regression
from tests.utils.training import assert_same, fit, split, weights

pytestmark = [pytest.mark.usefixtures("shared_workers"), pytest.mark.filterwarnings("ignore")]


class Case(Stack):
    """From the third batch on it is `late`, and so are its layers. `seen` must be equal on all ranks too."""

    Layer, overlaps = Residual, True

    def __init__(self):
        super().__init__(layer=self.Layer)
        self.prepare()

    def prepare(self):
        pass

    def seen(self):
        return []

    def on_train_batch_start(self, batch, batch_idx):
        for module in (self, *self.layers):
            module.late = batch_idx >= 2

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def loss(self, x, y):
        return F.mse_loss(self(x), y)


@dataclasses.dataclass(slots=True)
class Context:
    total: object = 0.0
    features: list = dataclasses.field(default_factory=list)


class ArgumentFilledLater(Case):
    class Layer(Residual):
        def forward(self, x, context):
            if self.late:
                context.total = context.total + self.up(x).square().mean()
                context.features.append(self.norm(x))
            return super().forward(x)

    def loss(self, x, y):
        x, context = self.first(x), Context()
        for layer in self.layers:
            x = layer(x, context)
        return F.mse_loss(self.head(x), y) + context.total + sum(each[:, 0].mean() for each in context.features)


class SumAddedLater(Case):
    class Layer(Residual):
        def forward(self, x, context):
            if context.total.shape == (1,):
                context.total = context.total + self.up(x).square().sum() / 100
            return super().forward(x)

    def loss(self, x, y):
        x, context = self.first(x), Context(torch.zeros((1,) if self.late else (1, 1)))
        for layer in self.layers:
            x = layer(x, context)
        return F.mse_loss(self.head(x), y) + context.total.sum()


class CacheReadLater(Case):
    class Layer(Residual):
        def forward(self, x, cache):
            cache[len(cache)] = self.up(x)
            return super().forward(x)

    def loss(self, x, y):
        x, cache = self.first(x), {}
        for layer in self.layers:
            x = layer(x, cache)
        return F.mse_loss(self.head(x), y) + (sum(each.mean() for each in cache.values()) if self.late else 0)


class BufferUpdatedLater(Case):
    overlaps = False

    def prepare(self):
        self.register_buffer("center", torch.zeros(8))

    def loss(self, x, y):
        out = self(x - self.center)
        if self.late:
            self.center.mul_(0.5).add_(out.detach().mean())
        return F.mse_loss(out, y)


class StateThatStartsAsNone(Case):
    overlaps, hidden = False, None

    def loss(self, x, y):
        out = self(x if self.hidden is None else x + self.hidden)
        self.hidden = out.detach().mean()
        return F.mse_loss(out, y)


class NumberCarriedLater(Case):
    overlaps, level = False, 1.0

    def loss(self, x, y):
        loss = super().loss(x * self.level, y)
        if self.late:
            self.level = round(loss.item(), 1)
        return loss


class SharedGenerators(Case):
    overlaps = False

    class Layer(Residual):
        def forward(self, x):
            return super().forward(x) * (1 - self.python.random() * self.numpy.random() / 2)

    def prepare(self):
        python, numpy = random.Random(0), np.random.default_rng(0)
        for layer in self.layers:
            layer.python, layer.numpy = python, numpy

    def seen(self):
        return [self.layers[0].python.random(), self.layers[0].numpy.random()]


class GeneratorOfTheStep(Case):
    overlaps = False

    def prepare(self):
        self.generator = random.Random(0)

    def loss(self, x, y):
        return super().loss(x * self.generator.random(), y) * self.generator.random()


class SharedIterator(Case):
    overlaps = False

    class Layer(Residual):
        def forward(self, x):
            return super().forward(x) * next(self.scales)

    def prepare(self):
        scales = itertools.cycle([1.0, 0.9, 0.8])
        for layer in self.layers:
            layer.scales = scales


class StackUsedLater(Case):
    overlaps = False

    def prepare(self):
        self.stack = []

    def loss(self, x, y):
        if self.late:
            self.stack.append(self.first(x))
        return super().loss(x, y) + (self.stack.pop().square().mean() if self.late else 0)


class SharedNorm(Case):
    overlaps = False

    class Layer(Residual):
        def forward(self, x):
            return super().forward(x) + 0.1 * self.shared(torch.cat([x, x.cos()]))[: len(x)]

    def prepare(self):
        norm = nn.BatchNorm1d(8)
        for layer in self.layers:
            layer.shared = norm


class SharedTensorChangedLater(Case):
    overlaps = False

    class Layer(Residual):
        def forward(self, x):
            if self.late:
                self.shared.level.lerp_(x.detach().mean(0), 0.5)
            return super().forward(x - self.shared.level)

    def prepare(self):
        shared = types.SimpleNamespace(level=torch.zeros(8))
        for layer in self.layers:
            layer.shared = shared

    def seen(self):
        return [self.layers[0].shared.level]


class HistoryKeptLater(Case):
    class Layer(Residual):
        def forward(self, x):
            if self.late:
                self.history.append(x.detach().mean())
            return super().forward(x)

    def prepare(self):
        for layer in self.layers:
            layer.history = collections.deque(maxlen=5)

    def seen(self):
        return [list(layer.history) for layer in self.layers]


PLAIN, SETTINGS = False, {}


@contextlib.contextmanager
def plainly():
    global PLAIN
    before, PLAIN = PLAIN, True
    yield
    PLAIN = before


class SettingsInGlobals(Case):
    class Layer(Residual):
        def forward(self, x):
            return x.sin() if PLAIN else super().forward(x * SETTINGS["mask"])

    def prepare(self):
        SETTINGS.clear()

    def loss(self, x, y):
        SETTINGS["mask"] = x > 0
        with torch.no_grad(), plainly():
            target = self(x)
        return super().loss(x, y + target)


LOCAL = threading.local()


class TensorOfTheThread(Case):
    class Layer(Residual):
        def forward(self, x):
            return super().forward(x + LOCAL.shift)

    def loss(self, x, y):
        LOCAL.shift = x / 10
        loss = super().loss(x, y)
        LOCAL.shift = 0.0
        return loss


class LeafOutsideTheModel(Case):
    class Layer(Residual):
        def forward(self, x):
            return super().forward(x + self.leaves[0] if self.late else x)

    def prepare(self):
        self.delta = torch.zeros(8, requires_grad=True)
        for layer in self.layers:
            layer.leaves = [self.delta]

    def on_train_batch_start(self, batch, batch_idx):
        super().on_train_batch_start(batch, batch_idx)
        if batch_idx % 2:
            self.delta.data += self.delta.grad
            self.delta.grad = None

    def loss(self, x, y):
        return super().loss(x + self.delta, y + self.delta[:2])

    def seen(self):
        return [self.delta.detach(), self.delta.grad]


class HooksAfterTheCut(Case):
    def loss(self, x, y):
        x = early = self.first(x)
        for layer in self.layers:
            x = layer(x)
        loss = F.mse_loss(self.head(x + early), y)
        early.register_hook(lambda gradient: -gradient)
        early.retain_grad()
        self.early = early
        return loss

    def seen(self):
        return [self.early.grad]


class BackwardHooks(Case):
    def prepare(self):
        for layer in self.layers:
            layer.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] - outputs[0] / 2,))
            layer.down.register_full_backward_pre_hook(lambda _, outputs: (outputs[0] * 2,))


class FunctionalCall(Case):
    def prepare(self):
        self.layers = nn.Sequential(*self.layers)

    def loss(self, x, y):
        halved = {name: parameter / 2 for name, parameter in self.layers.named_parameters()}
        return F.mse_loss(self.head(torch.func.functional_call(self.layers, halved, self.first(x))), y)

    def seen(self):
        return [isinstance(parameter, nn.Parameter) for parameter in self.parameters()]


class InnerLayerCalledByTheStep(Case):
    def loss(self, x, y):
        return super().loss(x + self.layers[3].up(x)[:, :8], y)


class Tagged(torch.Tensor):
    def scaled(self):
        return self.as_subclass(torch.Tensor) * self.scale


def tagged(tensor, scale):
    tensor = tensor.as_subclass(Tagged)
    tensor.scale = scale
    return tensor


class SubclassAcrossCuts(Case):
    class Layer(Residual):
        def forward(self, x):
            return tagged(super().forward(x.scaled() if isinstance(x, Tagged) else x), 0.5)


class RecomputedState(Case):
    class Layer(Residual):
        def __init__(self, width):
            super().__init__(width)
            self.mean, self.own = torch.zeros(width), types.SimpleNamespace(calls=[], generator=random.Random(0))

        def forward(self, x):
            self.mean.lerp_(x.detach().mean(0), 0.5)
            self.own.calls.append(None)
            return super().forward((x - self.mean) * (self.own.generator.random() + 1 / len(self.own.calls)))

    def seen(self):
        return [[layer.mean, len(layer.own.calls)] for layer in self.layers]


def plain_training(case, parts):
    torch.manual_seed(0)
    model = case()
    optimizer = model.configure_optimizers()
    for index, batch in enumerate(regression()):
        model.on_train_batch_start(batch, index)
        optimizer.zero_grad()
        for part in split(batch, parts):
            (model.training_step(part, index) / parts).backward()
        optimizer.step()
    return model


def train(case, options):
    torch.manual_seed(0)
    trainer = fit(model := case(), regression(), {"pipeline_parallel_size": dist.get_world_size(), **options})
    actual, seen = weights(trainer), model.seen()
    plain = plain_training(case, options.get("num_microbatches", 1))
    assert_same(actual, plain.state_dict())
    torch.testing.assert_close(seen, plain.seen(), rtol=1e-5, atol=2e-6)
    return not internals.pipeline_plan(trainer).serial


CASES = [case for case in Case.__subclasses__() if case is not SumAddedLater]  # That one is rewritten when it is cut.


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble_v"])
def test_equals_plain_pytorch_and_overlaps_where_it_may(case, schedule):
    assert launch(2, train, case, {"num_microbatches": 4, "schedule": schedule}) == [case.overlaps] * 2


@pytest.mark.parametrize(
    "case",
    [ArgumentFilledLater, SumAddedLater, BufferUpdatedLater, LeafOutsideTheModel, BackwardHooks, HooksAfterTheCut],
)
def test_equals_plain_pytorch_on_whole_batches_by_default(case):
    launch(2, train, case, {})


@pytest.mark.parametrize(
    "case", [RecomputedState, FunctionalCall, SettingsInGlobals, SharedIterator, SubclassAcrossCuts, TensorOfTheThread]
)
def test_a_recomputation_sees_what_the_call_saw_and_leaves_no_trace(case):
    launch(2, train, case, {"num_microbatches": 4, "activation_checkpointing": True})


class DrawsLater(Case):
    class Layer(Residual):
        def forward(self, x):
            return super().forward(x) * (random.random() if self.late else 1)

    def prepare(self):
        random.seed(0)


def test_blocks_that_begin_to_draw_share_the_generator():
    launch(2, train, DrawsLater, {"num_microbatches": 1})


def tagged_batch():
    batches = [(tagged(x, 2.0), y) for x, y in regression(2)]
    kinds = []
    model = Case()
    model.on_train_batch_end = lambda _, batch, __: kinds.append((type(batch[0]), batch[0].scale))
    fit(model, batches, {"pipeline_parallel_size": 2})
    return kinds == [(Tagged, 2.0)] * 2


def test_a_subclass_in_the_batch_reaches_all_ranks():
    assert launch(2, tagged_batch) == [True, True]


class SharedDataChangedLater(SharedTensorChangedLater):
    class Layer(Residual):
        def forward(self, x):
            if self.late:
                self.shared.level.data += x.detach().mean(0)
            return super().forward(x - self.shared.level)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (BufferUpdatedLater, "changes `center` while another"),
        (StackUsedLater, "a tensor of a later one"),
        (SharedDataChangedLater, "copies have come to differ"),
    ],
)
def test_a_late_dependence_is_an_error_if_the_batch_cannot_be_taken_back(case, cause):
    options = {"num_microbatches": 4, "schedule": "zero_bubble_v", "microbatch_weight": len}
    for failure in launch(2, train, case, options, may_fail=True):
        assert cause in failure.message
