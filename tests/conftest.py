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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="module")
def shared_workers():
    """The tests of a file run on the same worker processes. After a failure or a hang, the next test gets new ones."""
    with sharing_workers():
        yield
