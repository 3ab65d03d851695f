"""Faults that users of other pipeline libraries report, each with its right value."""

import dataclasses
import random
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import BatchEncoding

from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, gpt2, llama, regression, text
from tests.utils.training import assert_same, check_parity, fit, loader, make_trainer, reference, split, weights

TWO = {"pipeline_parallel_size": 2}


def boring():
    replicas = dist.get_world_size()
    data = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    trainer = make_trainer(strategy="pp_sharding", limit_val_batches=0)
    trainer.fit(BoringModel(), loader(list(data.split(2)), dist.get_rank(), replicas))
    assert (trainer.strategy.data_parallel_size, trainer.strategy.pipeline_rank) == (replicas, 0)
    torch.manual_seed(0)
    assert_same(weights(trainer), reference(BoringModel(), list(data.split(2)), replicas=replicas))


@pytest.mark.parametrize("world", [1, 2, 4])
def test_a_model_with_one_layer_trains_as_sharded_data_parallel(world):
    launch(world, boring)


@pytest.mark.parametrize(("size", "replicas"), [(2, 1), (4, 1), (1, 2), (2, 2)])
def test_a_model_with_one_layer_on_every_mesh(size, replicas):
    batches = list(torch.randn(6, 4, 32, generator=torch.Generator().manual_seed(0)))
    launch(size * replicas, parity, BoringModel, batches, {"pipeline_parallel_size": size}, limit_val_batches=0)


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


def parity(*args, **kwargs):
    check_parity(*args, **kwargs)


@dataclasses.dataclass
class Mask:
    keep: torch.Tensor
    name: str


class Chatty(Residual):
    def forward(self, x, flag, count, nothing, scale, mask):
        assert nothing is None and mask.name == "mask"
        x = super().forward(x) * mask.keep * scale + (count if flag else -count) * 0.01
        return x, not flag, count + 1, None, scale.detach() * 0.9, Mask(x > -1, "mask")


class OddValues(Stack):
    def __init__(self):
        super().__init__(layer=Chatty)

    def training_step(self, batch, batch_idx):
        x = self.first(batch[0])
        state = x, True, 0, None, torch.tensor(1.0), Mask(x > -1, "mask")
        for layer in self.layers:
            state = layer(*state)
        return F.mse_loss(self.head(state[0]), batch[1])


def test_bools_ints_none_and_mask_objects_cross_cuts():
    launch(4, parity, OddValues, regression(), {"pipeline_parallel_size": 4})


class Tested(Stack):
    __test__ = False

    def test_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


def phases(second_size):
    batches = regression()
    torch.manual_seed(0)
    model = Tested()
    torch.manual_seed(0)
    plain = Tested()

    def check(trainer):
        (result,) = trainer.test(model, loader(batches), verbose=False)
        expected = sum(plain.training_step(batch, 0).item() for batch in batches) / len(batches)
        assert result["loss"] == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(trainer.predict(model, loader(batches)), [plain(x).detach() for x, _ in batches])

    trainer = make_trainer({**TWO, "num_microbatches": 2})
    check(trainer)
    trainer.fit(model, loader(batches))
    reference(plain, batches, 2)
    check(trainer)
    trainer = fit(model, batches, {"pipeline_parallel_size": second_size, "num_microbatches": 2})
    assert_same(weights(trainer), reference(plain, batches, 2, replicas=2 // second_size))
    check(trainer)


@pytest.mark.parametrize("second_size", [2, 1])
def test_test_fit_test_fit(second_size):
    launch(2, phases, second_size)


def tied():
    trainer = check_parity(gpt2, text(6), TWO)
    trainer = fit(trainer.lightning_module, text(100, rows=2), {**TWO, "num_microbatches": 2})
    return trainer.lightning_module.model.lm_head.weight.detach().clone()


def test_tied_copies_stay_bit_equal_on_stages_and_replicas():
    first, *others = launch(4, tied)
    assert all(torch.equal(first, other) for other in others)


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


def frozen(names):
    model = Stack()
    for name in names:
        model.get_submodule(name).requires_grad_(False)
    return model


@pytest.mark.parametrize("names", [("first", "layers.0", "layers.1"), ("layers.2", "layers.3", "head")])
def test_a_stage_that_is_wholly_frozen(names):
    launch(4, parity, partial(frozen, names), regression(), {**TWO, "split_points": ["layers.2"]})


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


def clip_norm(parameters):
    nn.utils.clip_grad_norm_(parameters, 0.1)


def clip_value(parameters):
    nn.utils.clip_grad_value_(parameters, 0.01)


@pytest.mark.parametrize(("algorithm", "value", "clip"), [("norm", 0.1, clip_norm), ("value", 0.01, clip_value)])
def test_clipping_and_accumulation_with_tied_weights(algorithm, value, clip):
    flags = {"gradient_clip_val": value, "gradient_clip_algorithm": algorithm}
    launch(4, parity, gpt2, text(10), TWO, accumulate=2, clip=clip, **flags)


class Noisy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Dropout()) for _ in range(2))
        self.masks = []

    def training_step(self, x, batch_idx):
        for layer in self.layers:
            x = layer(x)
            self.masks.append(x == 0)
        return x.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def dropout_masks():
    runs = []
    for _ in range(2):
        pl.seed_everything(0, verbose=False)
        model = Noisy()
        fit(model, [torch.ones(2, 64)] * 4, {**TWO, "num_microbatches": 2})
        runs.append(sorted(tuple(mask.flatten().tolist()) for mask in model.masks))
    assert runs[0] == runs[1]
    return runs[0]


def test_dropout_differs_between_stages_microbatches_and_replicas_and_repeats_under_a_seed():
    masks = launch(4, dropout_masks)
    assert masks[0] == masks[1] and masks[2] == masks[3]
    assert len({*masks[0], *masks[2]}) == 16


class Diffusing(Stack):
    def training_step(self, batch, batch_idx):
        noise = torch.randn_like(batch[1])
        return F.mse_loss(self(batch[0] + noise.sum(1, keepdim=True)), noise)


def default_noise():
    batches = regression()
    torch.manual_seed(0)
    model = Diffusing()
    model.on_train_epoch_start = lambda: torch.manual_seed(1)
    trainer = fit(model, batches, {**TWO, "num_microbatches": 4})
    torch.manual_seed(0)
    plain = Diffusing()
    torch.manual_seed(1)
    assert_same(weights(trainer), reference(plain, batches, 4))


def test_noise_from_the_default_generator_is_plain_pytorchs():
    launch(2, default_noise)
