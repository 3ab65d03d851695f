"""What a cut batch returns, logs and keeps is the whole batch's."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics

from tests.utils.harness import launch
from tests.utils.models import Residual
from tests.utils.twins import Tokens, assert_close, assert_cut, examples, same_as_stock, twins

pytestmark = pytest.mark.usefixtures("shared_workers")


def entropy(scores, batch):
    return F.cross_entropy(scores.flatten(0, 1), batch["labels"].flatten())


def outputs(self, scores, batch):
    hits = scores.argmax(-1) == batch["labels"]
    return {
        "loss": entropy(scores, batch),
        "rows": len(scores),
        "layers": 4,
        "tokens": batch["mask"].sum(),
        "hits": hits.sum(),
        "per class": scores.detach().softmax(-1).sum((0, 1)),
        "per position": scores.detach().mean((0, 2)),
        "predictions": scores.argmax(-1),
        "time-major": scores.detach().transpose(0, 1),
        "names": batch["name"],
        "kind": "tokens",
        "pair": (scores.detach().max(), scores.detach().std()),
    }


def logs(self, scores, batch):
    loss, tokens = entropy(scores, batch), batch["mask"].sum()
    hits = (scores.argmax(-1) == batch["labels"]).sum()
    self.log("loss", loss, on_epoch=True, batch_size=int(tokens))
    self.log_dict({"tokens": tokens.float(), "rows": float(len(scores)), "perplexity": loss.exp()})
    self.log("accuracy", hits / tokens, on_epoch=True, batch_size=len(scores))
    self.log("hits", hits.float(), on_epoch=True, reduce_fx="sum")
    self.log("lowest", scores.min(), on_epoch=True, reduce_fx="max")
    self.log("read", loss.item())
    self.log("perplexity in Python", math.exp(loss.item()))
    picked = batch["labels"] >= 0
    self.log("picked", (scores.argmax(-1)[picked] == batch["labels"][picked]).float().mean())
    self.log("read perplexity", loss.exp().item())
    self.log("ratio", scores.abs().sum() / scores.square().sum())
    self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
    return loss


def python_arithmetic(self, scores, batch):
    loss, positive = entropy(scores, batch), (scores > 0).sum().item()
    self.log_dict({"positive": float(positive), "for each row": positive / len(scores), "twice": 2 * loss.item()})
    self.log("summed", scores.abs().sum().item() / len(scores))
    return loss


def rare_hits(self, scores, batch):
    hits = (scores[:, 0].argmax(-1) == batch["labels"][:, 0]).sum().item()
    self.log_dict({"accuracy": hits / len(scores), "of tokens": hits / batch["mask"].sum().item()})
    return {"loss": entropy(scores, batch), "hits": hits}


def zero_at_first(self, scores, batch):
    self.log("seen", float(self.global_step * len(scores)))
    return entropy(scores, batch)


def now_and_then(self, scores, batch):
    loss = entropy(scores, batch)
    if self.global_step % 2:
        self.log_dict({"total": scores.abs().sum(), "rows": float(len(scores))})
    return loss


def with_metrics(self):
    self.f1 = torchmetrics.F1Score("multiclass", num_classes=8, average="macro", ignore_index=-100)
    self.mean, self.top, self.total = (
        torchmetrics.MeanMetric(),
        torchmetrics.MaxMetric(),
        torchmetrics.SumMetric(sync_on_compute=False),
    )
    kinds = (torchmetrics.Precision, torchmetrics.Recall)
    self.both = torchmetrics.MetricCollection([k("multiclass", num_classes=8, average="macro") for k in kinds])


def metrics(self, scores, batch):
    loss = entropy(scores, batch)
    self.log("returned", self.f1(scores.transpose(1, 2), batch["labels"]))
    self.mean(loss), self.top.update(loss), self.total.update(len(scores))
    self.log_dict(self.both(scores[:, 0], batch["y"][:, 0].argmax(-1)))
    self.log_dict({"f1": self.f1, "mean": self.mean}, on_step=True, on_epoch=True)
    self.log_dict({"top": self.top, "total": self.total}, on_step=False, on_epoch=True)
    return loss


def with_lists(self):
    self.losses, self.predictions, self.names, self.last = [], [], [], {}


def keeps(self, scores, batch):
    loss = entropy(scores, batch)
    self.losses.append(loss.item())
    self.predictions.append({"best": scores.argmax(-1), "loss": loss.detach()})
    self.names.extend(batch["name"])
    self.last["scores"], self.latest = scores.detach(), loss.detach().exp()
    return loss


CASES = {
    "outputs": (outputs, None, ()),
    "logs": (logs, None, ()),
    "arithmetic in Python": (python_arithmetic, None, ()),
    "counts that are zero in the trial": (rare_hits, None, ()),
    "zero at first": (zero_at_first, None, ()),
    "now and then": (now_and_then, None, ()),
    "metrics": (metrics, with_metrics, ()),
    "lists and attributes": (keeps, with_lists, ("losses", "predictions", "names", "last", "latest")),
}


def reported(name, batch_size):
    step, prepare, kept = CASES[name]
    data = examples(max(4 * batch_size - 2, 16), empty=(9,))
    assert_cut(same_as_stock(partial(Tokens, step, prepare), data, kept=kept, batch_size=batch_size), batch_size)


@pytest.mark.parametrize("batch_size", [2, 11])
@pytest.mark.parametrize("name", CASES)
def test_reports_are_the_whole_batchs(name, batch_size):
    launch(2, reported, name, batch_size)


def uncombinable():
    def step(self, scores, batch):
        loss = entropy(scores, batch)
        self.log_dict({"loss": loss, "perplexity": round(math.exp(loss.item()), 1)})
        return loss

    ours, stock = twins(partial(Tokens, step))
    assert_close(ours.weights, stock.weights)
    assert ours.largest == [1, 1, 1]
    if dist.get_rank() == 0:
        assert_close([line["loss"] for line in ours.logs], [line["loss"] for line in stock.logs])
        (warning,) = ours.warnings
        assert "`perplexity`" in warning


def test_a_report_that_does_not_combine_is_named_once_and_costs_no_speed():
    launch(2, uncombinable)


def test_the_loss_of_a_row_without_targets_is_never_nan():
    launch(2, finite)


def finite():
    def step(self, scores, batch):
        loss = entropy(scores, batch)
        assert torch.isfinite(loss) and math.isfinite(loss.item())
        return loss

    assert_cut(same_as_stock(partial(Tokens, step), examples(empty=(0, 3, 12))))


def deep():
    def lengthen(self):
        self.layers.extend(Residual() for _ in range(30))

    def step(self, scores, batch):
        return logs(self, scores, batch) + 0.1 * self.inner.square().mean()

    def with_hook(self):
        lengthen(self)
        self.layers[3].up.register_forward_hook(lambda *args: setattr(self, "inner", args[2]))
        self.configure_optimizers = lambda: torch.optim.SGD(self.parameters(), 0.01)

    assert_cut(same_as_stock(partial(Tokens, step, with_hook)))


def test_reports_and_a_loss_on_an_inner_tensor_of_a_deep_model():
    launch(2, deep)
