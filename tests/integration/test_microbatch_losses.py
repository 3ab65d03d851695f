"""With default options, a loss is cut exactly or its batch stays whole."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.utils import models
from tests.utils.harness import launch
from tests.utils.twins import Tokens, assert_cut, assert_whole, examples, same_as_stock

pytestmark = pytest.mark.usefixtures("shared_workers")


def errors(scores, batch):
    return (scores - batch["y"]).square().mean(-1)


def flat(scores, batch):
    return scores.flatten(0, 1), batch["labels"].flatten()


def added_in_place(self, scores, batch):
    loss = F.cross_entropy(*flat(scores, batch))
    self.log("entropy", loss)
    loss += errors(scores, batch).sum() / 50
    return loss


def edits_its_labels(self, scores, batch):
    batch["labels"][batch["labels"] == 3] = -100
    batch["mask"] += 1
    return F.cross_entropy(*flat(scores, batch)) + errors(scores, batch).sum() / batch["mask"].sum()


def trimmed(self, scores, batch):
    longest = int(batch["mask"].sum(1).max())
    return errors(scores, batch)[:, :longest].mean()


def skips_nan(self, scores, batch):
    loss = F.cross_entropy(*flat(scores, batch))
    return None if loss.isnan() else loss


EXACT = {
    "mean": lambda m, s, b: errors(s, b).mean(),
    "sum": lambda m, s, b: errors(s, b).sum() / 64,
    "summed loss": lambda m, s, b: F.mse_loss(s, b["y"], reduction="sum") / 300,
    "sum over rows": lambda m, s, b: errors(s, b).sum() / len(s) / 5,
    "rows over rows": lambda m, s, b: (errors(s, b) / s.shape[0]).sum(0).mean(),
    "sum over elements": lambda m, s, b: (s - b["y"]).abs().sum() / s.numel(),
    "ignored targets": lambda m, s, b: F.cross_entropy(*flat(s, b)),
    "another ignore_index": lambda m, s, b: F.cross_entropy(
        s.transpose(1, 2), b["labels"].clamp(min=0), ignore_index=0
    ),
    "class weights, smoothed": lambda m, s, b: F.cross_entropy(*flat(s, b), m.classes, label_smoothing=0.1),
    "nll": lambda m, s, b: nn.NLLLoss(m.classes)(*flat(s.log_softmax(-1), b)),
    "soft targets": lambda m, s, b: F.cross_entropy(s.flatten(0, 1), b["y"].flatten(0, 1).softmax(-1), m.classes),
    "own targets": lambda m, s, b: F.cross_entropy(s[:, 0], s[:, 1].argmax(-1)),
    "batchmean": lambda m, s, b: F.kl_div(s.log_softmax(-1), b["y"].softmax(-1), reduction="batchmean"),
    "masked": lambda m, s, b: (errors(s, b) * b["mask"]).sum() / b["mask"].sum(),
    "masked, clamped": lambda m, s, b: (errors(s, b) * (w := b["mask"].type_as(s))).sum() / w.sum().clamp(min=1),
    "masked, in Python": lambda m, s, b: (errors(s, b) * b["mask"]).sum() / max(b["mask"].sum().item(), 1),
    "asks for padding": lambda m, s, b: errors(s, b).mean() * (2 if 0 in b["mask"][:, [-1, 0]] else 1),
    "two counts": lambda m, s, b: F.cross_entropy(*flat(s, b)) + 0.3 * errors(s, b).mean(),
    "gathered": lambda m, s, b: -s[:, 0].log_softmax(-1)[torch.arange(len(s)), b["labels"][:, 0].clamp(min=0)].mean(),
    "time-major inside": lambda m, s, b: F.cross_entropy(
        s.transpose(0, 1).flatten(0, 1), b["y"].argmax(-1).t().flatten()
    ),
    "with a penalty": lambda m, s, b: errors(s, b).mean() + 0.01 * m.head.weight.square().sum(),
    "two views in one pass": lambda m, s, b: F.mse_loss(*m.head(torch.cat([s, b["y"]])).chunk(2)),
    "added in place": added_in_place,
    "edited batch": edits_its_labels,
    "trimmed": trimmed,
    "skips NaN": skips_nan,
}


def exact(name, batch_size=8):
    data = examples(3 * batch_size, padded_from=batch_size, empty=(batch_size + 2, 2 * batch_size))
    outcome = same_as_stock(partial(Tokens, EXACT[name]), data, shuffle=False, batch_size=batch_size)
    assert_cut(outcome, batch_size)


@pytest.mark.parametrize("name", EXACT)
def test_exact_losses_are_cut_also_when_padding_comes_later(name):
    launch(2, exact, name)


@pytest.mark.parametrize("name", ["sum over rows", "class weights, smoothed", "masked, clamped"])
def test_parts_of_unequal_sizes(name):
    launch(2, exact, name, 19)


def squeezed():
    step = lambda m, s, b: F.mse_loss(s[:, 0, :1].squeeze(), b["y"][:, 0, 0])  # noqa: E731
    outcome = same_as_stock(partial(Tokens, step), examples(19))
    assert outcome.largest == [2, 2, 3]


def test_a_step_that_cannot_take_one_row_gets_two():
    launch(2, squeezed)


def contrastive(self, scores, batch):
    return F.cross_entropy(scores[:, 0] @ scores[:, 1].T, torch.arange(len(scores)))


def normalised(self):
    self.layers.insert(1, nn.BatchNorm1d(5))


def without_statistics(self):
    self.layers.insert(1, nn.BatchNorm1d(5, track_running_stats=False))


def recurrent(self):
    self.rnn = nn.GRU(8, 8)


def doubled_afterwards(self, scores, batch):
    loss = errors(scores, batch).mean()
    return 2 * loss if 7 in torch.arange(len(scores)) else loss


def hooks_a_weight(self, scores, batch):
    if self.global_step == 0:
        self.head.weight.register_hook(lambda gradient: 0.5 * gradient)
    return errors(scores, batch).mean()


def mean_error(self, scores, batch):
    return errors(scores, batch).mean()


COUPLED = {
    "contrastive": (contrastive, None, "pairs each row with the others"),
    "contrastive, warming up": (
        lambda m, s, b: mean_error(m, s, b) + m.global_step * contrastive(m, s, b),
        None,
        "pairs each row",
    ),
    "pairwise": (lambda m, s, b: (s[1:] - s[:-1]).square().sum() / 99, None, "`getitem` at test_microbatch_losses.py"),
    "rolled": (lambda m, s, b: mean_error(m, s, b) + m.global_step * (s * s.roll(1, 0)).mean(), None, "`roll`"),
    "centred": (lambda m, s, b: errors(s - s.mean(0), b).mean(), None, "a statistic of the batch"),
    "root": (lambda m, s, b: errors(s, b).mean().sqrt(), None, "`sqrt`"),
    "dice": (lambda m, s, b: 1 - (s.sigmoid() * b["y"].sigmoid()).sum() / s.sigmoid().sum(), None, "not linear"),
    "maximum": (lambda m, s, b: errors(s, b).max(), None, "`max`"),
    "selected": (lambda m, s, b: errors(s, b)[b["mask"] > 0].mean(), None, "depends on the data"),
    "first rows": (lambda m, s, b: errors(s, b)[:4].mean(), None, "a fixed number of rows"),
    "by position": (lambda m, s, b: (errors(s, b).mean(1) * (torch.arange(len(s)) < 4)).mean(), None, "where a row"),
    "unbiased": (lambda m, s, b: errors(s, b).sum() / (len(s) + 1) / 5, None, "a number that depends on the batch"),
    "self-scaled": (lambda m, s, b: (e := errors(s, b).mean()) / e.item(), None, "a Python number"),
    "counted in Python": (
        lambda m, s, b: (errors(s, b) * b["mask"]).sum() / sum(map(sum, b["mask"].tolist())),
        None,
        "to Python",
    ),
    "skips small batches": (lambda m, s, b: None if len(s) < 8 else mean_error(m, s, b), None, "with 8 rows"),
    "trimmed by a list": (
        lambda m, s, b: errors(s, b)[:, : 2 + max(int(name[-1]) for name in b["name"]) // 7].mean(),
        None,
        "Python number",
    ),
    "large batches only": (
        lambda m, s, b: mean_error(m, s, b) + (contrastive(m, s, b) if len(s) >= 6 else 0),
        None,
        "with 8 rows, unlike with 2",
    ),
    "branch after the loss": (doubled_afterwards, None, "branches on a value of the batch"),
    "running count of padding that comes later": (
        lambda m, s, b: (errors(s, b) / (1 + (b["mask"] == 0).cumsum(0))).mean(),
        None,
        "`cumsum`",
    ),
    "hooks a weight": (hooks_a_weight, None, "gradient hooks of"),
    "at most four rows": (lambda m, s, b: errors(s, b).sum() / min(len(s), 4) / 9, None, "with 8 rows"),
    "fixed size": (lambda m, s, b: errors(s, b).view(8, 5).mean(), None, "raises RuntimeError"),
    "time-major": (lambda m, s, b: mean_error(m, m.rnn(s)[0], b), recurrent, "`gru`"),
    "BatchNorm": (mean_error, normalised, "BatchNorm1d"),
    "BatchNorm without statistics": (mean_error, without_statistics, "`batch_norm`"),
    "gathered from replicas": (lambda m, s, b: m.all_gather(errors(s, b), sync_grads=True).mean(), None, "all_gather"),
}


def coupled(name):
    step, prepare, cause = COUPLED[name]
    outcome = same_as_stock(partial(Tokens, step, prepare), examples(padded_from=8), shuffle=False)
    assert_whole(outcome, cause)


@pytest.mark.parametrize("name", COUPLED)
def test_coupled_rows_stay_whole_and_the_cause_is_named(name):
    launch(2, coupled, name)


def prompts(name):
    generator, rows = torch.Generator().manual_seed(0), []
    for index in range(32):
        ids = torch.randint(2, 32, (9,), generator=generator)
        length, prompt = (9, 0) if index < 8 else (5 + index % 5, 9 if index % 7 == 0 else index % 4)
        mask = torch.arange(9) < length
        labels = ids.masked_fill(~mask | (torch.arange(9) < prompt), -100)
        rows.append({"input_ids": ids, "attention_mask": mask.long(), "labels": labels})
    assert_cut(same_as_stock(getattr(models, name), rows, shuffle=False))


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bert"])
def test_transformers_models_with_masked_prompts_and_padding_that_comes_later(name):
    launch(2, prompts, name)


def pads_through_a_view(self, scores, batch):
    """To no effect in the trial."""
    labels = batch["labels"].clone()
    labels[:, 1:].masked_fill_(batch["y"][:, 1:, 0] > (1 if self.global_step else 99), -100)
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


def write_through_a_view():
    same_as_stock(partial(Tokens, pads_through_a_view), shuffle=False)


def test_a_count_is_checked_after_a_write_through_a_view():
    launch(2, write_through_a_view)


ROW_TERMS = [
    lambda s, b: errors(s, b),
    lambda s, b: (s * b["y"]).sum(-1).tanh(),
    lambda s, b: F.cross_entropy(s.transpose(1, 2), b["labels"], reduction="none"),
]
MASKS = [lambda b: torch.ones_like(b["mask"]), lambda b: b["mask"], lambda b: (b["y"][..., 0] > 0).float() + b["mask"]]
REDUCTIONS = [
    lambda t, w: (t * w).mean(),
    lambda t, w: (t * w).sum() / 40,
    lambda t, w: (t * w).sum() / w.sum(),
    lambda t, w: (t * w).sum() / len(t) / 5,
    lambda t, w: ((t * w).sum(1) / w.sum(1).clamp(min=1)).mean(),
    lambda t, w: ((t * w).sum(0) / w.sum(0).clamp(min=1)).mean(),
    lambda t, w: (t * (w / w.sum())).sum(),
]
COUPLINGS = [
    lambda t: t - t.mean(0),
    lambda t: t * t.flip(0),
    lambda t: t.softmax(0) * t,
    lambda t: t.cumsum(0) / 4,
    lambda t: t / t.detach().abs().max(),
    lambda t: (t @ t.T).tanh() @ t / 8,
]


def composed(seed):
    draw = random.Random(seed)
    terms = [
        (draw.choice(ROW_TERMS), draw.random() < 0.25 and draw.choice(COUPLINGS), draw.choice(MASKS))
        for _ in range(draw.randint(1, 3))
    ]
    reductions = [(draw.choice(REDUCTIONS), draw.choice([0, 0, 1, 2])) for _ in terms]
    reductions[0] = reductions[0][0], 0

    def step(self, scores, batch):
        loss = 0
        for index, ((term, coupling, mask), (reduce, start)) in enumerate(zip(terms, reductions, strict=True)):
            if self.global_step >= start:
                values = term(scores, batch)
                value = reduce(coupling(values) if coupling else values, mask(batch))
                self.log(f"term {index}", value)
                loss = loss + value / 2
        return loss + errors(scores, batch).mean()

    size, accumulation = draw.choice([5, 8, 11, 17]), draw.choice([1, 1, 2])
    data = examples(3 * accumulation * size, padded_from=draw.choice([0, size]), empty=(size + 1,), seed=seed)
    flags = {"shuffle": False, "batch_size": size, "accumulate_grad_batches": accumulation}
    outcome = same_as_stock(partial(Tokens, step), data, **flags)
    assert (outcome.largest[-1] == size) == any(coupling for _, coupling, _ in terms), outcome.warnings


@pytest.mark.parametrize("seed", range(24))
def test_composed_losses_are_cut_exactly_unless_rows_are_coupled(seed):
    launch(2, composed, seed)
