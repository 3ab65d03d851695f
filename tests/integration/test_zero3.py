"""Stage 3 trains the weights that plain PyTorch does, holds only a few blocks whole, and lets replicas differ."""

import copy
import os
import sys
import weakref
from datetime import timedelta
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_pp import PipelineShardingStrategy
from lightning_pp.sharding.collectives import Collectives
from lightning_pp.sharding.zero3 import Zero3Reducer
from lightning_pp.tensors.sharded_weight import is_sharded
from tests.utils.cuda_training import Tied, tokens
from tests.utils.harness import launch
from tests.utils.like_stock import Noting, like_stock, refused, train
from tests.utils.models import Residual, Stack, UNet, gpt2, noisy, regression, text
from tests.utils.scripts import run
from tests.utils.training import (
    QUIET,
    Stream,
    assert_same,
    check_parity,
    fit,
    loader,
    make_trainer,
    parity,
    reference,
    weights,
)
from tests.utils.zero3 import ALONE, PIPELINE, ROUTES, Routed

pytestmark = pytest.mark.usefixtures("shared_workers")


class Adapted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = Residual(width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Lora(Stack):
    def __init__(self):
        super().__init__(layer=Adapted)


class Whole(Stack):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters(), lr=0.05)


class Recurrent(Stack):
    def __init__(self):
        super().__init__(depth=1)
        self.rnn, self.conv = nn.GRU(8, 8), nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        return super().forward(self.rnn(self.conv(x.view(-1, 2, 2, 2)).reshape(1, -1, 8))[0][0])


class Compiled(Stack):
    def __init__(self):
        super().__init__(depth=3)
        for layer in self.layers[:2]:
            layer.compile(backend="aot_eager", fullgraph=True)

    def training_step(self, batch, batch_idx):
        return compiled_loss(self(batch[0]), self.head.bias, batch[1])


@torch.compile(backend="eager")
def compiled_loss(output, weight, target):
    return F.mse_loss(output * weight, target)


def clip(parameters):
    nn.utils.clip_grad_norm_(parameters, 0.1)


CASES = {
    "defaults": (2, Stack, regression(), {"pipeline_parallel_size": 1, "sharding_stage": 3, "num_microbatches": 1}, {}),
    "accumulated": (2, Lora, regression(8), {**ALONE, "release_grads": True}, {"accumulate": 2}),
    "clipped": (2, Tied, tokens(), {**ALONE, "offload_optimizer": True}, {"clip": clip, "gradient_clip_val": 0.1}),
    "recomputed": (2, gpt2, text(masked=False), {**ALONE, "num_microbatches": 1, "activation_checkpointing": True}, {}),
    "compiled": (2, Compiled, regression(), {**ALONE, "num_microbatches": 1, "activation_checkpointing": True}, {}),
    "whole tensors": (2, Whole, regression(), {**ALONE, "num_microbatches": 1}, {}),
    "memory formats": (2, Recurrent, regression(), {**ALONE, "num_microbatches": 1}, {}),
    "routes": (2, Routed, ROUTES, {**ALONE, "num_microbatches": 2}, {}),
    "groups": (4, Routed, ROUTES, {**ALONE, "num_microbatches": 1, "sharding_group_size": 2}, {}),
    "pipeline, routes": (4, Routed, ROUTES, {**PIPELINE, "num_microbatches": 2, "schedule": "1f1b"}, {}),
    "pipeline, tied": (4, Tied, tokens(6), {**PIPELINE, "num_microbatches": 2, "schedule": "zero_bubble_v"}, {}),
    "pipeline, skips": (4, UNet, noisy(), {**PIPELINE, "num_microbatches": 1}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_parity(case):
    world, make, batches, options, flags = CASES[case]
    launch(world, parity, make, batches, options, **flags)


def train_a_batch_for_each_rank():
    pl.seed_everything(0, verbose=False)
    model, batches = Lora(), regression(12)
    expected = reference(copy.deepcopy(model), batches, replicas=4)
    trainer = make_trainer({**PIPELINE, "batch_per_rank": True})
    trainer.fit(model, loader(batches, dist.get_rank(), 4))
    assert_same(weights(trainer), expected)


def test_a_batch_for_each_rank():
    launch(4, train_a_batch_for_each_rank)


class Built(Lora):
    """`peak` is the most weights that had their values at one time."""

    def __init__(self):
        pl.LightningModule.__init__(self)
        self.peak = 0

    def configure_model(self):
        if not hasattr(self, "first"):
            self.first, self.head = nn.Linear(8, 32), nn.Linear(32, 2)
            self.layers = nn.ModuleList(Adapted(32) for _ in range(8))


def watch_whole_weights(precision):
    """Of the bytes of weights, the most that were in gathered buffers at one time, and in plain tensors."""
    buffers, gathered, plain, gather = weakref.WeakSet(), [0], [0], Collectives.gather

    def watched(self, bucket, full):
        buffers.add(full.untyped_storage())
        gathered.append(sum(buffer.nbytes() for buffer in buffers))
        return gather(self, bucket, full)

    def broadcast(*args, **kwargs):
        plain.append(sum(p.nbytes for p in model.parameters() if type(p) is nn.Parameter))
        return original(*args, **kwargs)

    saved = []
    pl.seed_everything(0, verbose=False)
    model, original = Built(), dist.broadcast
    with (
        mock.patch.object(Collectives, "gather", watched),
        mock.patch.object(dist, "broadcast", broadcast),
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor),
    ):
        trainer = fit(model, regression(6, rows=3), ALONE, precision=precision)
    total = sum(parameter.nbytes for parameter in model.parameters())
    assert all(map(is_sharded, model.parameters())) and not buffers
    assert max(gathered) < 0.3 * total and max(plain) < 0.2 * total
    assert {is_sharded(tensor) for tensor in saved if sorted(tensor.shape) == [32, 64]} == {True}
    pl.seed_everything(0, verbose=False)
    (expected := Built()).configure_model()
    expected.training_step = torch.autocast("cpu", enabled=precision != "32-true")(expected.training_step)
    assert_same(weights(trainer), reference(expected, regression(6, rows=3), replicas=2))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_model_is_never_whole(precision):
    launch(2, watch_whole_weights, precision)


def watch_whole_gradients(release):
    units, counts, full = weakref.WeakKeyDictionary(), [], Zero3Reducer._full

    def watched(self, bucket):
        units[(found := full(self, bucket)).untyped_storage()] = bucket.unit
        counts.append(len(set(units.values())))
        return found

    with mock.patch.object(Zero3Reducer, "_full", watched):
        fit(Stack(), regression(6), {**ALONE, "release_grads": release})
    return max(counts)


@pytest.mark.parametrize(("release", "most"), [(True, 1), (False, 3)])
def test_few_gradients_are_whole_at_a_time(release, most):
    """The first layer's backward pass does not read its weights."""
    assert max(launch(2, watch_whole_gradients, release)) == most


class Meddling(Noting):
    """Its hooks read and write the weights in the usual ways."""

    def on_fit_start(self):
        self.layers[1].requires_grad_(False)

    def on_train_start(self):
        self.live, self.average = self.state_dict(), [p.detach().clone() for p in self.parameters()]

    def on_train_batch_start(self, batch, batch_idx):
        self.layers[1].requires_grad_(batch_idx > 1)
        backup, self.head.weight.data = self.head.weight.data, self.average[-2]
        self.note(self(torch.ones(1, 8)))
        self.head.weight.data = backup

    def on_before_optimizer_step(self, optimizer):
        self.note((self.first.weight.grad.norm() / self.first.weight.norm()).item())

    def on_train_batch_end(self, *args):
        with torch.no_grad():
            torch._foreach_lerp_(self.average, list(self.parameters()), 0.5)
            self.first.weight.div_(self.first.weight.norm())
            self.layers[0].up.weight.data[3:, 1].clamp_(-0.1, 0.1)
        if self.trainer.is_global_zero:
            assert self.first.weight.norm().item() == pytest.approx(1.0)
        self.note(self.live["first.bias"].tolist(), self.average[2].tolist(), self(torch.ones(1, 8)))


@pytest.mark.parametrize(("world", "options"), [(2, ALONE), (4, {**PIPELINE, "num_microbatches": 1})])
def test_hooks_read_and_write_weights(world, options):
    launch(world, like_stock, Meddling, options)


class Evaluated(Stack):
    def validation_step(self, batch, batch_idx):
        x = self.first(batch[0])
        for _ in range(len(x)):  # As generation does, it runs for longer on some batches.
            x = self.layers[1](self.layers[3](x))
        self.outputs.append(self.head(x))


def evaluate(options):
    pl.seed_everything(0, verbose=False)
    model, size = Evaluated(), options["pipeline_parallel_size"]
    plain, replica = copy.deepcopy(model), dist.get_rank() // size
    sized = loader(regression(4, [1, 3, 2, 2]), replica, 2)
    stream = DataLoader(Stream(regression(3 - 2 * replica, 2)), batch_size=None)
    for batches in (sized, loader(regression(3, [2, 1, 3]), replica, 2), stream):
        model.outputs, plain.outputs = [], []
        make_trainer(options).validate(model, batches, verbose=False)
        for batch in batches:
            plain.validation_step(batch, 0)
        torch.testing.assert_close(model.outputs, plain.outputs)
    assert any(map(is_sharded, model.parameters()))


@pytest.mark.parametrize(("world", "options"), [(2, ALONE), (4, PIPELINE)])
def test_replicas_evaluate_different_amounts(world, options):
    launch(world, evaluate, options)


def use_after_fit():
    trainer = check_parity(gpt2, text(masked=False), {**ALONE, "num_microbatches": 1})
    model, rank = trainer.lightning_module.eval(), dist.get_rank()
    plain, prompt = copy.deepcopy(model.model), {"inputs": torch.tensor([[3, 4 + rank]]), "max_new_tokens": 2 + rank}
    assert not any(map(is_sharded, plain.parameters()))
    assert torch.equal(model.model.generate(**prompt), plain.generate(**prompt))
    if rank == 0:
        torch.save(model.model.state_dict(), "alone.pt")
        assert_same(torch.load("alone.pt"), plain.state_dict())
    with trainer.strategy.full_weights():
        if rank == 0:
            model.model.lm_head.weight.data.fill_(2.0)
    assert is_sharded(weight := model.model.transformer.wte.weight) and weight.mean() == 2.0
    assert model.half().model.lm_head.weight.sum().dtype == torch.float16
    dist.barrier()


def test_use_after_fit():
    launch(2, use_after_fit)


class Resumed(Noting):
    def __init__(self):
        super().__init__()
        self.layers[0].requires_grad_(False)


def move_between_stages(layouts, precision):
    """Each layout resumes the last one's checkpoint for an epoch, and the result is that of one run."""
    flags, path = {"precision": precision, "batches": 2}, None
    expected = train(Resumed, {**layouts[-1], "sharding_stage": 1}, max_epochs=len(layouts), **flags)
    expected.save_checkpoint("expected.ckpt")
    for epochs, options in enumerate(layouts, 1):
        trainer = train(Resumed, options, ckpt_path=path, max_epochs=epochs, **flags)
        trainer.save_checkpoint(path := f"{epochs}.ckpt")
    actual, expected = (torch.load(name, weights_only=False) for name in (path, "expected.ckpt"))
    assert_same(actual["state_dict"], expected["state_dict"])
    torch.testing.assert_close(actual["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])


FOLDER, UNCUT = {"state_dict_type": "sharded"}, {"num_microbatches": 1}
LAYOUTS = {
    2: [ALONE, {**ALONE, "sharding_stage": 2, **FOLDER}, {**ALONE, **FOLDER}, {**ALONE, "sharding_stage": 1}, ALONE],
    4: [{**PIPELINE, **UNCUT, **FOLDER}, {**ALONE, "sharding_group_size": 2, **FOLDER}, {**PIPELINE, **UNCUT}],
}


@pytest.mark.parametrize(("world", "precision"), [(2, "32-true"), (4, "bf16-true")])
def test_checkpoints_move_between_stages(world, precision):
    launch(world, move_between_stages, LAYOUTS[world], precision)


def fit_again():
    """One model goes through several layouts, and keeps its master weights."""
    results = []
    for layouts in (
        [ALONE, {**ALONE, "bucket_cap_mb": 1}, {**ALONE, "sharding_stage": 2}],
        [{**ALONE, "sharding_stage": 1}] * 3,
    ):
        pl.seed_everything(0, verbose=False)
        model = Lora()
        for options in layouts:
            trainer = fit(model, regression(), options, precision="bf16-true")
        trainer.save_checkpoint("again.ckpt")
        results.append(torch.load("again.ckpt", weights_only=False)["state_dict"])
    assert_same(*results)


def test_a_model_is_fitted_again():
    launch(2, fit_again)


def edit_between_runs(options):
    pl.seed_everything(0, verbose=False)
    model, other = Stack(), Stack()
    fit(model, regression(), options)
    if dist.get_rank() == 0:
        model.load_state_dict(other.state_dict())
    trainer = fit(model, regression(), options)
    assert_same(weights(trainer), reference(other, regression(), replicas=2))
    if dist.get_rank() == 0:
        model.head.weight.data.mul_(2)
    trainer.save_checkpoint("edited.ckpt")
    torch.testing.assert_close(torch.load("edited.ckpt")["state_dict"]["head.weight"], 2 * other.head.weight)


@pytest.mark.parametrize(("world", "options"), [(2, ALONE), (4, {**PIPELINE, **UNCUT})])
def test_rank_zero_edits_between_runs(world, options):
    launch(world, edit_between_runs, options)


class Failing(Stack):
    fails = True

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.fails and self.global_rank == 1:
            raise ZeroDivisionError
        return loss


def fit_after_a_failure():
    pl.seed_everything(0, verbose=False)
    plain = copy.deepcopy(model := Failing())
    flags = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, **QUIET}
    first, second = (pl.Trainer(strategy=PipelineShardingStrategy(**ALONE), **flags) for _ in range(2))
    batches = loader(regression(), int(os.environ["RANK"]), 2)
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        first.fit(model, batches)
    model.fails = plain.fails = False
    second.fit(model, batches)
    assert_same(weights(second), reference(plain, regression(), replicas=2))


def test_the_shards_outlive_a_failure():
    launch(2, fit_after_a_failure, init=False, limit=90)


SCRIPT = """
import time

import lightning.pytorch as pl
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_pp import PipelineShardingStrategy

strategy = PipelineShardingStrategy(pipeline_parallel_size=1, sharding_stage=3)
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=1, barebones=True)
trainer.fit(model := BoringModel())
with strategy.full_weights():
    expected = model.layer.weight.detach().clone()
if trainer.is_global_zero:
    time.sleep(2)
    print("equal:", torch.equal(model.layer.weight, expected))
"""


@pytest.mark.slow
def test_a_rank_that_has_ended_still_serves_its_shards(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert "equal: True" in run(sys.executable, "script.py", cwd=tmp_path)


class Gathering(Routed):
    raw = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        dist.all_reduce(torch.ones(1)) if self.raw else self.all_gather(loss.detach())
        return loss


def train_with_collectives():
    for raw, batches in [(False, ROUTES), (True, ROUTES[:2])]:
        pl.seed_everything(0, verbose=False)
        model = Gathering()
        (plain := Routed()).load_state_dict(model.state_dict())
        model.raw = raw
        assert_same(weights(fit(model, batches, ALONE)), reference(plain, batches, replicas=2))


def test_collectives_in_a_step():
    launch(2, train_with_collectives)


def part_ways():
    (model := Gathering()).raw = True
    with mock.patch("lightning_pp.sharding.unsharding.ROLL_CALL", timedelta(seconds=0.2)):
        fit(model, ROUTES, ALONE)


def test_other_routes_before_a_raw_collective_are_refused():
    failures = launch(2, part_ways, may_fail=True, limit=60)
    assert all(failures) and "must use the same blocks before it" in failures[0].message


class Differing(Noting):
    def on_train_batch_end(self, *args):
        self.head.bias.data.fill_(self.global_rank)


class Aliasing(Noting):
    def on_train_start(self):
        self.layers[0].up.weight.data = self.layers[1].up.weight.data


@pytest.mark.parametrize(("make", "message"), [(Differing, "with the same values"), (Aliasing, "share their memory")])
def test_refusals(make, message):
    launch(2, refused, make, ALONE, message)
