import pytest
import torch

from tests.utils.harness import sharing_workers

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="module")
def shared_workers():
    """The tests of a file run on the same worker processes. After a failure or a hang, the next test gets new ones."""
    with sharing_workers():
        yield
