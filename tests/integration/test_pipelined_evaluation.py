"""Evaluation fills the pipeline with the batches that follow, and gives what one device gives."""

import gc
import random
from functools import partial
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch.utils.data import DataLoader, IterableDataset

from lightning_pp import PipelineShardingStrategy
from lightning_pp.engine import engine
from tests.utils.harness import launch
from tests.utils.like_ddp import Noting, assert_close, like_ddp
from tests.utils.models import regression
from tests.utils.training import Stream, loader, make_trainer

pytestmark = pytest.mark.usefixtures("shared_workers")
BATCHES = 12


class Logging(Noting):
    def __init__(self):
        super().__init__(depth=6)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", loss := self.loss(batch))
        self.after(loss, batch, batch_idx)

    def after(self, loss, batch, batch_idx):
        pass

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class Keeping(Logging):
    def __init__(self):
        super().__init__()
        self.total, self.count, self.best, self.by_index = torch.zeros(()), 0, 9.0, {}
        self.error, self.register = torchmetrics.MeanAbsoluteError(), torchmetrics.CatMetric()
        self.register_buffer("seen", torch.zeros(()))

    def after(self, loss, batch, batch_idx):
        self.total += loss
        self.seen += len(batch[0])
        self.count += 1
        self.best = min(self.best, float(loss))
        self.by_index[batch_idx] = self.total / self.count
        self.notes.append((batch_idx, loss, len(self.notes)))
        self.log("error", self.error(loss.expand(2), batch[1][0]), on_step=True)
        self.register.update(loss)

    def on_validation_epoch_end(self):
        self.notes.append((self.total.clone(), self.seen.clone(), self.best, dict(self.by_index), self.error.compute()))
        self.notes.append(self.register.compute())


class ReadingEarly(Logging):
    def validation_step(self, batch, batch_idx):
        position = len(self.notes)
        loss = self.loss(batch)
        self.notes.append((position, loss))


class ReadingAMetricEarly(Keeping):
    def loss(self, batch):
        return F.mse_loss(self(batch[0] + 0.1 * self.error.total), batch[1])


class Carrying(Logging):
    """From a later batch on."""

    carried = None

    def validation_step(self, batch, batch_idx):
        shift = 0 if self.carried is None else self.carried
        output = self(batch[0] + shift)
        if batch_idx >= 4:
            self.carried = output.mean()
        self.notes.append(output)


class ChangingItsBatch(Carrying):
    def validation_step(self, batch, batch_idx):
        batch[0].mul_(2)
        super().validation_step([batch.pop(0)], batch_idx)


class Drawing(Logging):
    def validation_step(self, batch, batch_idx):
        output = self(batch[0] * random.random())
        self.notes.append(output * random.random())


class WatchingProgress(Logging):
    def after(self, loss, batch, batch_idx):
        self.notes.append(self.trainer.validate_loop.batch_progress.current.completed)


class Hooked(Keeping):
    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.notes.append(("end", batch_idx, self.count))


class Looping(Logging):
    """Some steps go further than the first did."""

    def after(self, loss, batch, batch_idx):
        for _ in range(batch_idx % 3):
            loss = loss + F.mse_loss(self(batch[0] * loss), batch[1])
        self.log("further", loss)


class LoopingAndKeeping(Looping):
    def after(self, loss, batch, batch_idx):
        super().after(loss, batch, batch_idx)
        self.notes.append(loss)


class Appending(Logging):
    def validation_step(self, batch, batch_idx):
        self.notes.append(self.loss(batch))


class Writing(Logging):
    def after(self, loss, batch, batch_idx):
        if batch_idx == 5 and self.trainer.is_global_zero:
            with open(f"written-{self.trainer.world_size}", "a+") as file:
                file.write(f"{float(loss):.4f}")

    def on_validation_epoch_end(self):
        self.trainer.strategy.barrier()
        with open(f"written-{self.trainer.world_size}") as file:
            self.notes.append(file.read())


class Failing(Keeping):
    def after(self, loss, batch, batch_idx):
        super().after(loss, batch, batch_idx)
        if batch_idx == 7:
            raise KeyError(f"after {len(self.notes)} notes")


class Refilling(IterableDataset):
    def __iter__(self):
        batch = [torch.zeros(8, 8), torch.zeros(8, 2)]
        for values in regression(BATCHES):
            yield [tensor.copy_(value) for tensor, value in zip(batch, values, strict=True)]

    def __len__(self):
        return BATCHES


class Augmenting(Stream):
    def __iter__(self):
        return ([x * random.random(), y] for x, y in self.batches)


def batches():
    return loader([list(batch) for batch in regression(rows=[8, 3] * (BATCHES // 2))])


def validate(trainer, model, data=batches):
    return [trainer.validate(model, data(), verbose=False) for _ in range(2)]


def predict(trainer, model):
    return trainer.predict(model, batches())


def refilled():
    return DataLoader(Refilling(), batch_size=None)


def two_streams():
    return [DataLoader(Stream(regression(count, seed=count)), batch_size=None) for count in (5, 9)]


def evaluate(make, program, options, flags):
    pl.seed_everything(0, verbose=False)
    model = make()
    with mock.patch.object(engine, "build_forward_program", wraps=engine.build_forward_program) as built:
        returned = program(make_trainer(options, **flags), model)
    return (returned, model.notes), [call.args[3] for call in built.call_args_list]


def like_one_device(make, program=validate, options=None, ranks=2, **flags):
    """Returns the number of batches in each forward-only program."""
    ((expected, _),) = launch(1, evaluate, make, program, None, {**flags, "strategy": "ddp"})
    results = launch(ranks, evaluate, make, program, options, flags, limit=60)
    for actual, _ in results:
        assert_close(actual, expected)
    return results[0][1]


@pytest.mark.parametrize("make", [Logging, Keeping, Appending, Looping])
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble_v"])
def test_steps_that_end_with_their_effects_run_ahead(make, schedule):
    """The first batch of all shows what the step does. The second call of `validate` knows it already."""
    assert like_one_device(make, options={"schedule": schedule}) == [BATCHES - 1, BATCHES]


def test_three_ranks():
    assert like_one_device(Keeping, options={"schedule": "interleaved"}, ranks=3) == [BATCHES - 1, BATCHES]


def test_predictions():
    assert like_one_device(Logging, predict) == [BATCHES - 1]


def test_a_limit_is_not_read_past():
    assert like_one_device(Keeping, limit_val_batches=5) == [4, 5]


def test_a_dataset_that_fills_the_same_tensors_again():
    assert like_one_device(Keeping, partial(validate, data=refilled))


def test_several_loaders_without_a_length():
    assert like_one_device(Keeping, partial(validate, data=two_streams)) == [4, 8, 5, 9]


@pytest.mark.parametrize(
    "make",
    [
        ReadingEarly,
        ReadingAMetricEarly,
        Carrying,
        ChangingItsBatch,
        Drawing,
        WatchingProgress,
        Writing,
        LoopingAndKeeping,
    ],
)
def test_steps_that_could_tell_are_taken_back(make):
    like_one_device(make)


def augmented():
    return DataLoader(Augmenting(regression(BATCHES)), batch_size=None)


def test_a_dataset_and_a_step_that_both_draw_keep_their_order():
    assert launch(2, like_ddp, Drawing, partial(validate, data=augmented), own_seeds=True)[0]


class DrawingLate(Logging):
    def after(self, loss, batch, batch_idx):
        self.notes.append(loss * (random.random() if batch_idx > 5 else 1))


def test_a_loader_that_draws_is_not_read_ahead():
    assert like_one_device(DrawingLate, partial(validate, data=augmented)) == []
    assert launch(2, like_ddp, DrawingLate, partial(validate, data=augmented), own_seeds=True)[0]


class AugmentingLate(Stream):
    def __iter__(self):
        return ([x * (random.random() if index > 5 else 1), y] for index, (x, y) in enumerate(self.batches))


def test_a_loader_and_a_step_that_both_begin_to_draw_late_are_refused():
    data = partial(DataLoader, AugmentingLate(regression(BATCHES)), batch_size=None)
    for failure in launch(2, evaluate, DrawingLate, partial(validate, data=data), None, {}, may_fail=True):
        assert "both begun to draw" in failure.message


def test_a_hook_between_batches_keeps_them_apart():
    assert like_one_device(Hooked) == []


def test_an_error_is_raised_at_its_own_batch():
    for failure in launch(2, validate_under_the_strategy, Failing, may_fail=True):
        assert "after 8 notes" in failure.message


def validate_under_the_strategy(make):
    validate(make_trainer(strategy=PipelineShardingStrategy()), make())


def own_batches():
    return loader([list(batch) for batch in regression(2 * BATCHES)], dist.get_rank(), 2)


@pytest.mark.parametrize(
    "make", [Keeping, LoopingAndKeeping, ReadingEarly, Carrying, ChangingItsBatch, Drawing, Hooked]
)
def test_with_a_batch_for_each_rank(make):
    assert launch(2, like_ddp, make, partial(validate, data=own_batches), own_seeds=True)[0]


def programs_with_a_batch_for_each_rank():
    with mock.patch.object(engine, "build_forward_program", wraps=engine.build_forward_program) as built:
        validate(make_trainer(strategy="pp_sharding_ddp"), Keeping(), own_batches)
    return [call.args[3] for call in built.call_args_list]


def test_every_ranks_batches_run_ahead():
    assert launch(2, programs_with_a_batch_for_each_rank)[0] == [16, 6, 16, 8]


class Wide(Logging):
    def after(self, loss, batch, batch_idx):
        logits = loss.expand(1000, 1000).clone()
        self.log("largest", logits.max())

    def on_validation_epoch_end(self):
        self.notes.append(sum(type(o) is torch.Tensor and o.shape == (1000, 1000) for o in gc.get_objects()))


def test_large_results_are_not_kept():
    like_one_device(Wide, limit_val_batches=1)
    like_one_device(Wide)
