"""What an optimizer needs is found by its behaviour, and finding it leaves no trace."""

import functools
import random
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim

from lightning_pp.errors import UnsupportedError
from lightning_pp.sharding.config import ShardingConfig, is_elementwise
from lightning_pp.sharding.probe import Needs, find_needs
from lightning_pp.sharding.refusals import retrials_of
from lightning_pp.tensors.placeholder import drop, is_placeholder

CPU = torch.device("cpu")


class Ruled(optim.Optimizer):
    """Momentum, with a step size that is `rule(optimizer, parameter, those with gradients)`."""

    def __init__(self, parameters, rule):
        super().__init__(parameters, {"lr": 0.0})
        self.rule, self.calls = rule, []

    @torch.no_grad()
    def step(self, closure=None):
        self.calls.append(1)
        group = self.param_groups[0]
        trained = [parameter for parameter in group["params"] if parameter.grad is not None]
        for parameter, rate in [(parameter, self.rule(self, parameter, trained)) for parameter in trained]:
            if rate:
                velocity = self.state[parameter].setdefault("velocity", torch.zeros_like(parameter))
                parameter -= velocity.mul_(0.9).add_(parameter.grad) * rate * group["lr"]


def total(tensors):
    return float(torch.stack([tensor.norm() for tensor in tensors]).norm())


def position(optimizer, parameter, trained):
    return 1 + list(map(id, optimizer.param_groups[0]["params"])).index(id(parameter))


RULES = {
    "its own norm": (lambda _, p, trained: 1 / float(p.grad.norm()), Needs.ITSELF),
    "its calls": (lambda optimizer, p, trained: 1 / len(optimizer.calls), Needs.ITSELF),
    "its position": (position, Needs.ITS_POSITION),
    "noise": (lambda *_: float(torch.rand(())), Needs.ALL_DRAWS),
    "large gradients": (lambda _, p, trained: min(1, 100 / total(q.grad for q in trained)), Needs.ALL_PARAMETERS),
    "NaN": (lambda _, p, trained: not any(q.grad.isnan().any() for q in trained), Needs.ALL_PARAMETERS),
    "infinity": (lambda _, p, trained: not any(q.grad.isinf().any() for q in trained), Needs.ALL_PARAMETERS),
    "all weights": (lambda optimizer, *_: total(optimizer.param_groups[0]["params"]), Needs.ALL_PARAMETERS),
    "full sizes": (lambda _, p, trained: float(p.flatten()[90]), Needs.UNKNOWN),
}


@pytest.mark.parametrize("name", RULES)
def test_needs(name):
    rule, expected = RULES[name]
    model = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100))
    drop(model[1].weight, "absent")
    weight, optimizer = model[0].weight.detach().clone(), Ruled(model.parameters(), rule)
    generators = torch.get_rng_state().tolist(), random.getstate()
    assert find_needs(optimizer, CPU) is expected
    assert torch.equal(model[0].weight, weight)
    assert is_placeholder(model[1].weight)
    assert (model[1].weight.shape, model[1].weight.label) == ((100, 100), "absent")
    assert (optimizer.calls, optimizer.state, optimizer.param_groups[0]["lr"]) == ([], {}, 0)
    assert (torch.get_rng_state().tolist(), random.getstate()) == generators


def test_a_step_that_is_wrapped_on_the_instance_is_tried():
    model = nn.Linear(8, 8)
    optimizer = optim.Adagrad(model.parameters())
    step = optimizer.step

    @functools.wraps(step)
    def clipping(closure=None):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step()

    optimizer.step = clipping
    assert not is_elementwise(optimizer)
    assert find_needs(optimizer, CPU) is Needs.ALL_PARAMETERS
    assert not optimizer.state[model.weight]["sum"].any()


class Late(optim.Adam):
    def __init__(self, parameters, is_due):
        super().__init__(parameters)
        self.is_due, self.count = is_due, 0

    def step(self, closure=None):
        self.count += 1
        trained = [parameter for parameter in self.param_groups[0]["params"] if parameter.grad is not None]
        if self.is_due(self, self.state[trained[0]]):
            nn.utils.clip_grad_norm_(trained, 1.0)
        super().step()


LATE = {
    "after a warm-up": (lambda optimizer, state: optimizer.count > 100, Needs.ALL_PARAMETERS),
    "by its state": (lambda optimizer, state: state.get("step", 0) > 5000, Needs.ALL_PARAMETERS),
    "now and then": (lambda optimizer, state: optimizer.count % 1000 == 0, Needs.ALL_PARAMETERS),
    "never": (lambda optimizer, state: False, Needs.ITSELF),
}


@pytest.mark.parametrize("name", LATE)
def test_a_coupling_that_begins_late(name):
    is_due, expected = LATE[name]
    assert find_needs(Late(nn.Linear(8, 8).parameters(), is_due), CPU) is expected


class Averaging(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.pairs = [(parameter.detach().clone(), parameter) for parameter in self.param_groups[0]["params"]]

    def step(self, closure=None):
        super().step()
        for average, parameter in self.pairs:
            average.lerp_(parameter.detach(), 0.5)


@pytest.mark.parametrize(("sharded", "expected"), [(False, Needs.ITSELF), (True, Needs.ALL_WEIGHTS)])
def test_an_average_of_all_weights(sharded, expected):
    assert find_needs(Averaging(nn.Linear(8, 8).parameters()), CPU, sharded=sharded) is expected


def test_state_that_the_trial_cannot_put_back():
    parameters, outside = list(nn.Linear(8, 8).parameters()), []
    counting = Ruled(parameters, lambda *_: outside.append(1) or len(outside))
    assert find_needs(counting, CPU) is Needs.OUTSIDE_STATE
    scheduled = Ruled(parameters, lambda optimizer, *_: next(optimizer.rates))
    scheduled.rates = (rate for rate in range(1, 1000))
    assert find_needs(scheduled, CPU) is Needs.UNKNOWN
    assert next(scheduled.rates) == 1


class Keeping(optim.SGD):
    """After its update, it calls `keep(optimizer, its parameters)`."""

    def __init__(self, parameters, keep):
        super().__init__(parameters)
        self.keep, self.norms = keep, {}

    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        self.keep(self, self.param_groups[0]["params"])


def gradients(parameters):
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


KEPT = {
    "a norm": (lambda self, ps: setattr(self, "norm", total(gradients(ps))), Needs.ALL_STATISTICS),
    "in a group": (lambda self, ps: self.param_groups[0].update(n=len(gradients(ps))), Needs.ALL_STATISTICS),
    "a history": (lambda self, ps: self.norms.update({len(self.norms): total(gradients(ps))}), Needs.ALL_STATISTICS),
    "each one's norm": (lambda self, ps: self.norms.update({id(p): total([p]) for p in ps}), Needs.ITSELF),
    "the time": (lambda self, ps: setattr(self, "nanoseconds", time.perf_counter_ns() % 10**5), Needs.ITSELF),
    "decay of frozen ones": (lambda self, ps: [p.mul_(0.99) for p in ps], Needs.FROZEN_PARAMETERS),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_it_does_beside_its_update(name):
    keep, expected = KEPT[name]
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[0].bias.requires_grad_(False)
    assert find_needs(Keeping(model.parameters(), keep), CPU) is expected


def clip_by(limit):
    return lambda self, parameters: nn.utils.clip_grad_norm_(parameters, limit(self)) if limit(self) else None


class Clipping(Keeping):
    def step(self, closure=None):
        self.keep(self, self.param_groups[0]["params"])
        optim.SGD.step(self)


CLOCK = {"now": 0}
CLOCKS = {
    "from some step on": (lambda _: CLOCK["now"] >= 7, 7),
    "at one step": (lambda _: CLOCK["now"] == 7, 7),
    "the learning rate": (lambda self: self.param_groups[0]["lr"] < 0.001 / 6.5, 7),
    "a limit that is set": (lambda self: self.limit, 7),
    "a limit that it looks up": (lambda _: 1.0 if CLOCK["now"] >= 7 else 1e30, 64),
}


@pytest.mark.parametrize("name", CLOCKS)
def test_a_coupling_by_another_clock(name):
    limit, expected = CLOCKS[name]
    optimizer = Clipping(parameters := list(nn.Linear(8, 8).parameters()), clip_by(limit))
    optimizer.limit, CLOCK["now"] = 1e30, 0
    mesh = SimpleNamespace(pipeline_size=2, shard_count=1, device=CPU)
    retrials = retrials_of(optimizer, ShardingConfig(), mesh)
    with pytest.raises(UnsupportedError, match="depends on the others"):
        for CLOCK["now"] in range(1, 100):
            optimizer.limit = 1.0 if CLOCK["now"] >= 7 and name == "a limit that is set" else 1e30
            optimizer.param_groups[0]["lr"] = 0.001 / CLOCK["now"]
            for parameter in parameters:
                parameter.grad = torch.ones_like(parameter)
            with retrials.around_update():
                optimizer.step()
    assert CLOCK["now"] == expected


class SharpnessAware(optim.SGD):
    def step(self, closure=None):
        closure()
        closure()
        super().step()


def test_a_second_pass_is_refused():
    with pytest.raises(UnsupportedError, match="evaluates the loss again"):
        find_needs(SharpnessAware(nn.Linear(2, 2).parameters()), CPU)
