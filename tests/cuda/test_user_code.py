"""Ordinary code that behaves otherwise on CUDA than on the host."""

import copy
import ctypes
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fake_cuda.harness import launch_cuda
from tests.utils.cuda_training import build, check_cuda_parity, cuda_parity, fit_on_cuda, plain_weights, to
from tests.utils.models import Residual, Trained, regression
from tests.utils.steps import Step
from tests.utils.training import assert_same, reference, weights

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_workers")]

TWO = {"pipeline_parallel_size": 2}


class Box:
    def __init__(self, value):
        self.value = value


class Unboxing(Residual):
    """Its arguments hold no bare tensor, from which torch could tell whose generator to save."""

    def forward(self, box):
        return F.dropout(super().forward(box.value))


def boxed(self, x, y, _):
    x = self.first(x)
    for layer in self.layers:
        x = layer(Box(x))
    return self.loss(x, y)


def recompute_dropout(size):
    """One rank draws as plain PyTorch does. Several are compared with a run that keeps its activations."""
    make, batches = partial(Step, boxed, layer=Unboxing), regression(2)
    options = {"pipeline_parallel_size": size, "num_microbatches": 2, "schedule": "1f1b"}
    actual = weights(fit_on_cuda(build(make), batches, {**options, "activation_checkpointing": True}))
    expected = plain_weights(make, batches, 2) if size == 1 else weights(fit_on_cuda(build(make), batches, options))
    assert_same(to("cpu", actual), to("cpu", expected), build(make).state_dict())


@pytest.mark.parametrize("size", [1, 2])
def test_recomputation_draws_the_same_dropout_mask(size):
    launch_cuda(size, recompute_dropout, size)


class Recurrent(Trained):
    def __init__(self, kind, flatten):
        super().__init__()
        self.layers = nn.ModuleList(kind(4, 4, batch_first=True) for _ in range(4))
        self.head, self.flatten = nn.Linear(4, 2), flatten

    def training_step(self, batch, batch_idx):
        x = batch[0].view(-1, 2, 4)
        for layer in self.layers:
            if self.flatten:
                layer.flatten_parameters()
            x = x + layer(x)[0]
        return F.mse_loss(self.head(x[:, -1]), batch[1])


@pytest.mark.parametrize("size", [2, 1], ids=["pipeline", "replicas"])
@pytest.mark.parametrize(("kind", "flatten"), [(nn.LSTM, False), (nn.GRU, False), (nn.LSTM, True)])
def test_recurrent_layers_which_cudnn_flattens(kind, flatten, size):
    launch_cuda(2, cuda_parity, partial(Recurrent, kind, flatten), regression(6), {"pipeline_parallel_size": size})


class Scaled(Residual):
    def __init__(self, width):
        super().__init__(width)
        self.scale = torch.linspace(0.5, 1, width)  # Neither a parameter nor a buffer, so `to` does not move it.

    def forward(self, x):
        return super().forward(x) * self.scale


class BuiltLate(Trained):
    def configure_model(self):
        self.net = nn.Sequential(*(Scaled(8) for _ in range(4)), nn.Linear(8, 2))
        self.shift = torch.ones(2)
        for index, parameter in enumerate(self.parameters()):  # Random values would depend on the device.
            parameter.data.copy_(torch.arange(parameter.numel()).add(index).sin().view_as(parameter) / 2)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]) + self.shift, batch[1])


def built_as_by_lightning():
    with torch.device("cuda"):
        (model := BuiltLate()).configure_model()
    return model


def build_late(size):
    trainer = fit_on_cuda(BuiltLate(), batches := regression(), {"pipeline_parallel_size": size})
    expected = plain_weights(built_as_by_lightning, batches, 1, 2 // size)
    assert_same(to("cpu", weights(trainer)), expected, to("cpu", built_as_by_lightning().state_dict()))


@pytest.mark.parametrize("size", [2, 1], ids=["pipeline", "replicas"])
def test_a_plain_tensor_made_in_configure_model_is_on_the_device(size):
    launch_cuda(2, build_late, size)


def with_a_default_device():
    def step(self, x, y, _):
        return F.mse_loss(self(x + torch.ones(8)) * torch.arange(1, 3), y)

    make, batches = partial(Step, step), regression()
    torch.set_default_device("cuda")
    try:
        torch.manual_seed(0)
        initial = to("cpu", copy.deepcopy((model := make()).state_dict()))
        expected = to("cpu", reference(copy.deepcopy(model), to("cuda", batches)))
        actual = to("cpu", weights(fit_on_cuda(model, batches, TWO)))
    finally:
        torch.set_default_device(None)
    assert_same(actual, expected, initial)


def test_the_default_device_reaches_the_step():
    launch_cuda(2, with_a_default_device)


SPELLINGS = {
    "get_device": lambda x: torch.ones(8, device=x.get_device()),
    "cuda(index)": lambda x: torch.ones(8).cuda(x.device.index),
    "current_device": lambda x: torch.ones(8).to(torch.cuda.current_device()),
    "a string": lambda x: torch.ones(8, device=f"cuda:{torch.cuda.current_device()}"),
    "no index": lambda x: torch.ones(8).cuda(),
}


def name_the_device(spelling):
    def step(self, x, y, _):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x + SPELLINGS[spelling](x))
        return self.loss(x, y)

    check_cuda_parity(partial(Step, step), regression(2), TWO)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_rank_may_name_its_own_device(spelling):
    launch_cuda(2, name_the_device, spelling)


def take_an_address():
    def step(self, x, y, _):
        x = self.first(x)
        ctypes.c_void_p(x.data_ptr())  # As for a raw kernel.
        return self.loss(self.through(x), y)

    fit_on_cuda(Step(step), regression(2), {**TWO, "num_microbatches": 2})


def test_the_address_of_another_ranks_tensor_is_refused():
    for failure in launch_cuda(2, take_an_address, may_fail=True):
        assert failure and "raw pointers" in failure.message


def late_skip(self, x, y, batch_idx):
    """The first step does not show that the last stage needs `early`, so it has to ask for it."""
    early = self.first(x)
    return self.loss(self.through(early * 2) + (early.detach() if batch_idx == 1 else 0), y)


def test_a_stage_fetches_a_tensor_that_was_not_sent():
    launch_cuda(2, cuda_parity, partial(Step, late_skip), regression(3), {**TWO, "num_microbatches": 4})
