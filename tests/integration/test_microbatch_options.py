"""The decision under both of Lightning's packages, other meshes and precisions, and the options that bear on it."""

import re
from functools import partial

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from tests.utils import internals
from tests.utils.harness import launch
from tests.utils.models import Stack, gpt2, llama, regression, text
from tests.utils.training import assert_same, make_trainer, reference, split, weights
from tests.utils.twins import Tokens, assert_close, assert_cut, assert_whole, examples, same_as_stock, twins

pytestmark = pytest.mark.usefixtures("shared_workers")


def entropy(self, scores, batch):
    return F.cross_entropy(scores.flatten(0, 1), batch["labels"].flatten())


def contrastive(self, scores, batch):
    return F.cross_entropy(scores[:, 0] @ scores[:, 1].T, torch.arange(len(scores)))


class Legacy(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := entropy(self, self.net(batch["x"]), batch))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_defaults(legacy):
    make, package = (Legacy, pytorch_lightning) if legacy else (partial(Tokens, entropy), pl)
    outcome = same_as_stock(make, package=package, max_epochs=2, accumulate_grad_batches=2)
    assert_cut(outcome)
    if dist.get_rank() == 0:
        assert "global batch size 16 = 8 rows x 1 replica(s) x 2 accumulated" in outcome.report
        assert "sampler shuffles the training data as under DDP" in outcome.report


@pytest.mark.parametrize("legacy", [False, True], ids=["lightning", "pytorch_lightning"])
def test_both_packages_with_the_trainers_defaults(legacy):
    launch(2, with_defaults, legacy)


def with_replicas(stage, accumulation):
    def step(self, scores, batch):
        loss = entropy(self, scores, batch)
        # Only the replica that gets this row takes the other path, and only in one batch.
        return loss + scores.square().sum() / 99 if (batch["x"][:, 0, 0] == 9).any() else loss

    data = examples(50, padded_from=16)
    data[27]["x"][0, 0] = 9
    pl.seed_everything(0, verbose=False)
    model, options = Tokens(step), {"pipeline_parallel_size": 2, "sharding_stage": stage}
    trainer = make_trainer(options, accumulate_grad_batches=accumulation)
    sampler = DistributedSampler(data, 2, dist.get_rank() // 2, shuffle=False)
    trainer.fit(model, DataLoader(data, 8, sampler=sampler))
    pl.seed_everything(0, verbose=False)
    batches = [
        default_collate(data[start + replica : start + 16 : 2]) for start in range(0, 50, 16) for replica in (0, 1)
    ]
    expected = reference(Tokens(step), batches, 1, 2, accumulation, cut=lambda batch, _: [batch])
    assert_same(weights(trainer), expected)
    assert internals.why_batches_stay_whole(trainer) is None


@pytest.mark.parametrize(("stage", "accumulation"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_all_replicas_take_back_a_batch_that_one_of_them_did_not_expect(stage, accumulation):
    launch(4, with_replicas, stage, accumulation)


def in_half_precision(precision):
    rows = [dict(zip(b, row, strict=True)) for b in text(2, 8, (6,)) for row in zip(*b.values(), strict=True)]
    ours, _ = twins(partial(llama, attention_dropout=0.1), rows, precision=precision)
    assert_cut(ours)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "16-true"])
def test_rounding_and_dropout_are_no_reason_to_keep_batches_whole(precision):
    launch(2, in_half_precision, precision)


def reentrant():
    def make():
        model = gpt2(resid_pdrop=0.1)
        model.model.gradient_checkpointing_enable({"use_reentrant": True})
        return model

    rows = [dict(zip(b, row, strict=True)) for b in text(2, 8, (6,)) for row in zip(*b.values(), strict=True)]
    assert_cut(twins(make, rows)[0])


def test_nor_are_draws_inside_a_reentrant_checkpoint():
    launch(2, reentrant)


def recomputed(schedule):
    options = {"activation_checkpointing": True, "schedule": schedule}
    assert_cut(same_as_stock(partial(Tokens, entropy), examples(padded_from=8), options, shuffle=False))


@pytest.mark.parametrize("schedule", ["gpipe", "zero_bubble_v"])
def test_with_recomputation(schedule):
    launch(2, recomputed, schedule)


def asked_for(size):
    options = {"num_microbatches": 3, "pipeline_parallel_size": size}
    outcome = same_as_stock(
        partial(Tokens, entropy), examples(padded_from=8, empty=(9, 10, 11)), options, shuffle=False
    )
    assert outcome.largest == [3, 3, 3] and outcome.warnings == []

    ours, stock = twins(partial(Tokens, contrastive), None, options)
    assert ours.largest == [3, 3, 3]
    with pytest.raises(AssertionError):
        assert_close(ours.weights, stock.weights)
    if dist.get_rank() == 0:
        (warning,) = ours.warnings
        assert "pairs each row" in warning and float(re.search(r"by ([\d.]+)%", warning)[1]) > 10


@pytest.mark.parametrize("size", [1, 2])
def test_a_count_that_is_asked_for_gets_the_automatic_weights_or_a_measured_warning(size):
    launch(size, asked_for, size)


def partly_exact():
    def step(self, scores, batch):
        spread = (scores.square().sum(-1) * batch["mask"]).sum() / (len(scores) * scores.abs().mean())
        return entropy(self, scores, batch) + 0.1 * spread

    data = [{key: value for key, value in row.items() if key != "name"} for row in examples(8)]
    ours, _ = twins(partial(Tokens, step), data, {"num_microbatches": 2}, shuffle=False)
    pl.seed_everything(0, verbose=False)
    model, batch = Tokens(step), default_collate(data)
    loss = entropy(model, model(batch["x"]), batch)
    for part in split(batch, 2):
        loss = loss + (step(model, model(part["x"]), part) - entropy(model, model(part["x"]), part)) / 2
    loss.backward()
    model.configure_optimizers().step()
    assert_same(ours.weights, model.state_dict())


def test_in_a_cut_that_is_asked_for_a_term_is_exact_or_sees_one_microbatch():
    launch(2, partly_exact)


def weighted():
    data = [{key: value for key, value in row.items() if key != "name"} for row in examples()]
    weight = lambda part: part["mask"].sum() ** 2  # noqa: E731
    ours, _ = twins(partial(Tokens, entropy), data, {"microbatch_weight": weight}, shuffle=False)
    pl.seed_everything(0, verbose=False)
    batches = [default_collate(data[start : start + 8]) for start in (0, 8, 16)]
    assert_same(ours.weights, reference(Tokens(entropy), batches, 8, weight=weight))
    assert dist.get_rank() or "`microbatch_weight`" in ours.warnings[0]


def test_a_weight_that_is_given_wins():
    launch(2, weighted)


def huge():
    trainer = make_trainer({"num_microbatches": 10**9})
    trainer.fit(Stack(), DataLoader(regression(2), batch_size=None))
    assert trainer.global_step == 2


def test_more_microbatches_than_rows_are_not_simulated():
    launch(2, huge, limit=30)


def normalised(self):
    self.layers.insert(1, nn.BatchNorm1d(5))


def counting(self, scores, batch):
    self.count = getattr(self, "count", 0) + 1
    return contrastive(self, scores, batch)


def progress(self, scores, batch):
    return contrastive(self, scores, batch) * (2 if self.trainer.is_last_batch else 1)


OVERLAPS = {
    "contrastive": (contrastive, None, False, None),
    "BatchNorm": (entropy, normalised, False, None),
    "a callback": (contrastive, None, True, "`Outputs.on_train_batch_end` runs between them"),
    "a counter": (counting, None, False, "the step changes `self.count`"),
    "the Trainer's progress": (progress, None, False, "`trainer.is_last_batch`"),
}


def accumulated(name):
    step, prepare, outputs, obstacle = OVERLAPS[name]
    outcome = same_as_stock(partial(Tokens, step, prepare), examples(56), outputs=outputs, accumulate_grad_batches=3)
    assert_whole(outcome, obstacle or "window fill the pipeline")
    assert dist.get_rank() or (outcome.most_ahead == 1) == bool(obstacle)


@pytest.mark.parametrize("name", OVERLAPS)
def test_whole_batches_overlap_by_themselves_where_nobody_could_tell(name):
    launch(2, accumulated, name)


def centred(form, self, scores, batch):
    """The centre is read before the first block, and from the third step on is changed after the last."""
    scores = self(batch["x"] - self.classes)
    if self.global_step >= 2 and form == "in place":
        self.classes.lerp_(scores.detach().mean((0, 1)), 0.5)
    elif self.global_step >= 2 and form == "assigned":
        self.classes = self.classes.lerp(scores.detach().mean((0, 1)), 0.5)
    elif self.global_step >= 2:
        self.first.bias.data.mul_(0.5)
    return contrastive(self, scores, batch)


def changed_later(form):
    make = partial(Tokens, partial(centred, form))
    outcome = same_as_stock(make, examples(96), outputs=False, accumulate_grad_batches=3)
    if dist.get_rank() == 0:
        assert outcome.most_ahead > 1 and "From here on the batches" in outcome.warnings[1]


@pytest.mark.parametrize("form", ["in place", "assigned", "a weight"])
def test_a_window_in_which_the_step_begins_to_change_state_is_taken_back(form):
    launch(2, changed_later, form)
