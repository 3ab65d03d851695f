"""Training a module twice: with `strategy="pp_sharding"` and the Trainer's defaults, and under stock Lightning."""

import copy
import itertools
import logging
import warnings
from dataclasses import dataclass
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric.utilities.rank_zero import rank_zero_module
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_pp import PipelineShardingStrategy
from lightning_pp.strategy.batch_parts import BatchParts
from tests.utils.models import Stack
from tests.utils.training import make_trainer, weights

ROWS_SEEN, EVENTS = [], []


def examples(count=24, padded_from=0, empty=(), seed=1):
    """Rows of 5 tokens. Those from `padded_from` on have padding, and the `empty` ones nothing else."""
    generator, rows = torch.Generator().manual_seed(seed), []
    for index in range(count):
        length = (
            0 if index in empty else 5 if index < padded_from else int(torch.randint(1, 6, (), generator=generator))
        )
        mask = torch.arange(5) < length
        rows.append(
            {
                "x": torch.randn(5, 8, generator=generator),
                "y": torch.randn(5, 8, generator=generator),
                "labels": torch.randint(8, (5,), generator=generator).masked_fill(~mask, -100),
                "mask": mask.long(),
                "name": f"row {index}",
            }
        )
    return rows


class Tokens(Stack):
    """Its step is `step(self, scores, batch)`, with 8 scores for each token. `prepare(self)` may add to the module."""

    def __init__(self, step, prepare=None):
        super().__init__(depth=2)
        self.head, self.step = nn.Linear(8, 8), step
        self.register_buffer("classes", torch.linspace(0.5, 2, 8))
        if prepare:
            prepare(self)

    def training_step(self, batch, batch_idx):
        return self.step(self, self(batch["x"]), batch)


@dataclass
class Outcome:
    """`largest` has the rows of the largest micro-batch of each optimizer step.

    `most_ahead` is the number of steps that were under way together.
    """

    model: nn.Module
    weights: dict
    outputs: list
    logs: list
    largest: list
    warnings: list
    report: str
    most_ahead: int


def train(make, data, strategy, options, package, batch_size, shuffle, outputs, **flags):
    package.seed_everything(0, verbose=False)
    EVENTS.clear()
    model, logs, returned, largest = make(), [], [], []

    class Recording(package.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            logs.append(dict(metrics))

    class Outputs(package.Callback):
        def on_train_batch_end(self, trainer, module, output, *_):
            returned.append(output)

    class Sizes(package.Callback):
        def on_before_optimizer_step(self, *_):
            largest.append(max(ROWS_SEEN))
            ROWS_SEEN.clear()

    def training_step(batch, *args):
        ROWS_SEEN.append(len(next(iter(batch.values())) if isinstance(batch, dict) else batch[0]))
        EVENTS.append(1)
        output = type(model).training_step(model, batch, *args)
        EVENTS.append(-1)
        return output

    model.training_step = training_step
    flags = {"logger": Recording(), "log_every_n_steps": 1, **flags}
    flags["callbacks"] = [Sizes(), *[Outputs()] * outputs, *copy.deepcopy(flags.get("callbacks", []))]
    if strategy:
        chosen = PipelineShardingStrategy(**options) if options else "pp_sharding"
        trainer, sampler = make_trainer(package=package, strategy=chosen, **flags), None
    else:  # With the sampler that DDP would have on one replica.
        trainer = make_trainer(package=package, strategy="auto", devices=1, **flags)
        sampler = DistributedSampler(data, 1, 0) if shuffle else None
    if strategy and not shuffle:
        sampler = DistributedSampler(data, 1, 0, shuffle=False)
    lines, handler, log = [], logging.Handler(), rank_zero_module.log
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # Batches are cut as finely as those of a large model, since parts of one row are the hardest.
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(BatchParts, "count", lambda *args: args[-1]):
        warnings.simplefilter("always")
        trainer.fit(model, DataLoader(copy.deepcopy(data), batch_size=batch_size, sampler=sampler))
    log.removeHandler(handler)
    ours = [str(w.message) for w in caught if "lightning_pp" in w.filename]
    state = weights(trainer) if strategy else model.state_dict()
    return Outcome(model, state, returned, logs, largest, ours, "\n".join(lines), max(itertools.accumulate(EVENTS)))


def assert_close(actual, expected):
    """Like torch's, for trees that hold strings too."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            try:
                assert_close(actual[key], expected[key])
            except AssertionError as error:
                raise AssertionError(f"{key}: {error}") from None
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), (actual, expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs)
    elif isinstance(expected, str) or expected is None:
        assert actual == expected
    else:
        assert type(actual) is type(expected), (actual, expected)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def twins(make, data=None, options=None, *, package=pl, batch_size=8, shuffle=True, outputs=True, **flags):
    """Our outcome and stock Lightning's. Without `shuffle`, the loader has a sampler that keeps the order."""
    settings = examples() if data is None else data
    ours = train(make, settings, True, options, package, batch_size, shuffle, outputs, **flags)
    return ours, train(make, settings, False, None, package, batch_size, shuffle, outputs, **flags)


def same_as_stock(make, data=None, options=None, *, kept=(), **flags):
    """Compare weights, buffers, outputs, logs and the `kept` attributes, and return our outcome."""
    ours, stock = twins(make, data, options, **flags)
    pl.seed_everything(0, verbose=False)
    initial = make().state_dict()
    assert max((stock.weights[name].float() - value.float()).abs().max() for name, value in initial.items()) > 1e-3
    assert_close(ours.weights, stock.weights)
    assert_close(ours.outputs, stock.outputs)
    if dist.get_rank() == 0:
        assert_close(ours.logs, stock.logs)
    for name in kept:
        assert_close(getattr(ours.model, name), getattr(stock.model, name))
    return ours


def assert_cut(outcome, batch_size=8):
    assert max(outcome.largest) < batch_size, (outcome.largest, outcome.warnings)
    if dist.get_rank() == 0:
        assert outcome.warnings == []
        assert "Batches are cut, and the result is that of whole batches." in outcome.report


def assert_whole(outcome, cause, batch_size=8):
    assert outcome.largest[-1] == batch_size
    if dist.get_rank() == 0:
        (warning,) = outcome.warnings
        assert "stay whole" in warning and cause in warning and "accumulate_grad_batches" in warning, warning
