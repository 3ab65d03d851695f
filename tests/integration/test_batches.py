"""Batches of changing shapes, nested batches, and loaders that are random or have no length."""

import dataclasses
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from transformers import BatchEncoding

from tests.utils.harness import launch
from tests.utils.models import Stack, llama, regression, text
from tests.utils.stock import Validated, assert_like_stock
from tests.utils.training import assert_same, fit, loader, make_trainer, parity, reference, split, weights

pytestmark = pytest.mark.usefixtures("shared_workers")

TWO = {"pipeline_parallel_size": 2}


def evaluate_lm(model, batch, batch_idx):
    model.log("val", model.model(**batch).loss, batch_size=1)


def changing_shapes():
    torch.manual_seed(0)
    model, batches, held_out = llama(), text(6, lengths=(5, 20, 3, 31, 2, 9)), text(2, rows=3, lengths=(13, 7))
    model.validation_step = partial(evaluate_lm, model)
    trainer = make_trainer({**TWO, "num_microbatches": 2}, num_sanity_val_steps=1, val_check_interval=3)
    trainer.fit(model, loader(batches), loader(held_out))
    torch.manual_seed(0)
    plain = llama()
    assert_same(weights(trainer), reference(plain, batches, 2))
    expected = sum(plain.model(**batch).loss.item() for batch in held_out) / 2
    assert trainer.callback_metrics["val"].item() == pytest.approx(expected, rel=1e-5)


def test_lengths_grow_and_shrink_and_validation_has_another_shape():
    launch(2, changing_shapes)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble_v"])
def test_batches_of_seven_three_and_one_row(schedule):
    launch(2, parity, Stack, regression(rows=[1, 7, 3, 1, 7]), {**TWO, "schedule": schedule})


def valid_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def uneven_masks():
    batches = text(3, lengths=(8,))
    for batch in batches:
        batch["labels"][1], batch["labels"][2, 3:] = -100, -100
    torch.manual_seed(0)
    trainer = fit(llama(), batches, {**TWO, "num_microbatches": 4, "microbatch_weight": valid_tokens})
    torch.manual_seed(0)
    plain = llama()
    losses = []
    plain.model.register_forward_hook(lambda *call: losses.append(call[2].loss.item()))
    assert_same(weights(trainer), reference(plain, batches, microbatches=1))
    assert trainer.callback_metrics["loss"].item() == pytest.approx(losses[-1], rel=1e-5)


def test_microbatch_weight_gives_the_whole_batchs_loss_with_a_microbatch_fully_ignored():
    launch(2, uneven_masks)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x = torch.randn(8, generator=torch.Generator().manual_seed(random.SystemRandom().getrandbits(32)))
        return x, x[:2].clone()


class Pairs(Stack):
    def on_train_batch_start(self, batch, batch_idx):
        self.seen = [*getattr(self, "seen", []), batch]


def augmented():
    torch.manual_seed(0)
    model = Pairs()
    trainer = make_trainer({**TWO, "num_microbatches": 2})
    trainer.fit(model, DataLoader(Augmented(torch.zeros(12)), batch_size=4))
    torch.manual_seed(0)
    assert_same(weights(trainer), reference(Stack(), model.seen, 2))
    return model.seen


def test_ranks_that_augment_at_random_pair_each_input_with_its_own_label():
    first, second = launch(2, augmented)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(first) == 3 and all(torch.equal(x[:, :2], y) for x, y in first)


@dataclasses.dataclass
class Sample:
    tokens: BatchEncoding
    targets: tuple
    texts: list
    classes: list


class Nested(Stack):
    def training_step(self, batch, batch_idx):
        sample = batch["sample"]
        assert sample.classes == ["a", "b", "c"] and batch["source"] == "here"
        lengths = torch.tensor([float(len(text)) for text in sample.texts])
        return F.mse_loss(self(sample.tokens.x) * lengths[:, None], sample.targets[0])


def nest(x, y, texts):
    return {"source": "here", "sample": Sample(BatchEncoding({"x": x}), (y,), texts, ["a", "b", "c"])}


def cut_nested(batch, count):
    sample = batch["sample"]
    rows = split(torch.arange(len(sample.texts)), count)
    return [nest(sample.tokens.x[r], sample.targets[0][r], [sample.texts[i] for i in r]) for r in rows]


def count_texts(batch):
    return len(batch["sample"].texts)


def test_nested_batches_with_dataclasses_tokenizer_output_and_strings():
    batches = [nest(x, y, ["x" * (i % 3) for i in range(len(x))]) for x, y in regression(rows=[5, 6, 3])]
    launch(2, parity, Nested, batches, TWO, cut=cut_nested, weight=count_texts)


class Stream(IterableDataset):
    def __iter__(self):
        return (row for x, y in regression(3) for row in zip(x, y, strict=True))


def streams():
    return DataLoader(Stream(), batch_size=5), DataLoader(Stream(), batch_size=7)


def test_iterable_datasets():
    assert_like_stock(Validated, streams, accumulate_grad_batches=2)
