import os
import sys

import pytest
import torch

from tests.utils.harness import sharing_workers

torch.set_num_threads(1)


def pytest_collection_finish():
    """The workers' server imports the model libraries only for a run whose test files use them."""
    if "transformers" in sys.modules:
        models = ["bert", "gpt2", "llama", "mixtral", "resnet", "t5", "vit"]
        os.environ["TESTS_PRELOAD"] = " ".join(["peft", *(f"transformers.models.{m}.modeling_{m}" for m in models)])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Before `-m` selects: without a GPU, the tests marked `gpu` are tests on the fake device."""
    for item in items:
        if not torch.cuda.is_available() and item.get_closest_marker("gpu"):
            item.add_marker("fake_cuda")
        elif torch.cuda.is_available() and item.get_closest_marker("fake_cuda"):
            item.add_marker(pytest.mark.skip(reason="the fake CUDA device needs a CPU-only build of torch"))


@pytest.fixture(scope="module")
def shared_workers():
    """The tests of a file run on the same worker processes. After a failure or a hang, the next test gets new ones."""
    with sharing_workers():
        yield
