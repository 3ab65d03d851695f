"""Code that is put into a block just before a step lets its tensors out on every rank."""

import pytest
import torch
from torch import nn

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import assert_same, fit, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


class Noting(nn.Module):
    def __init__(self, notes):
        super().__init__()
        self.notes = notes

    def forward(self, x):
        self.notes.append(x)
        return x


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.after = nn.Linear(width, width), nn.Identity()

    def forward(self, x):
        return x + self.after(self.linear(x)).tanh()


class Penalised(Stack):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(layer=Block)
        self.notes, self.handles = [], []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) + sum(note.square().mean() for note in self.notes)
        self.notes.clear()
        return loss


class Hooking(Penalised):
    def on_train_batch_start(self, batch, batch_idx):
        for layer in self.layers if batch_idx % 2 else ():
            self.handles.append(layer.linear.register_forward_hook(lambda _, __, output: self.notes.append(output)))

    def on_train_batch_end(self, *_):
        while self.handles:
            self.handles.pop().remove()


class HookingAll(Hooking):
    def on_train_batch_start(self, batch, batch_idx):
        def note(module, _, output):
            self.notes.extend([output] if isinstance(module, nn.Identity) else [])

        if batch_idx % 2:
            self.handles.append(nn.modules.module.register_module_forward_hook(note))


class Swapping(Penalised):
    def on_train_batch_start(self, batch, batch_idx):
        for layer in self.layers if batch_idx == 2 else ():
            layer.after = Noting(self.notes)


def train(make, options):
    actual = weights(fit(make(), regression(), {"pipeline_parallel_size": 2, **options}))
    optimizer = (plain := make()).configure_optimizers()
    for index, batch in enumerate(regression()):
        plain.on_train_batch_start(batch, index)
        plain.training_step(batch, index).backward()
        optimizer.step()
        optimizer.zero_grad()
        plain.on_train_batch_end(None, batch, index)
    assert_same(actual, plain.state_dict())


@pytest.mark.parametrize("options", [{}, {"num_microbatches": 1}], ids=["cut", "whole"])
@pytest.mark.parametrize("make", [Hooking, HookingAll, Swapping])
def test_a_penalty_on_inner_tensors_trains_as_in_plain_pytorch(make, options):
    launch(2, train, make, options)
