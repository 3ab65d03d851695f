"""`.grad` gives DDP's answers in every hook in which DDP has gradients."""

from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import Precision
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.utils.harness import launch
from tests.utils.like_ddp import like_ddp
from tests.utils.like_stock import PIPELINE, SHARDED, UNSHARDED, Noting, like_stock, refused, train
from tests.utils.models import Stack

pytestmark = pytest.mark.usefixtures("shared_workers")


class Watching(Noting):
    def look(self, *_):
        grads = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        self.note(len(grads), sum(grad.norm() ** 2 for grad in grads))
        self.note(any(grad.isnan().any() for grad in grads), all(torch.isfinite(grad).all() for grad in grads))

    on_train_batch_start = on_before_zero_grad = on_before_backward = on_after_backward = look
    on_before_optimizer_step = on_train_batch_end = on_train_epoch_end = look


class Clipping(Noting):
    def on_after_backward(self):
        clip_grad_value_(self.parameters(), 0.1)
        self.note(clip_grad_norm_(self.parameters(), 0.3))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.note(clip_grad_norm_(self.parameters(), 0.2))
        if batch_idx == 2:
            self.first.zero_grad()


class Computing(Noting):
    """Reads and writes that need whole tensors. It keeps a gradient for the next step, too."""

    def on_before_optimizer_step(self, optimizer):
        first, head = self.first.weight, self.head.weight
        self.note(first.grad.abs().max(), head.grad.mean(0), getattr(self, "kept", 0))
        first.grad[:2] = 0
        first.grad.add_(first, alpha=0.1)
        head.grad = head.grad.sign() * 0.01
        self.head.bias.grad.data[0].mul_(3)
        self.note(clip_grad_norm_(self.parameters(), 0.3))
        self.kept = self.first.bias.grad if self.trainer.strategy.world_size == 1 else self.first.bias.grad.clone()


class SkipsNaN(Noting):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (torch.nan if batch_idx == 1 else 1)

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        self.note(self.first.weight.grad.isnan().sum(), self.head.bias.grad.isinf().any())
        if clip_grad_norm_(self.parameters(), 0.3).isfinite():
            optimizer.step()


class Saliency(Noting):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self(x := batch[0].clone().requires_grad_()).sum().backward()
        self.note(x.grad)


def test_a_hooks_own_backward_pass():
    launch(2, like_stock, Saliency, SHARDED, {**SHARDED, "release_grads": True}, limit=60)
    launch(2, like_stock, Saliency, SHARDED, accumulate_grad_batches=2, limit=60)


@pytest.mark.parametrize("make", [Watching, Clipping, Computing, SkipsNaN])
def test_hooks_get_what_ddp_gives(make):
    launch(
        2,
        like_stock,
        make,
        PIPELINE,
        SHARDED,
        {**UNSHARDED, "sharding_layout": "flat"},
        accumulate_grad_batches=2,
        limit=60,
    )


class AfterTheUpdate(Noting):
    on_train_batch_end = Watching.look


class OnRankZero(Noting):
    def on_train_batch_end(self, *_):
        if self.trainer.is_global_zero:
            self.note(self.head.weight.grad.norm(), self.head.weight.grad.isnan().any())


def _on_rank_zero():
    expected = train(OnRankZero, None).lightning_module.notes
    for options in (PIPELINE, SHARDED):
        trainer = train(OnRankZero, options)
        torch.testing.assert_close(trainer.lightning_module.notes, expected if trainer.is_global_zero else [])


def test_one_rank_alone_can_read_norms():
    launch(2, _on_rank_zero, limit=60)


def test_released_gradients_raise():
    launch(2, refused, AfterTheUpdate, {**SHARDED, "release_grads": True}, "first.weight.*release_grads", limit=60)


class PartlyOptimized(Noting):
    on_before_optimizer_step = Watching.look

    def configure_optimizers(self):
        return torch.optim.SGD(self.layers.parameters())


@pytest.mark.parametrize("options", [PIPELINE, UNSHARDED], ids=["pipeline", "unsharded"])
def test_a_gradient_that_is_not_kept_raises(options):
    launch(2, refused, PartlyOptimized, options, "first.weight.*the optimizer lacks", limit=60)


class NeverZeroes(Noting):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        pass


def test_gradients_that_are_not_zeroed_are_refused():
    launch(2, refused, NeverZeroes, SHARDED, "optimizer_zero_grad.*accumulate_grad_batches", limit=60)


class Rooted(Precision):
    def pre_backward(self, tensor, module):
        return super().pre_backward(tensor, module).sqrt() * 3


class NotesLosses(Noting):
    def on_before_backward(self, loss):
        self.note(loss)


def rooted():
    return [Rooted()]


def test_a_plugins_own_pre_backward_shapes_the_gradients():
    check = partial(like_stock, plugins=rooted, accumulate_grad_batches=2)
    launch(2, check, NotesLosses, {"pipeline_parallel_size": 2}, SHARDED, limit=60)


class Plain(Noting):
    forward, configure_optimizers = Stack.forward, Stack.configure_optimizers


class ZeroesInTheStep(Plain):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        return super().training_step(batch, batch_idx)


class ReadsInTheStep(Plain):
    def total(self):
        return float(sum(p.grad.data.norm().item() ** 2 for p in self.parameters() if p.grad is not None))

    def training_step(self, batch, batch_idx):
        self.log("total", self.total())
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_):
        self.note(self.trainer.callback_metrics["total"])


class ClipsInTheStep(ReadsInTheStep):
    def training_step(self, batch, batch_idx):
        clip_grad_norm_(self.parameters(), 0.1)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(("make", "accumulate"), [(ZeroesInTheStep, 1), (ReadsInTheStep, 2), (ClipsInTheStep, 1)])
def test_the_step_finds_the_last_batchs_gradients(make, accumulate):
    launch(2, like_stock, make, {"pipeline_parallel_size": 2}, SHARDED, accumulate_grad_batches=accumulate, limit=60)


class Adversarial(Plain):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        super().training_step((x := batch[0].clone().requires_grad_(), batch[1]), batch_idx).backward()
        size = self.head.weight.grad.abs().mean()
        return super().training_step((batch[0] + size * x.grad.sign(), batch[1]), batch_idx)


class Indirect(Plain):
    """No name in its step's code tells what the step does."""

    def __init__(self, tricks):
        super().__init__()
        self.tricks = [tricks]

    def training_step(self, batch, batch_idx):
        return self.tricks[0](self, batch, batch_idx)


def perturb(module, batch, batch_idx):
    if batch_idx > 0:
        module.zero_grad()
        Plain.training_step(module, (x := batch[0].clone().requires_grad_(), batch[1]), batch_idx).backward()
        batch = batch[0] + 0.1 * x.grad.sign(), batch[1]
    return Plain.training_step(module, batch, batch_idx)


def scale_by_norm(module, batch, batch_idx, start=0):
    grad = module.head.weight.grad if batch_idx >= start else None
    return Plain.training_step(module, batch, batch_idx) / (1 if grad is None else 1 + grad.norm())


def test_what_a_step_does_with_gradients_is_seen_whatever_its_code_is_called():
    launch(2, like_stock, partial(Indirect, perturb), SHARDED, limit=60)
    launch(2, like_stock, partial(Indirect, scale_by_norm), SHARDED, PIPELINE, limit=60)
    launch(2, refused, partial(Indirect, perturb), SHARDED, "being accumulated", accumulate_grad_batches=2, limit=60)
    late = partial(Indirect, partial(scale_by_norm, start=2))
    launch(2, refused, late, SHARDED, "the first step has read none", limit=60)


def test_a_steps_own_backward_pass_is_not_trained_on():
    launch(2, like_stock, Adversarial, SHARDED, {**SHARDED, "sharding_stage": 2}, limit=60)


def test_a_step_that_zeroes_gradients_with_a_batch_for_each_rank():
    launch(2, like_ddp, ZeroesInTheStep, limit=60)


def test_a_step_that_zeroes_accumulated_gradients_is_refused():
    launch(2, refused, ZeroesInTheStep, SHARDED, "while it is being accumulated", accumulate_grad_batches=2, limit=60)
