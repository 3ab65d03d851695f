"""Stage 3 on the device: no race, and no deadlock where each NCCL operation blocks its rank."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_pp.sharding.shard_server import ShardServer
from tests.fake_cuda.harness import launch_cuda
from tests.utils.cuda_training import Tied, build, check_cuda_parity, cuda_trainer, fit_on_cuda, to, tokens
from tests.utils.models import regression
from tests.utils.training import assert_same, loader, weights
from tests.utils.zero3 import ALONE, PIPELINE, ROUTES, Routed

pytestmark = [pytest.mark.fake_cuda, pytest.mark.usefixtures("shared_workers")]


class Watched(Routed):
    """It validates, and rank 0 alone reads a weight before a collective."""

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx), sync_dist=True, batch_size=1)

    def on_train_batch_end(self, *args):
        if self.trainer.is_global_zero:
            assert self.layers[0].up.weight.norm() > 0
        self.all_gather(torch.ones(1, device=self.device))


class Aside(Routed):
    """Its blocks run on a stream of its own."""

    def training_step(self, batch, batch_idx):
        home, stream = torch.cuda.current_stream(), torch.cuda.Stream()
        stream.wait_stream(home)
        with torch.cuda.stream(stream):
            output = self(batch[0])
        home.wait_stream(stream)
        for tensor, user in ((batch[0], stream), (output, home)):
            tensor.record_stream(user)
        return F.mse_loss(output, batch[1])


def without_a_pipeline():
    check_cuda_parity(Watched, ROUTES, {**ALONE, "num_microbatches": 2, "sharding_layout": "parameter"})
    check_cuda_parity(Aside, regression(), ALONE)


def test_without_a_pipeline():
    launch_cuda(2, without_a_pipeline, worst=True, limit=90)


def with_a_pipeline():
    check_cuda_parity(Watched, ROUTES, {**PIPELINE, "num_microbatches": 2, "schedule": "1f1b"})
    check_cuda_parity(Tied, tokens(), {**PIPELINE, "num_microbatches": 2, "schedule": "zero_bubble_v"})


def test_with_a_pipeline():
    launch_cuda(4, with_a_pipeline, worst=True, limit=120)


def in_half_precision():
    options, flags = {**ALONE, "offload_optimizer": True, "state_dict_type": "sharded"}, {"precision": "bf16-true"}
    expected = weights(fit_on_cuda(build(Tied), tokens(), {**options, "sharding_stage": 2}, max_epochs=2, **flags))
    fit_on_cuda(build(Tied), tokens(), options, **flags).save_checkpoint("half")
    trainer, model = cuda_trainer(options, max_epochs=2, **flags), build(Tied)
    with contextlib.ExitStack() as stack:
        patch = mock.patch.object(ShardServer, "fetch", None)  # Steps must not go through the host.
        model.on_train_start = lambda: stack.enter_context(patch)
        trainer.fit(model, loader(tokens(), dist.get_rank(), 2), ckpt_path="half")
    assert_same(to("cpu", weights(trainer)), to("cpu", expected))


def test_half_precision_resumes():
    launch_cuda(2, in_half_precision, limit=90)
