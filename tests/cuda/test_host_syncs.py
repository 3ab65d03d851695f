"""How often the host waits for the device in a steady step."""

import contextlib
from collections import Counter

import lightning.pytorch as pl
import pytest
import torch.distributed as dist

from tests.fake_cuda.harness import host_syncs, launch_cuda
from tests.utils.cuda_training import Tied, build, describe, fit_on_cuda, tokens
from tests.utils.models import Stack, regression

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_workers")]


class Counting(pl.Callback):
    """Counts from the start of the sixth batch to the start of the seventh."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 5:
            self.stack = contextlib.ExitStack()
            self.found = self.stack.enter_context(host_syncs())
        if index == 6:
            self.stack.close()


class Logging(Stack):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx))
        return loss


def syncs(setting, make=Logging, data=regression):
    """By line of the source. `setting` mixes the strategy's options with two of the Trainer's."""
    options, counting = dict(setting), Counting()
    flags = {name: options.pop(name) for name in ("precision", "gradient_clip_val") if name in options}
    batches = data(7 * dist.get_world_size() // options["pipeline_parallel_size"], rows=4)
    fit_on_cuda(build(make), batches, options, callbacks=[counting], **flags)
    return Counter(counting.found)


@pytest.mark.parametrize(
    "setting",
    [
        {"precision": "bf16-true", "pipeline_parallel_size": 2, "activation_checkpointing": True},
        {"precision": "bf16-true", "pipeline_parallel_size": 1, "sharding_stage": 2},
        {"precision": "bf16-mixed", "pipeline_parallel_size": 2, "gradient_clip_val": 0.1},
        {"precision": "bf16-mixed", "pipeline_parallel_size": 1, "gradient_clip_val": 0.1},
    ],
    ids=describe,
)
def test_there_is_none_in_bf16(setting):
    assert launch_cuda(2, syncs, setting) == [{}, {}]


@pytest.mark.parametrize("parts", [1, "auto"])
def test_a_language_model_has_none(parts):
    setting = {"precision": "bf16-true", "pipeline_parallel_size": 2, "num_microbatches": parts}
    assert launch_cuda(2, syncs, setting, Tied, tokens) == [{}, {}]


@pytest.mark.parametrize("precision", ["16-true", "16-mixed"])
def test_float16_has_one_to_look_for_an_overflow(precision):
    for found in launch_cuda(2, syncs, {"precision": precision, "pipeline_parallel_size": 2}):
        assert found.total() == 1, found


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_offload_has_two_for_a_bucket_and_none_for_each_parameter(precision):
    for found in launch_cuda(
        2, syncs, {"precision": precision, "pipeline_parallel_size": 1, "offload_optimizer": True}
    ):
        assert 1 <= found.total() <= 2, found


class Hooked(Logging):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.trainer.strategy.grad_norm())


@pytest.mark.parametrize("size", [2, 1], ids=["pipeline", "replicas"])
def test_a_hook_before_the_update_adds_none(size):
    setting = {"precision": "bf16-true", "pipeline_parallel_size": size, "bucket_cap_mb": 0.0005}
    assert launch_cuda(2, syncs, setting, Hooked) == [{}, {}]


class Assigning(Logging):
    def on_before_optimizer_step(self, optimizer):
        self.head.weight.grad = self.head.weight.detach().sign()


def test_assigning_a_whole_gradient_has_none():
    assert launch_cuda(2, syncs, {"pipeline_parallel_size": 1}, Assigning) == [{}, {}]
