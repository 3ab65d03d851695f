"""Hooks and calls of the Trainer that are written for DDP, where every rank has the whole model."""

import copy
import time
import warnings
from datetime import timedelta
from itertools import chain
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import BasePredictionWriter, LambdaCallback
from lightning.pytorch.utilities.model_summary import summarize
from torch import nn
from torch.utils.data import DataLoader

from lightning_pp import CheckpointError, PipelineError, UnsupportedError
from lightning_pp.distributed import context
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.stock import assert_like_stock, rows
from tests.utils.training import Stream, assert_same, fit, loader, make_trainer, reference, weights

pytestmark = pytest.mark.usefixtures("shared_workers")

TWO = {"pipeline_parallel_size": 2}


class Evaluated(Stack):
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__(depth=2)
        self.layers[1].up.weight = self.layers[0].up.weight
        self.register_buffer("offset", torch.randn(2))

    def forward(self, x):
        return super().forward(x) + self.offset

    def test_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        return self(batch)


# Weights that rank 0 alone changes between two runs.


def load(model):
    model.load_state_dict(Evaluated(seed=1).state_dict())


def assign(model):
    for parameter, other in zip(model.parameters(), Evaluated(seed=2).parameters(), strict=True):
        parameter.data = other.data


def edit(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5)
        parameter.data[0] += 0.1


def initialise(model):
    torch.manual_seed(3)
    for layer in (model.first, model.head):
        layer.reset_parameters()
        nn.init.orthogonal_(layer.weight)


def change_between_runs(size):
    batches, model = regression(2), Evaluated()
    trainer = fit(model, batches, {"pipeline_parallel_size": size})
    plain = Evaluated()
    plain.load_state_dict(weights(trainer))
    for change, ranks in [(load, [0]), (assign, [0]), (edit, [0]), (edit, range(4)), (initialise, [0])]:
        change(plain)
        if trainer.global_rank in ranks:
            change(model)
        (result,) = trainer.test(model, loader(batches[:1]), verbose=False)
        assert result["loss"] == pytest.approx(plain.training_step(batches[0], 0).item(), rel=1e-5), change
    with trainer.strategy.full_weights():
        if trainer.is_global_zero:
            load(model)
    load(plain)
    trainer = fit(model, batches, {"pipeline_parallel_size": size})
    assert_same(weights(trainer), reference(plain, batches, replicas=dist.get_world_size() // size))


@pytest.mark.parametrize(("ranks", "size"), [(2, 1), (2, 2), (4, 2)])
def test_the_next_run_has_rank_zeros_weights(ranks, size):
    launch(ranks, change_between_runs, size)


def use_after_loading():
    model, other, x = Evaluated(), Evaluated(seed=1), torch.ones(2, 8)
    trainer = fit(model, regression(1), TWO)
    if trainer.is_global_zero:
        load(model)
    torch.testing.assert_close(model(x), other(x))
    edit(other)
    if trainer.is_global_zero:
        edit(model)
    trainer.save_checkpoint("edited.ckpt")
    assert_same(torch.load("edited.ckpt")["state_dict"], other.state_dict())
    if trainer.is_global_zero:
        model.head.bias.data.copy_(model.head.weight.data[:, 0])
    with pytest.raises(UnsupportedError, match=r"Rank 0 alone has computed `head\.bias`"):
        weights(trainer)


def test_calls_and_checkpoints_between_runs_have_them_too():
    launch(2, use_after_loading)


# Random numbers.


class Reinitialised(Stack):
    def on_train_start(self):
        initialisers = [nn.init.xavier_normal_, nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.kaiming_uniform_]
        for layer, initialiser in zip(self.layers, initialisers, strict=True):
            initialiser(layer.up.weight)
            layer.down.reset_parameters()

    def training_step(self, batch, batch_idx):
        return super().training_step((F.dropout(batch[0]), batch[1]), batch_idx)

    def on_train_batch_end(self, *_):
        for parameter in self.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.01)


def draw_in_hooks(size):
    def train(**flags):
        pl.seed_everything(0, verbose=False)
        trainer, model = make_trainer(**flags), Reinitialised()
        trainer.fit(model, loader(regression(3)))
        return trainer

    expected = train(strategy="ddp").lightning_module.state_dict(), torch.rand(1)
    trainer = train(options={"pipeline_parallel_size": size, "num_microbatches": 1})
    assert_same(weights(trainer), expected[0])
    assert torch.rand(1) == expected[1]


@pytest.mark.parametrize("size", [1, 2])
def test_hooks_draw_the_numbers_that_they_draw_under_ddp(size):
    launch(2, draw_in_hooks, size)


def draws_after_a_step(seed):
    torch.manual_seed(seed * dist.get_rank())
    model, drawn = Reinitialised(), []
    model.on_train_end = lambda: drawn.append(torch.rand(1).item())
    fit(model, regression(2), {**TWO, "num_microbatches": 1})
    return drawn[0]


@pytest.mark.parametrize(("seed", "different"), [(0, 1), (1, 4)])
def test_replicas_draw_alike_in_hooks_if_they_were_seeded_alike(seed, different):
    assert len(set(launch(4, draws_after_a_step, seed))) == different


# Logs, predictions and the summary.


class LoggingGradients(Stack):
    def on_fit_start(self):
        for index in (0, 3):
            self.layers[index].register_full_backward_hook(
                lambda module, inputs, outputs, index=index: self.log(f"norm {index}", outputs[0].norm())
            )

    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        output.register_hook(lambda gradient: self.log("peak", gradient.max(), reduce_fx=torch.max, on_epoch=True))
        return F.mse_loss(output, batch[1])

    def on_train_end(self):
        self.notes.append(dict(self.trainer.callback_metrics))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_backward_hooks_log(accumulate):
    (logged,) = assert_like_stock(LoggingGradients, rows, max_epochs=1, accumulate_grad_batches=accumulate)
    assert {"norm 0", "norm 3", "peak_epoch"} <= set(logged)


class Writer(BasePredictionWriter):
    def __init__(self, gathers):
        super().__init__("batch_and_epoch")
        self.gathers, self.by_batch, self.by_epoch = gathers, [], []

    def write_on_batch_end(self, trainer, module, prediction, indices, *_):
        if self.gathers:
            trainer.strategy.barrier()
        self.by_batch += zip(indices, prediction.tolist(), strict=True)

    def write_on_epoch_end(self, trainer, module, predictions, indices):
        self.by_epoch = list(zip(chain(*indices[0]), torch.cat(predictions).tolist(), strict=True))
        if self.gathers:
            dist.all_gather_object(parts := [None] * trainer.world_size, self.by_epoch)
            self.by_epoch = list(chain(*parts)) if trainer.is_global_zero else []


def write_predictions(gathers):
    writer = Writer(gathers)
    make_trainer(TWO, callbacks=[writer]).predict(Evaluated(), DataLoader(regression(1)[0][0], batch_size=2))
    return writer.by_batch, writer.by_epoch


@pytest.mark.parametrize(("ranks", "gathers"), [(2, False), (4, False), (4, True)])
def test_a_prediction_writer_writes_each_row_once(ranks, gathers):
    expected = Evaluated()(regression(1)[0][0])
    for written in zip(*launch(ranks, write_predictions, gathers), strict=True):
        indices, values = zip(*sorted(chain(*written)), strict=True)
        assert indices == tuple(range(8))
        torch.testing.assert_close(torch.tensor(values), expected)


class Summarised(Stack):
    def on_train_start(self):
        self.example_input_array = torch.zeros(3, 8)
        summary = summarize(self, max_depth=-1)
        self.notes += [summary.total_flops, {name: sum(ops.values()) for name, ops in summary.flop_counts.items()}]


def test_the_summary_has_flops():
    assert assert_like_stock(Summarised, rows, max_epochs=1)[1]["head"] == 2 * 3 * 8 * 2


# Files.


def resume_from_bad_files():
    if dist.get_rank() == 0:
        torch.save(Evaluated().state_dict(), "bare.pt")
    dist.barrier()
    for path, kind, message in [("missing.ckpt", FileNotFoundError, "missing"), ("bare.pt", CheckpointError, "bare s")]:
        with pytest.raises(kind, match=message) as caught:
            make_trainer(TWO).fit(Evaluated(), loader(regression(1)), ckpt_path=path)
        assert isinstance(caught.value, CheckpointError)


def test_a_missing_checkpoint_and_a_bare_state_dict():
    launch(2, resume_from_bad_files)


def save_without_a_run():
    model, divided = Evaluated(), Evaluated(seed=1)
    trained = weights(fit(divided, regression(1), TWO))
    for each, expected in [(model, model.state_dict()), (divided, trained)]:
        trainer = make_trainer(TWO)
        trainer.strategy.connect(each)
        trainer.save_checkpoint("model.ckpt")
        assert_same(torch.load("model.ckpt")["state_dict"], expected)
        dist.barrier()
    (path := Path(f"{dist.get_rank()}.pt")).write_text("earlier")
    with pytest.raises(PipelineError, match="Saving needs the value"):
        torch.save(divided.state_dict(), path)
    assert path.read_text() == "earlier"


def test_saving_without_a_run_and_a_failed_save_that_keeps_the_file():
    launch(2, save_without_a_run)


def save_slowly():
    def save(trainer, module):
        with trainer.strategy.full_weights():
            if trainer.is_global_zero:
                time.sleep(1)
                saved.append(copy.deepcopy(module.state_dict()))
        saved.append(weights(trainer))

    saved = []
    with mock.patch.object(context, "_ROLL_CALL", timedelta(seconds=0.1)):
        fit(Evaluated(), regression(1), TWO, callbacks=[LambdaCallback(on_train_epoch_end=save)])
    assert_same(saved[0], saved[-1])


def test_a_slow_save_on_rank_zero_is_waited_for():
    launch(2, save_slowly)


# Warnings and refusals.


def train_on_a_stream(seed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer(TWO).fit(Evaluated(), DataLoader(Stream(regression(seed=seed * dist.get_rank())), batch_size=None))
    return sum("data is dropped" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(("seed", "count"), [(0, 0), (1, 1)])
def test_a_stream_that_differs_between_stages_gets_a_warning(seed, count):
    assert sum(launch(2, train_on_a_stream, seed)) == count


class Sharded(Stack):
    def __init__(self, how):
        super().__init__(depth=1)
        self.how = how

    def configure_model(self):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        mesh, self.head = init_device_mesh("cpu", (2,)), nn.Linear(8, 512)
        if self.how == "fully_shard":
            fully_shard(self.head, mesh=mesh)
        else:
            parallelize_module(self.head, mesh, ColwiseParallel())


def fit_dtensors(size):
    for how in ("fully_shard", "parallelize_module"):
        with pytest.raises(UnsupportedError, match=r"`head\.weight` is a DTensor.*ModelParallelStrategy"):
            fit(model := Sharded(how), regression(2), {"pipeline_parallel_size": size})
        assert model.device_mesh is None


@pytest.mark.parametrize("size", [1, 2])
def test_dtensor_parameters_are_refused(size):
    launch(2, fit_dtensors, size)
