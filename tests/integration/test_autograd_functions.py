"""Every way to reach a custom function's `apply`, which is native from torch 2.14 on."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.autograd.function import Function

from tests.utils.harness import launch
from tests.utils.models import Residual, regression
from tests.utils.steps import Step
from tests.utils.training import check_parity, fit

pytestmark = pytest.mark.torch_versions

NATIVE = vars(torch._C._FunctionBase)["apply"]
OPTIONS = {"pipeline_parallel_size": 2, "num_microbatches": 4}


class Call(Function):
    """A reentrant checkpoint that also scales the gradient."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(0.5 * gradient)
        return None, x.grad


call = NATIVE.__get__(None, Call)  # What `Call.apply` gives from torch 2.14 on.
HIDDEN = {"call": call}


class Aliasing(Residual):
    of_class = call
    static = staticmethod(call)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.own = call


WAYS = {
    "by_name": lambda layer: Call.apply,
    "global": lambda layer: call,
    "attribute": lambda layer: layer.own,
    "class_attribute": lambda layer: layer.of_class,
    "static_method": lambda layer: layer.static,
}


def around_blocks(self, x, y, _, way):
    x = self.first(x)
    for layer in self.layers:
        x = way(layer)(lambda x, layer=layer: layer(x.sin()), x)
    return self.loss(x, y)


def train(name):
    Function.apply = NATIVE
    model = partial(Step, partial(around_blocks, way=WAYS[name]), None, Aliasing)
    layer = check_parity(model, regression(), OPTIONS).lightning_module.layers[0]
    assert vars(Function)["apply"] is NATIVE
    assert call is layer.own is layer.of_class is layer.static is HIDDEN["call"]


@pytest.mark.parametrize("name", WAYS)
def test_a_native_apply_equals_plain_pytorch_and_is_put_back(name):
    launch(2, train, name)


class Halve(Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 0.5 * gradient


class Untraceable(Halve):
    @staticmethod
    def forward(ctx, x):
        torch._dynamo.graph_break()
        return x.clone()


halve, untraceable = Halve.apply, Untraceable.apply


class Inside(Residual):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.halve = halve

    def forward(self, x):
        return untraceable(super().forward(self.halve(x)))


def plain_step(self, x, y, _):
    return self.loss(self.through(self.first(x)), y)


def compile_blocks(model):
    for layer in model.layers:
        layer.compile(backend="aot_eager")


def train_compiled():
    check_parity(partial(Step, plain_step, compile_blocks, Inside), regression(), OPTIONS)


def test_aliases_in_compiled_blocks():
    launch(2, train_compiled)


class Copying(Step):
    def on_train_batch_end(self, *_):
        alias = self.layers[0].own
        self.aliases = [alias, copy.deepcopy(alias), pickle.loads(pickle.dumps(alias))]


def train_and_copy():
    Function.apply = NATIVE
    model = Copying(plain_step, None, Aliasing)
    fit(model, regression(), OPTIONS)
    x = torch.ones((), requires_grad=True)
    for alias in model.aliases:
        alias(torch.neg, x).backward()
    return x.grad.item()


def test_an_alias_that_is_copied_during_fit_works_after_it():
    assert launch(2, train_and_copy) == [-1.5, -1.5]


class LateHidden(Residual):
    def forward(self, x, late):
        return HIDDEN["call"](super().forward, x) if late else super().forward(x)


def late_in_a_block(self, x, y, batch_idx):
    x = self.first(x)
    for layer in self.layers:
        x = layer(x, batch_idx > 1)
    return self.loss(x, y)


def train_hidden(late):
    step = late_in_a_block if late else partial(around_blocks, way=lambda layer: HIDDEN["call"])
    fit(Step(step, None, LateHidden if late else Residual), regression(), OPTIONS)


@pytest.mark.parametrize("late", [False, True])
def test_an_alias_that_cannot_be_followed_is_an_error_on_every_rank(late):
    for failure in launch(2, train_hidden, late, may_fail=True):
        assert "Write `Call.apply(...)` at the call" in failure.message
