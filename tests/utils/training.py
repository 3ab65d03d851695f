"""Training a module under the strategy, and by plain PyTorch on the same micro-batches."""

import copy
import logging
from collections.abc import Mapping

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from lightning_pp import PipelineShardingStrategy

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def make_trainer(options=None, package=pl, **flags):
    """A quiet CPU Trainer on all ranks of the test. `options` are the strategy's; `flags` may name another strategy."""
    logging.getLogger(package.__name__).setLevel(logging.ERROR)
    defaults = {"accelerator": "cpu", "devices": dist.get_world_size(), "max_epochs": 1, "num_sanity_val_steps": 0}
    if "strategy" not in flags:
        flags["strategy"] = PipelineShardingStrategy(**(options or {}))
    return package.Trainer(**{**QUIET, **defaults, **flags})


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class InOrder(Stream):
    def __len__(self):
        return len(self.batches)


def loader(batches, replica=0, replicas=1):
    """Ready-made batches, dealt out to the replicas in turn. Lightning gives a stream no sampler."""
    return DataLoader(InOrder(batches[replica::replicas]), batch_size=None, collate_fn=lambda batch: batch)


def weights(trainer):
    with trainer.strategy.full_weights():
        return {name: value.clone() for name, value in trainer.lightning_module.state_dict().items()}


def fit(model, batches, options, **flags):
    """Train under the strategy, whose `options` must give `pipeline_parallel_size`. Returns the Trainer."""
    size = options["pipeline_parallel_size"]
    trainer = make_trainer(options, **flags)
    trainer.fit(model, loader(batches, dist.get_rank() // size, dist.get_world_size() // size))
    return trainer


def split(batch, count):
    """Cut a tensor, or a flat tuple or dict of tensors, without the package's help."""
    if isinstance(batch, torch.Tensor):
        return list(batch.tensor_split(min(count, len(batch))))
    values = list(batch.values() if isinstance(batch, Mapping) else batch)
    parts = zip(*(split(value, count) for value in values), strict=True)
    return [dict(zip(batch, part, strict=True)) if isinstance(batch, Mapping) else part for part in parts]


def rows(batch):
    return len(
        batch
        if isinstance(batch, torch.Tensor)
        else next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    )


def reference(model, batches, microbatches=1, replicas=1, accumulate=1, weight=rows, clip=None, cut=split):
    """Train `model` by gradient accumulation in plain PyTorch, with DDP's rules for replicas and buffers."""
    model.log = model.log_dict = lambda *args, **kwargs: None
    configured = model.configure_optimizers()
    (optimizer,), _ = configured if isinstance(configured, tuple) else ([configured], [])
    steps = len(batches) // replicas
    for index in range(steps):
        before = [buffer.clone() for buffer in model.buffers()]
        for replica in reversed(range(replicas)):  # The first replica's buffers are the ones that last.
            for buffer, value in zip(model.buffers(), before, strict=True) if replicas > 1 else ():
                buffer.data.copy_(value)
            parts = cut(batches[index * replicas + replica], microbatches)
            total = sum(float(weight(part)) for part in parts)
            for part in parts:
                output = model.training_step(part, index)
                loss = output["loss"] if isinstance(output, Mapping) else output
                if weight(part):
                    (loss * (float(weight(part)) / total / replicas / accumulate)).backward()
        if (index + 1) % accumulate == 0 or index + 1 == steps:
            if clip:
                clip(model.parameters())
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def assert_same(actual, expected, initial=None):
    """Equal to fp32 rounding. With `initial`, the comparison must also be able to tell training from none."""
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, dict(expected), rtol=1e-5, atol=2e-6)
    if initial is not None:
        assert any(((expected[name].float() - initial[name].float()).abs() > 1e-3).any() for name in initial)


def from_rank_zero(compute):
    """`compute()` on every rank, at the cost of one call."""
    box = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


def check_parity(make, batches, options, *, accumulate=1, weight=rows, clip=None, cut=split, **flags):
    """Train `make()` under the strategy and by plain PyTorch, compare the weights, and return the Trainer."""
    options = {"num_microbatches": 4, **options}
    pl.seed_everything(0, verbose=False)
    model = make()
    initial = {name: value.clone() for name, value in model.state_dict().items()}
    trainer = fit(model, copy.deepcopy(batches), options, accumulate_grad_batches=accumulate, **flags)
    actual = weights(trainer)

    def plain():
        pl.seed_everything(0, verbose=False)
        counts = options["num_microbatches"], trainer.strategy.data_parallel_size, accumulate
        return reference(make(), copy.deepcopy(batches), *counts, weight, clip, cut)

    expected = from_rank_zero(plain)
    if trainer.strategy.data_parallel_rank == 0 or not any(True for _ in model.buffers()):
        assert_same(actual, expected, initial)
    return trainer


def parity(*args, **kwargs):
    """`check_parity` as the function of a `launch`, which cannot return a Trainer."""
    check_parity(*args, **kwargs)
