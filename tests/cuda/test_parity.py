"""Training on CUDA comes out as in plain PyTorch."""

import pytest

from tests.fake_cuda.harness import launch_cuda
from tests.utils.cuda_training import cuda_parity
from tests.utils.models import Stack, regression

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("shared_workers")]


@pytest.mark.parametrize("size", [2, 1], ids=["pipeline", "replicas"])
def test_the_defaults(size):
    launch_cuda(2, cuda_parity, Stack, regression(), {"pipeline_parallel_size": size})
