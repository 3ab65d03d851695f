"""Manual optimization and several optimizers, against stock Lightning."""

import copy
import functools
import itertools
import re
import tempfile

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_pp import PipelineError
from lightning_pp.strategy.strategy import session_of
from tests.utils import like_ddp, manual
from tests.utils.harness import launch
from tests.utils.manual import Manual, outcome, train
from tests.utils.models import regression
from tests.utils.training import assert_same, from_rank_zero

pytestmark = pytest.mark.usefixtures("shared_workers")

PIPELINE = {"pipeline_parallel_size": 2}
PER_RANK = {"pipeline_parallel_size": 2, "batch_per_rank": True}
SHARDED = {"pipeline_parallel_size": 1, "bucket_cap_mb": 0.001}
STAGES = [{**SHARDED, "sharding_stage": stage} for stage in range(4)]


def name(value):
    return "-".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, dict) else None


@functools.cache
def stock(make, **flags):
    return outcome(train(make, None, **flags))


def like_stock(make, options, **flags):
    trainer = train(make, options, **flags)
    (state, notes), expected = outcome(trainer), stock(make, **flags)
    assert_same(state, expected[0])
    torch.testing.assert_close(notes, expected[1], rtol=1e-5, atol=1e-6)
    assert "lr_scheduler.step()" not in trainer.warnings
    fitting = session_of(trainer.strategy).fitting
    if options["pipeline_parallel_size"] > 1 and make.whole:
        assert re.search(make.whole, fitting.whole) and (dist.get_rank() or fitting.whole in trainer.warnings)
    elif options["pipeline_parallel_size"] > 1:
        assert fitting.whole is None and (options.get("batch_per_rank") or fitting.cutting.most_parts > 1)


@pytest.mark.parametrize("options", [PIPELINE, PER_RANK, STAGES[2]], ids=name)
@pytest.mark.parametrize("make", manual.COMMON + manual.GENERAL)
def test_forms(make, options):
    launch(2, like_stock, make, options, limit=90)


@pytest.mark.parametrize("make", [manual.ChangingWeights, manual.Averaging, manual.ByRows, manual.WritingGroups])
def test_what_could_tell_that_updates_are_put_off(make):
    launch(2, like_stock, make, PIPELINE, limit=90)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        *itertools.product(
            [manual.UsingState, manual.OwnScaler, manual.Clamping, manual.AveragingData], [PIPELINE, PER_RANK]
        ),
        *itertools.product(
            [manual.FusedScaler, manual.Shrinking, manual.Averaging, manual.ChangingWeights], [PER_RANK]
        ),
        (manual.LateUses, PIPELINE),
        (manual.LateUses, PER_RANK),
        (manual.OwnScaler, STAGES[2]),
    ],
    ids=name,
)
def test_state_scalers_and_weights(make, options):
    launch(2, like_stock, make, options, limit=90)


@pytest.mark.parametrize("stage", [0, 1, 3])
@pytest.mark.parametrize("make", [manual.TwoOptimizers, manual.Gan, manual.SeveralPasses])
def test_sharding_stages(make, stage):
    launch(2, like_stock, make, STAGES[stage], limit=90)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (manual.TwoOptimizers, {**PIPELINE, "schedule": "zero_bubble_v", "release_grads": True}),
        (manual.Accumulating, {**PIPELINE, "sharding_stage": 3}),
        (manual.SometimesReading, {**PIPELINE, "sharding_stage": 2, "num_microbatches": 2}),
        (manual.Gan, {**PER_RANK, "sharding_stage": 3}),
        (manual.SeveralPasses, {**PIPELINE, "sharding_stage": 2, "activation_checkpointing": True}),
        (manual.Gan, {"pipeline_parallel_size": 4}),
        (manual.Clamping, {**PER_RANK, "sharding_stage": 3}),
        (manual.UsingState, PER_RANK),
        (manual.OwnScaler, {**PIPELINE, "sharding_stage": 2}),
        (manual.NeverZeroing, {**STAGES[2], "sharding_group_size": 2, "num_microbatches": 2}),
    ],
    ids=name,
)
@pytest.mark.slow
def test_four_ranks(make, options):
    launch(4, like_stock, make, options, limit=90)


@pytest.mark.parametrize("options", [PIPELINE, STAGES[1]], ids=name)
def test_muon_with_adamw(options):
    """In double precision, since Muon rounds to bfloat16, which would magnify the last bit of a gradient."""
    launch(2, like_stock, manual.WithMuon, options, precision="64-true", limit=90)


class Noisy(like_ddp.Noting):
    """With buffers, random draws and validation. Every third step reads a gradient, and so is taken back."""

    def __init__(self):
        super().__init__(depth=2, layer=lambda n: nn.Sequential(nn.Linear(n, n), nn.BatchNorm1d(n), nn.Dropout(0.2)))
        self.automatic_optimization, self.count = False, 0

    def training_step(self, batch, batch_idx):
        self.count += 1
        self.manual_backward(loss := self.loss((batch[0].mul_(2), batch[1])))
        if batch_idx % 3 == 1:
            self.notes.append(self.head.weight.grad.norm().item())
        self.optimizers().step()
        self.optimizers().zero_grad()
        self.log("loss", loss * self.count)

    def validation_step(self, batch, batch_idx):
        self.notes.append(self.loss(batch))


def test_a_batch_for_each_rank_is_like_ddp():
    assert all(launch(2, like_ddp.like_ddp, Noisy, precision="64-true", limit=90))


# Half precision.


class Halves(Manual):
    """Two optimizers. In the second batch only the head's gradient is not finite."""

    overflows = True

    def configure_optimizers(self):
        body = [*self.first.parameters(), *self.layers.parameters()]
        return [torch.optim.SGD(each, lr=0.01, momentum=0.9) for each in (body, self.head.parameters())]

    def step_loss(self, batch, batch_idx):
        loss = F.mse_loss(self(batch[0]).float(), batch[1].float())
        return loss + self.head.bias.float().sum() * (1e9 if batch_idx == 1 and self.overflows else 0.1)

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.step_loss(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


class NoOverflow(Halves):
    overflows = False


class NoticingSkips(Halves):
    def training_step(self, batch, batch_idx):
        before = self.trainer.precision_plugin.scaler.get_scale()
        super().training_step(batch, batch_idx)
        if self.trainer.precision_plugin.scaler.get_scale() < before:
            self.optimizers()[0].param_groups[0]["lr"] /= 2


def small_scale():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256, growth_interval=3))]


def mixed_like_stock(make, options):
    trainers = [train(make, each, plugins=small_scale) for each in (options, None)]
    assert_same(*(outcome(trainer)[0] for trainer in trainers))
    assert trainers[0].strategy.loss_scale == trainers[1].precision_plugin.scaler.get_scale() != 256


@pytest.mark.parametrize(("make", "microbatches"), [(Halves, 1), (NoticingSkips, "auto")])
def test_a_grad_scaler_skips_one_optimizer_as_under_stock_lightning(make, microbatches):
    launch(2, mixed_like_stock, make, {**PIPELINE, "num_microbatches": microbatches}, limit=90)


def with_master_weights(make, dtype, parts):
    """Plain PyTorch: fp32 masters, and a rounded copy that makes the gradients of each part of a batch."""
    pl.seed_everything(0, verbose=False)
    exact = make()
    optimizers, scale = exact.configure_optimizers(), 2.0**16 if dtype is torch.float16 else 1.0
    for index, batch in enumerate(regression(5, 8)):
        rounded = copy.deepcopy(exact).to(dtype)
        for part in zip(*(tensor.to(dtype).chunk(parts) for tensor in batch), strict=True):
            grads = torch.autograd.grad(rounded.step_loss(part, index) * scale / parts, list(rounded.parameters()))
            for master, grad in zip(exact.parameters(), grads, strict=True):
                master.grad = grad.float() / scale + (0 if master.grad is None else master.grad)
        for optimizer in optimizers:
            if all(master.grad.isfinite().all() for master in optimizer.param_groups[0]["params"]):
                optimizer.step()
            else:
                scale /= 2
            optimizer.zero_grad()
    return exact.state_dict(), scale


def true_half(make, precision, options):
    trainer = train(make, options, precision=precision)
    expected, scale = with_master_weights(make, {"16-true": torch.float16, "bf16-true": torch.bfloat16}[precision], 2)
    path = from_rank_zero(lambda: tempfile.mkdtemp(dir=".")) + "/masters.ckpt"
    trainer.save_checkpoint(path)
    assert_same(dict(torch.load(path)["state_dict"]), expected)
    assert trainer.strategy.loss_scale == scale


@pytest.mark.parametrize(
    ("make", "precision", "options"),
    [
        (Halves, "16-true", {**PIPELINE, "num_microbatches": 2, "schedule": "1f1b"}),
        (NoOverflow, "bf16-true", STAGES[2]),
        (NoOverflow, "bf16-true", STAGES[3]),
    ],
    ids=name,
)
def test_master_weights_and_loss_scale(make, precision, options):
    launch(2, true_half, make, precision, options, limit=90)


# Checkpoints.


def resume(make, first, second):
    path = from_rank_zero(lambda: tempfile.mkdtemp(dir=".")) + "/last.ckpt"
    trainer = train(make, first)
    trainer.save_checkpoint(path)
    dist.barrier()
    assert_same(outcome(train(make, second, ckpt_path=path, max_epochs=2))[0], stock(make, max_epochs=2)[0])


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (manual.TwoOptimizers, STAGES[1], None),
        (manual.TwoOptimizers, {**PIPELINE, "state_dict_type": "sharded"}, STAGES[3]),
        (manual.Gan, {**STAGES[2], "state_dict_type": "sharded"}, PER_RANK),
    ],
    ids=name,
)
def test_a_resumed_run_is_the_uninterrupted_one(make, first, second):
    launch(2, resume, make, first, second, limit=90)


# Refusals.


def train_with(step, options):
    def training_step(self, batch, batch_idx):
        step(self, self.optimizers(), self.loss(batch))

    train(type("Refused", (Manual,), {"training_step": training_step}), options)


def refused(step, options, message):
    with pytest.raises(PipelineError, match=message):
        train_with(step, options)


def keeps_the_graph(self, optimizer, loss):
    self.manual_backward(loss, create_graph=True)


def never_zeroes(self, optimizer, loss):
    self.manual_backward(loss)
    optimizer.step()


def steps_in_backward(self, optimizer, loss):
    loss.register_hook(lambda _: optimizer.optimizer.step())
    self.manual_backward(loss)


def updates_by_hand(self, optimizer, loss):
    self.manual_backward(loss)
    self.head.weight.data.add_(self.head.weight.grad, alpha=-0.1)


def skips_on_one_replica(self, optimizer, loss):
    self.manual_backward(loss)
    if self.global_rank == 0:
        optimizer.step()


def replaces_state(self, optimizer, loss):
    never_zeroes(self, optimizer, loss)
    optimizer.state[self.head.bias]["momentum_buffer"] = loss.detach().repeat(2)
    optimizer.step()


def counts_in_state(self, optimizer, loss):
    never_zeroes(self, optimizer, loss)
    optimizer.state[self.head.bias]["count"] = optimizer.state[self.head.bias].get("count", 0) + 1


def halves_state_through_a_view(self, optimizer, loss):
    never_zeroes(self, optimizer, loss)
    optimizer.state[self.head.weight]["momentum_buffer"][0].mul_(0.5)


def adds_the_loss_to_a_weight(self, optimizer, loss):
    never_zeroes(self, optimizer, loss)
    self.head.bias.data.add_(loss.item())


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (keeps_the_graph, SHARDED, "create_graph"),
        (never_zeroes, {**SHARDED, "release_grads": True}, "has been freed after its update"),
        (steps_in_backward, SHARDED, "during a backward pass"),
        (skips_on_one_replica, SHARDED, "must make the same backward passes and updates"),
        (skips_on_one_replica, {**SHARDED, "num_microbatches": 2}, "must make the same backward passes and updates"),
        (updates_by_hand, PIPELINE, "writes a gradient or optimizer state into a tensor that one pipeline rank has"),
        (replaces_state, PIPELINE, "puts a tensor that it has computed into `optimizer.state`"),
        (counts_in_state, PER_RANK, "replaces a value in `optimizer.state`"),
        (halves_state_through_a_view, PER_RANK, "once for each"),
    ],
    ids=name,
)
def test_refusals(step, options, message):
    launch(2, refused, step, options, message, limit=90)


HELD = {}


class HoldingState(Manual):
    """It reads the state after the first update, and again after a hook has, so that no rank needs another for it."""

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)
        HELD["table"] = optimizer.state
        return optimizer

    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.use(batch_idx)

    def use(self, batch_idx):
        if batch_idx in (0, 3):
            self.log("count", float(HELD["table"].get(self.head.bias, {}).get("step", 0)))

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        HELD["entry"] = HELD["table"][self.head.bias]
        self.notes.append(float(HELD["entry"].get("step", 0)))


class HoldingEntry(HoldingState):
    def use(self, batch_idx):
        if batch_idx == 2:
            self.log("count", float(HELD["entry"]["step"]))


class ClearingHeldState(HoldingState):
    def use(self, batch_idx):
        if batch_idx == 2:
            HELD["table"].clear()


@pytest.mark.parametrize("make", [HoldingState, HoldingEntry, ClearingHeldState])
def test_state_that_is_held_elsewhere(make):
    launch(2, like_stock, make, PIPELINE, limit=90)


class HoldingEarlyEntry(Manual):
    def on_train_start(self):
        self.moments = self.optimizers().state[self.head.bias]


def holds_early_entry():
    with pytest.raises(PipelineError, match="kept from before the first step"):
        train(HoldingEarlyEntry, PIPELINE)


def test_an_entry_from_before_the_first_step_is_refused():
    launch(2, holds_early_entry, limit=90)


def hooks_a_weight(self, optimizer, loss):
    self.head.weight.register_hook(torch.tanh)
    never_zeroes(self, optimizer, loss)


def test_a_hook_that_each_ranks_step_would_register_is_refused():
    failures = launch(2, train_with, hooks_a_weight, PER_RANK, may_fail=True, limit=90)
    assert all("a gradient hook, once for each" in failure.message for failure in failures)


def test_ranks_that_change_a_weight_differently_are_refused():
    failures = launch(2, train_with, adds_the_loss_to_a_weight, PER_RANK, may_fail=True, limit=90)
    assert all("change `self.head.bias` (Linear) differently" in failure.message for failure in failures)
