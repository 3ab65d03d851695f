"""Weights that hooks and callbacks load, edit or average."""

import copy

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn

from tests.utils.models import Residual, Stack, Trained
from tests.utils.stock import Validated, assert_like_stock, rows, with_validation

pytestmark = pytest.mark.usefixtures("shared_workers")


class Teacher(Trained):
    """A frozen copy gives the targets and follows the student, as in BYOL or DINO."""

    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(*(Residual() for _ in range(4)))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            target = self.teacher(batch[0].flip(1))
        return F.mse_loss(self.student(batch[0]), target)

    def on_train_batch_end(self, *_):
        for student, teacher in zip(self.student.parameters(), self.teacher.parameters(), strict=True):
            teacher.data = teacher.data * 0.5 + student.data * 0.5


def test_a_teacher_that_follows_the_student():
    assert_like_stock(Teacher, rows)


class Loading(Stack):
    def on_train_start(self):
        torch.manual_seed(5)
        self.load_state_dict(Stack().state_dict())

    def on_train_batch_end(self, *_):
        self.head.weight.data.clamp_(-0.2, 0.2)


def test_weights_loaded_or_edited_in_a_hook_are_the_ones_trained():
    assert_like_stock(Loading, rows)


class Shadowed(Validated):
    """Latent diffusion's average: shadow buffers, swapped in through `.data` for validation."""

    def __init__(self):
        super().__init__()
        self.shadow = nn.Module()
        for index, parameter in enumerate(list(self.parameters())):
            self.shadow.register_buffer(str(index), parameter.detach().clone())

    def on_train_batch_end(self, *_):
        with torch.no_grad():
            for shadow, parameter in zip(self.shadow.buffers(), self.parameters(), strict=True):
                shadow.sub_(0.3 * (shadow - parameter))

    def on_validation_start(self):
        self.stored = [parameter.clone() for parameter in self.parameters()]
        for shadow, parameter in zip(self.shadow.buffers(), self.parameters(), strict=True):
            parameter.data.copy_(shadow.data)

    def on_validation_end(self):
        for stored, parameter in zip(self.stored, self.parameters(), strict=True):
            parameter.data.copy_(stored.data)


def averaging():
    return [EMAWeightAveraging(decay=0.7)]


def test_an_average_kept_by_the_module():
    assert_like_stock(Shadowed, with_validation)


def test_lightnings_weight_averaging():
    assert_like_stock(Validated, with_validation, callbacks=averaging)
