"""What is not supported is refused early, with the remedy, and what is done is reported."""

import json
import logging
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, StochasticWeightAveraging
from lightning.pytorch.plugins import Precision
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_pp import UnsupportedError
from tests.utils.harness import launch, launch_fresh
from tests.utils.models import Stack, pictures, regression, resnet
from tests.utils.training import fit, loader, make_trainer

pytestmark = pytest.mark.usefixtures("shared_workers")


class OwnBackward(Stack):
    def backward(self, loss):
        loss.backward()


class Lbfgs(Stack):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class Stray(Stack):
    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), nn.Parameter(torch.ones(1))], 0.1)


class Iterating(Stack):
    def training_step(self, dataloader_iter):
        pass


class CompiledInAHook(Stack):
    def on_train_start(self):
        self.compile(backend="eager")


class Scripted(Stack):
    def __init__(self):
        super().__init__()
        self.head = torch.jit.script(self.head)


class LearnedBatch(Stack):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * torch.ones(1, requires_grad=True), batch[1]


class Ragged(Stack):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return *batch, torch.zeros(3, 2)


class OwnPrecision(Precision):
    def optimizer_step(self, optimizer, model, closure, **kwargs):
        pass


REFUSALS = {
    "own backward": (OwnBackward, {}, {}, "on_before_backward"),
    "LBFGS": (Lbfgs, {}, {}, "such as AdamW"),
    "stray parameter": (Stray, {}, {}, "not a parameter of the LightningModule"),
    "dataloader_iter": (Iterating, {}, {}, r"training_step\(batch, batch_idx\)"),
    "compiled whole in a hook": (CompiledInAHook, {}, {}, r"block\.compile\(\)"),
    "scripted module": (Scripted, {}, {}, "`head` is a TorchScript module"),
    "ragged batch": (Ragged, {"num_microbatches": 2}, {}, r"batch\[2\]` has 3 rows.*num_microbatches=1"),
    "unknown split point": (Stack, {"split_points": ["layer.2"]}, {}, r"nearest names are 'layers\.2'"),
    "empty stage": (Stack, {"split_points": ["first"]}, {}, "without parameters"),
    "too many stages": (Stack, {"schedule": "interleaved", "stages_per_rank": 20}, {}, "too few for 40 stages"),
    "own precision plugin": (Stack, {}, {"plugins": [OwnPrecision()]}, "takes over optimizer_step"),
    "timed validation": (Stack, {}, {"val_check_interval": "00:00:01:00"}, "in batches"),
    "StochasticWeightAveraging": (Stack, {}, {"callbacks": [StochasticWeightAveraging(0.1)]}, "WeightAveraging"),
    "ModelPruning": (Stack, {}, {"callbacks": [ModelPruning("l1_unstructured")]}, "single device"),
    "saving on exceptions": (
        Stack,
        {},
        {"callbacks": [ModelCheckpoint(save_on_exception=True)], "enable_checkpointing": True},
        "every_n",
    ),
}


def refused(name):
    make, options, flags, remedy = REFUSALS[name]
    with pytest.raises((UnsupportedError, ValueError), match=remedy):
        fit(make(), regression(), {"pipeline_parallel_size": 2, **options}, **flags)


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_the_remedy(name):
    launch(2, refused, name)


def indivisible_devices():
    with pytest.raises(ValueError, match="does not divide the 2 device"):
        make_trainer({"pipeline_parallel_size": 3})


def test_a_pipeline_size_that_does_not_divide_the_devices_is_refused():
    launch(2, indivisible_devices)


def own_sampler():
    data = TensorDataset(*regression(1)[0])
    with pytest.raises(UnsupportedError, match="data_parallel_rank"):
        make_trainer().fit(Stack(), DataLoader(data, sampler=DistributedSampler(data)))


def test_a_sampler_over_all_ranks_is_refused():
    launch(2, own_sampler)


def learned_batch():
    fit(LearnedBatch(), regression(), {"pipeline_parallel_size": 2})


def test_a_batch_with_a_gradient_is_refused():
    for failure in launch(2, learned_batch, may_fail=True):
        assert "Move that computation into `training_step`" in failure.message


def start_up():
    trainer, lines = make_trainer({"pipeline_parallel_size": 2, "num_microbatches": 2, "schedule": "1f1b"}), []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("lightning.pytorch")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    trainer.strategy.record_timeline("step", step=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(resnet(), loader(pictures(6), dist.get_rank() // 2, 2))
    trace = json.loads(Path("step.json").read_text()) if trainer.is_global_zero else None
    assert Path("step.svg").exists()
    return "\n".join(lines), "\n".join(str(warning.message) for warning in caught), trace


def test_rank_zero_prints_the_plan_once_and_records_a_timeline():
    (text, warned, trace), *others = launch_fresh(4, start_up)
    assert text.count("2 pipeline rank(s) x 2 replica(s), schedule 1f1b") == 1
    assert text.count("parameters, stage") == 2 and "global batch size 16" in text and "as the options ask" in text
    assert warned.count("BatchNorm") == 1 and "changed the gradient by" in warned
    assert all("pipeline rank" not in text and "BatchNorm" not in warned for text, warned, _ in others)
    assert sum(event["ph"] == "X" and event["name"][0] in "FB" for event in trace["traceEvents"]) == 4 * 2 * 2
