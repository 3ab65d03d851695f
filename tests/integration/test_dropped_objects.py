"""What the user drops between batches is freed before the next step."""

import weakref

import pytest
import torch

from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, regression
from tests.utils.training import assert_same, fit, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


class Teacher:
    def __init__(self):
        self.scale = torch.full((8,), 0.5)


class Scaled(Residual):
    def forward(self, x):
        return super().forward(x if (scale := self.scale()) is None else x * scale)


class Dropping(Stack):
    """The step refers weakly to the teacher, and the blocks to its tensor."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(layer=Scaled)
        self.helpers = {"teacher": (teacher := Teacher())}
        self.cache = weakref.WeakValueDictionary(teacher=teacher)
        for layer in self.layers:
            layer.scale = weakref.ref(teacher.scale)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 2:
            self.helpers.clear()

    def forward(self, x):
        return super().forward(x * (1 + len(self.cache)))


def train(options):
    actual = weights(fit(Dropping(), regression(), {"pipeline_parallel_size": 2, **options}))
    optimizer = (plain := Dropping()).configure_optimizers()
    for index, batch in enumerate(regression()):
        plain.on_train_batch_start(batch, index)
        plain.training_step(batch, index).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(actual, plain.state_dict())


@pytest.mark.parametrize("options", [{}, {"num_microbatches": 1}], ids=["cut", "whole"])
def test_weak_references_die_as_in_plain_pytorch(options):
    launch(2, train, options)
