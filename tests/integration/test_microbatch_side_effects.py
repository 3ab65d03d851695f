"""A step's side effects happen once for each batch, also if they begin later."""

import copy
import itertools
import random
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn

from lightning_pp.microbatch.trial import Trial
from tests.utils.harness import launch
from tests.utils.models import Residual
from tests.utils.twins import Tokens, assert_cut, assert_whole, examples, same_as_stock

pytestmark = pytest.mark.usefixtures("shared_workers")

CALLS = 0


def error(scores, batch):
    return F.mse_loss(scores, batch["y"])


def prepare(self):
    global CALLS
    CALLS = 0
    self.register_buffer("ticks", torch.zeros(()))
    self.count, self.hidden, self.bank, self.tally = 0, None, [], {"rows": 0}
    self.generator, self.histogram = np.random.default_rng(0), np.zeros(8)
    self.teacher = copy.deepcopy(self.head).requires_grad_(False)


def buffer_counter(self, scores, batch):
    self.ticks += 1
    return error(scores, batch) * self.ticks / 3


def counter(self, scores, batch):
    self.count += 1
    return error(scores, batch)


def global_counter(self, scores, batch):
    global CALLS
    CALLS += 1
    return error(scores, batch) * (1 + CALLS // 3)


def tally(self, scores, batch):
    self.tally["rows"] += len(scores)
    return error(scores, batch)


def histogram(self, scores, batch):
    self.histogram[0] += 1
    return error(scores, batch)


def carried(self, scores, batch):
    hidden = scores if self.hidden is None else scores + self.hidden
    self.hidden = hidden.detach()
    return error(hidden, batch)


def carried_from_the_second_batch(self, scores, batch):
    hidden = scores + self.hidden if self.global_step else scores
    self.hidden = hidden.detach()
    return error(hidden, batch)


def bank(self, scores, batch):
    loss = error(scores, batch) + sum(0.1 * (scores * old.mean(0)).mean() for old in self.bank)
    self.bank.append(scores.detach())
    return loss


def teacher(form, self, scores, batch):
    with torch.no_grad():
        for ours, theirs in zip(self.teacher.parameters(), self.head.parameters(), strict=True):
            if form == "in place":
                ours.lerp_(theirs, 0.3)
            elif form == "foreach":
                torch._foreach_lerp_(list(self.teacher.parameters()), list(self.head.parameters()), 0.1)
            else:
                ours.data = 0.7 * ours.data + 0.3 * theirs.data
    return error(scores, batch) + F.mse_loss(scores, self.teacher(batch["x"]))


def running_sum(self, scores, batch):
    loss = error(scores, batch)
    self.count = loss.item() + (self.count if self.global_step else 0.0)
    return loss


def reads_its_log(self, scores, batch):
    self.log("error", loss := error(scores, batch))
    self.count = float(self.trainer.callback_metrics["error"])
    return loss


EFFECTS = {
    "running sum": (running_sum, "`self.count`"),
    "reads its log": (reads_its_log, "`trainer.callback_metrics`"),
    "buffer": (buffer_counter, "`self.ticks`"),
    "attribute": (counter, "`self.count`"),
    "global": (global_counter, "`CALLS`"),
    "dictionary": (tally, "`self.tally.rows`"),
    "array": (histogram, "`self.histogram`"),
    "carried": (carried, "from one batch to the next"),
    "carried later": (carried_from_the_second_batch, "raises RuntimeError"),
    "bank": (bank, "from one batch to the next"),
    **{f"teacher, {f}": (partial(teacher, f), "`self.teacher.weight`") for f in ("in place", "foreach", "data")},
    "Python's generator": (lambda m, s, b: error(s, b) * random.random(), "generator"),
    "its own generator": (lambda m, s, b: error(s, b) * m.generator.uniform(), "Python number"),
}
KEPT = ("count", "tally", "histogram")


def effect(name):
    step, cause = EFFECTS[name]
    assert_whole(same_as_stock(partial(Tokens, step, prepare), kept=KEPT), cause)


@pytest.mark.parametrize("name", EFFECTS)
def test_side_effects_keep_the_batch_whole(name):
    launch(2, effect, name)


def later(name, accumulation):
    def step(self, scores, batch):
        begun = self.trainer.fit_loop.epoch_loop.batch_idx >= 3
        return EFFECTS[name][0](self, scores, batch) if begun else error(scores, batch)

    make = partial(Tokens, step, prepare)
    outcome = same_as_stock(make, examples(48), kept=KEPT, accumulate_grad_batches=accumulation)
    assert outcome.largest[0] == 1 and outcome.largest[-1] == 8
    if dist.get_rank() == 0:
        (warning,) = outcome.warnings
        assert warning.startswith("From here on batches stay whole")


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("name", ["buffer", "attribute", "teacher, in place", "teacher, data", "Python's generator"])
def test_a_side_effect_that_begins_later_is_taken_back(name, accumulation):
    launch(2, later, name, accumulation)


def normalised(self):
    self.layers[1] = nn.Sequential(Residual(), nn.BatchNorm1d(5)).eval()


class Thaw(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.layers[1].train(batch_idx >= 1)


def thawed(accumulation):
    make = partial(Tokens, lambda m, s, b: error(s, b), normalised)
    outcome = same_as_stock(make, examples(32), callbacks=[Thaw()], accumulate_grad_batches=accumulation)
    assert_whole(outcome, "BatchNorm1d")


@pytest.mark.parametrize("accumulation", [1, 2])
def test_batch_norm_that_is_switched_on_later(accumulation):
    launch(2, thawed, accumulation)


class Mixing(Residual):
    step = 0

    def forward(self, x):
        return super().forward(x + x.mean(0) if self.step > 2 else x)


class Count(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.layers[1].step = batch_idx


def branching_inside():
    def with_mixing(self):
        self.layers[1] = Mixing()

    outcome = same_as_stock(
        partial(Tokens, lambda m, s, b: error(s, b), with_mixing), examples(40), callbacks=[Count()]
    )
    assert outcome.largest == [1, 1, 1, 8, 8]


def test_a_block_that_branches_on_a_setting_is_followed_inside():
    launch(2, branching_inside)


def harmless():
    def step(self, scores, batch):
        if not hasattr(self, "table"):
            self.table = torch.linspace(1, 2, 8)
        self.last_step = self.global_step
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.02 * (1 + self.global_step)
        if torch.rand(()) < 0.0:
            return None
        return error(scores * self.table, batch)

    assert_cut(same_as_stock(partial(Tokens, step), kept=("table", "last_step")))


class Caching(Residual):
    def forward(self, x):
        self.length, self.ready = x.shape[1], True
        return super().forward(x)


def tried_once():
    def with_cache(self):
        self.layers[1] = Caching()

    make = partial(Tokens, lambda m, s, b: error(s, b), with_cache)
    with patch.object(Trial, "decide", autospec=True, side_effect=Trial.decide) as decide:
        assert_cut(same_as_stock(make, examples(44), max_epochs=2))
    assert decide.call_count == 1


def test_a_steady_run_has_one_trial():
    launch(2, tried_once)


def test_a_cache_a_setting_and_a_single_draw_cost_no_speed():
    launch(2, harmless)


def logging_itself():
    def step(self, scores, batch):
        if self.global_step % 3 == 0:
            self.logger.log_metrics({"spread": float(scores.detach().std())})
        return error(scores, batch)

    outcome = same_as_stock(partial(Tokens, step), examples(40))
    assert outcome.largest == [8, 1, 1, 8, 1], outcome.largest
    assert outcome.warnings == []


def test_a_batch_whose_step_writes_to_a_logger_is_whole():
    launch(2, logging_itself)


def writing():
    def step(self, scores, batch):
        loss = error(scores, batch)
        if self.trainer.is_global_zero and self.global_step % 2:
            with open(f"{self.trainer.world_size}.txt", "a") as file:
                file.write(f"{loss.item():.4f}\n")
        return loss

    assert same_as_stock(partial(Tokens, step), examples(32)).largest == [1, 8, 1, 8]
    if dist.get_rank() == 0:
        assert set(Path("2.txt").read_text().split()) == set(Path("1.txt").read_text().split())
        assert len(Path("2.txt").read_text().split()) == 2


def test_a_batch_whose_step_writes_a_file_is_whole():
    launch(2, writing)


class Activations(Callback):
    def on_train_start(self, trainer, module):
        self.found = []
        module.layers[0].register_forward_hook(lambda *args: self.found.append(args[2].abs().mean().item()))

    def on_train_batch_end(self, trainer, module, *_):
        module.log_dict({"size": self.found[-1], "calls": float(len(self.found))})


def watched():
    assert_cut(same_as_stock(partial(Tokens, lambda m, s, b: error(s, b)), callbacks=[Activations()]))


def test_a_callbacks_forward_hook_keeps_one_value_for_a_batch():
    launch(2, watched)


def iterating():
    def with_stream(self):
        self.stream = itertools.count(1)

    make = partial(Tokens, lambda m, s, b: error(s, b) / next(m.stream), with_stream)
    assert_whole(same_as_stock(make), "`self.stream`")


def test_an_iterator_is_not_used_up():
    launch(2, iterating)


def hooked():
    def with_hook(self):
        self.head.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))

    assert_whole(same_as_stock(partial(Tokens, lambda m, s, b: error(s, b), with_hook)), "a parameter has a hook")


def test_a_gradient_hook_sees_the_whole_batchs_gradient():
    launch(2, hooked)
