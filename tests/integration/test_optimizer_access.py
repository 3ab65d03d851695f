"""Code that holds the optimizer or its state gets torch's behaviour."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from tests.utils.harness import launch
from tests.utils.like_stock import PIPELINE, SHARDED, UNSHARDED, Noting, like_stock, refused, train
from tests.utils.training import assert_same, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


class Edited(Noting):
    """Calls `edit(self, optimizer)` before the third batch."""

    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            self.edit(self, self.trainer.optimizers[0])

    def forward(self, x):
        return super().forward(x) * getattr(self, "gain", 1)


def reset_state(model, optimizer):
    state, up, down = optimizer.state, model.layers[1].up, model.layers[0].down
    model.note(len(state), model.head.weight in state, len(state.pop(model.head.weight)))
    del state[model.first.bias]
    state[up.bias] = {}
    state[down.bias].clear()
    state[up.weight]["exp_avg"].zero_()
    state[up.weight]["step"] += 3
    state[down.weight]["exp_avg"] *= torch.ones(8, 16).triu()
    state[down.weight]["exp_avg_sq"][2:4].fill_(0.5)
    state[model.first.weight]["exp_avg"] = torch.full_like(model.first.weight, 0.1)


def read_state(model, optimizer):
    for parameter, state in list(optimizer.state.items())[:3]:
        assert state["exp_avg"].shape == parameter.shape
    for layer in (model.first, model.head):
        state = optimizer.state[layer.weight]
        model.note(state["step"], state["exp_avg"].norm(), copy.deepcopy(state)["exp_avg_sq"])


def replace_optimizer(kind, model, optimizer):
    model.trainer.optimizers = [kind(model.parameters(), lr=0.02)]


def hand_over_state(model, optimizer):
    replace_optimizer(partial(optim.Adam, eps=1e-2), model, optimizer)
    model.trainer.optimizers[0].state.update(optimizer.state)


def add_parameter(model, optimizer):
    model.gain = nn.Parameter(torch.ones(2))
    optimizer.add_param_group({"params": [model.gain], "lr": 0.1})


def replace_parameters(model, optimizer):
    model.layers[1].up.bias = nn.Parameter(torch.zeros_like(model.layers[1].up.bias))
    torch.manual_seed(1)
    model.head = nn.Linear(8, 2)
    model.trainer.strategy.setup_optimizers(model.trainer)


EDITS = {
    "state is reset": reset_state,
    "state is read": read_state,
    "a new optimizer": partial(replace_optimizer, optim.Adagrad),
    "a new optimizer that needs whole tensors": partial(replace_optimizer, optim.Adafactor),
    "a new optimizer with the old state": hand_over_state,
    "a new parameter": add_parameter,
    "replaced parameters": replace_parameters,
}


@pytest.mark.parametrize("name", EDITS)
def test_changes_in_mid_run(name):
    launch(2, like_stock, partial(Edited, EDITS[name]), PIPELINE, SHARDED, limit=60)


def several(model, optimizer):
    for edit in (read_state, reset_state, add_parameter):
        edit(model, optimizer)


def test_changes_with_a_pipeline_and_sharded_gradients():
    launch(4, like_stock, partial(Edited, several), {**PIPELINE, "sharding_stage": 2}, limit=60)


class Optimized(Noting):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def configure_optimizers(self):
        return self.make(self)


class ByIdentity(optim.Optimizer):
    """Looks its parameters up, and counts their positions."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.rates = {parameter: 0.01 * parameter.ndim for parameter in model.parameters()}
        self.doubled = {id(model.head.weight)}

    @torch.no_grad()
    def step(self, closure=None):
        closure()
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            if parameter.grad is not None:
                parameter -= parameter.grad * self.rates[parameter] * (1 + (id(parameter) in self.doubled)) * index


class Pair(optim.Optimizer):
    """Two optimizers behind one, and state of its own."""

    def __init__(self, model):
        groups = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (1, 2)]
        self.inner = [optim.Adam(groups[0], lr=0.01, eps=1e-3), optim.Adagrad(groups[1], eps=1e-3)]
        super().__init__([each.param_groups[0] for each in self.inner], {})
        self.calls = 0

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state_dict):
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group["lr"] = saved["lr"]
        self.calls = state_dict["calls"]

    def step(self, closure=None):
        closure()
        self.calls += 1
        for each in self.inner:
            each.step()
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            slow = self.state[parameter].setdefault("slow", parameter.detach().clone())
            parameter.data.copy_(slow.lerp_(parameter.detach(), 1 / self.calls))


def adagrad(model):
    return optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=0.1)


class Lookahead(optim.Optimizer):
    """Skips the constructor, and keeps its slow weights in the inner optimizer's state."""

    def __init__(self, model):
        self.inner = optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        self.param_groups, self.defaults, self.state = self.inner.param_groups, self.inner.defaults, {}

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        self.inner.step(closure)
        for parameter in self.param_groups[0]["params"]:
            slow = self.inner.state[parameter].setdefault("slow", parameter.detach().clone())
            parameter.data.copy_(slow.lerp_(parameter.detach(), 0.5))


@pytest.mark.parametrize("make", [adagrad, ByIdentity, Lookahead, Pair])
def test_early_state_look_ups_and_wrappers(make):
    launch(2, like_stock, partial(Optimized, make), PIPELINE, SHARDED, limit=60)


def _resume(make):
    make = partial(Optimized, make)
    train(make, SHARDED).save_checkpoint("first.ckpt")
    resumed = train(make, PIPELINE, max_epochs=2, ckpt_path="first.ckpt")
    assert_same(weights(resumed), train(make, None, max_epochs=2).lightning_module.state_dict())


@pytest.mark.parametrize("make", [Lookahead, Pair])
def test_a_wrappers_state_is_resumed(make):
    launch(2, _resume, make, limit=60)


class EditedOnResume(Noting):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            read_state(self, self.trainer.optimizers[0])
            reset_state(self, self.trainer.optimizers[0])


def _edit_on_resume(state_dict_type):
    train(EditedOnResume, {**SHARDED, "state_dict_type": state_dict_type}).save_checkpoint("first.ckpt")
    expected = train(EditedOnResume, None, max_epochs=2).lightning_module
    for options in (PIPELINE, SHARDED):
        resumed = train(EditedOnResume, options, max_epochs=2, ckpt_path="first.ckpt")
        assert_same(weights(resumed), expected.state_dict())
        torch.testing.assert_close(resumed.lightning_module.notes, expected.notes)


@pytest.mark.parametrize("state_dict_type", ["full", "sharded"])
def test_resumed_state_can_be_changed_before_the_first_step(state_dict_type):
    launch(2, _edit_on_resume, state_dict_type, limit=60)


class Normed(optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.1)

    def step(self, closure=None):
        closure()
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


def test_an_optimizer_that_looks_across_parameters_works_where_a_rank_has_all():
    launch(2, like_stock, partial(Optimized, Normed), UNSHARDED, limit=60)


@pytest.mark.parametrize("options", [PIPELINE, SHARDED], ids=["pipeline", "sharded"])
def test_an_optimizer_that_looks_across_parameters_is_refused_elsewhere(options):
    launch(2, refused, partial(Optimized, Normed), options, "Normed's update.*sharding_stage=0", limit=60)


class ClipsOnDemand(optim.SGD):
    def step(self, closure=None):
        closure()
        if limit := self.param_groups[0].get("max_norm"):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], limit)
        super().step()


class TurnsClippingOn(Noting):
    def configure_optimizers(self):
        return ClipsOnDemand(self.parameters())

    def on_train_batch_start(self, batch, batch_idx):
        self.trainer.optimizers[0].param_groups[0]["max_norm"] = 0.1 if batch_idx == 2 else None


class StepsTwice(Noting):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure)
        optimizer.step()


@pytest.mark.parametrize(
    ("make", "message"), [(TurnsClippingOn, "depends on the others"), (StepsTwice, "called again with no new batch")]
)
def test_refused_in_mid_run(make, message):
    launch(2, refused, make, SHARDED, message, limit=60)
