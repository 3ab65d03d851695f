"""The learning rate finder, a model compiled whole and forked ranks, against stock Lightning."""

from unittest import mock

import pytest
import torch

from lightning_pp import UnsupportedError
from tests.fake_cuda.harness import launch_cuda
from tests.utils.cuda_training import check_cuda_parity, cuda_trainer
from tests.utils.like_ddp import assert_close
from tests.utils.lr_search import in_mid_run, run
from tests.utils.models import Stack, regression
from tests.utils.spawned import Model, train, without_rank
from tests.utils.training import loader

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_workers")]


def test_the_learning_rate_finder():
    flags = {"accelerator": "cuda", "use_distributed_sampler": False, "limit_train_batches": 4}
    (expected,) = launch_cuda(1, run, in_mid_run, "auto", **flags)
    assert_close(launch_cuda(2, run, in_mid_run, {"num_microbatches": 1}, **flags), [expected] * 2)


class Compiled(Stack):
    def configure_model(self):
        self.compile(backend="aot_eager")


def compiled():
    check_cuda_parity(Compiled, regression(3), {"pipeline_parallel_size": 2, "num_microbatches": 2})
    with pytest.raises(UnsupportedError, match="CUDA graphs"):
        cuda_trainer({}).fit(torch.compile(Stack(), backend="cudagraphs"), loader(regression()))


def test_a_model_compiled_whole():
    launch_cuda(2, compiled)


def forked():
    """The fake device counts as initialised from the start, but survives a fork."""
    with mock.patch("lightning.pytorch.strategies.launchers.multiprocessing._check_bad_cuda_fork"):
        actual = train(Model, "pp_sharding_notebook", 2, accelerator="cuda", evaluate=False)
    torch.testing.assert_close(actual, train(Model, "auto", 1, evaluate=False), rtol=1e-5, atol=2e-6)


@pytest.mark.fake_cuda
def test_a_notebooks_ranks():
    launch_cuda(1, without_rank, forked, init=False)
