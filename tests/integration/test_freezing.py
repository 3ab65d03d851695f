"""Stages that are frozen, and parameters that are unfrozen in mid-run."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.stock import assert_like_stock, rows
from tests.utils.training import parity

pytestmark = pytest.mark.usefixtures("shared_workers")

TWO = {"pipeline_parallel_size": 2}


def frozen(names):
    model = Stack()
    for name in names:
        model.get_submodule(name).requires_grad_(False)
    return model


@pytest.mark.parametrize("names", [("first", "layers.0", "layers.1"), ("layers.2", "layers.3", "head")])
def test_a_stage_that_is_wholly_frozen(names):
    launch(4, parity, partial(frozen, names), regression(), {**TWO, "split_points": ["layers.2"]})


class Finetuned(Stack):
    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05, momentum=0.9)


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.first, module.layers])

    def finetune_function(self, module, epoch, optimizer):
        if epoch:
            self.unfreeze_and_add_param_group([module.layers, module.first][epoch - 1], optimizer, initial_denom_lr=2)


def thawing():
    return [Thawing()]


def test_groups_added_in_mid_run():
    assert_like_stock(Finetuned, rows, callbacks=thawing)
