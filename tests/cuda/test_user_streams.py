"""Steps that use streams and non-blocking copies of their own, with all the waits that plain PyTorch needs."""

from functools import partial

import pytest
import torch

from tests.fake_cuda.harness import launch_cuda
from tests.utils.cuda_training import cuda_parity, describe
from tests.utils.models import Stack, regression
from tests.utils.steps import Step

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_workers")]

PIPELINE = {"pipeline_parallel_size": 2}
REPLICAS = {"pipeline_parallel_size": 1, "bucket_cap_mb": 0.002}


def all_layers_aside(self, x, y, _):
    """A stage ends inside the stream's context."""
    main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), self.first(x)
    side.wait_stream(main)
    x.record_stream(side)
    with torch.cuda.stream(side):
        x = self.through(x)
    main.wait_stream(side)
    x.record_stream(main)
    return self.loss(x, y)


def two_towers(self, x, y, _):
    """A stage ends after the context, but before the wait."""
    main, side, x = torch.cuda.current_stream(), torch.cuda.Stream(), self.first(x)
    side.wait_stream(main)
    x.record_stream(side)
    with torch.cuda.stream(side):
        left = self.layers[0](x)
    for layer in self.layers[1:]:
        x = layer(x)
    main.wait_stream(side)
    left.record_stream(main)
    return self.loss(x + left, y)


@pytest.mark.parametrize("options", [PIPELINE, REPLICAS, {**REPLICAS, "sharding_stage": 2}], ids=describe)
@pytest.mark.parametrize("step", [all_layers_aside, two_towers])
def test_blocks_on_another_stream(step, options):
    launch_cuda(2, cuda_parity, partial(Step, step), regression(6 // options["pipeline_parallel_size"]), options)


def download(self, x, y, _):
    host = (x := self.first(x)).detach().to("cpu", non_blocking=True)
    x = self.through(x)
    torch.cuda.synchronize()
    return self.loss(x + host.cuda(), y)


def download_into_a_buffer(self, x, y, _):
    host = torch.empty(x.shape, pin_memory=True)
    host.copy_((x := self.first(x)).detach(), non_blocking=True)
    x = self.through(x)
    torch.cuda.synchronize()
    return self.loss(x + host.cuda(), y)


@pytest.mark.parametrize("step", [download, download_into_a_buffer])
def test_a_non_blocking_download_that_a_later_stage_reads(step):
    launch_cuda(2, cuda_parity, partial(Step, step), regression(3), PIPELINE)


def on_another_stream(options):
    with torch.cuda.stream(torch.cuda.Stream()):
        cuda_parity(Stack, regression(), options)
    torch.cuda.synchronize()


@pytest.mark.parametrize("options", [PIPELINE, REPLICAS], ids=describe)
def test_a_whole_fit_on_another_stream(options):
    launch_cuda(2, on_another_stream, options)
