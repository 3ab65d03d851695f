"""Trained weights equal plain PyTorch's, on unmodified models."""

import pytest

from tests.utils.harness import launch
from tests.utils.models import MODELS
from tests.utils.training import check_parity

pytestmark = pytest.mark.usefixtures("shared_workers")
SAMPLE = ("gpt2", "llama")


def train(name, replicas, options):
    make, data = MODELS[name]
    check_parity(make, data(3 * replicas), options)


@pytest.mark.parametrize(
    ("size", "replicas"), [(2, 1), (1, 2), *(pytest.param(*mesh, marks=pytest.mark.slow) for mesh in [(4, 1), (2, 2)])]
)
@pytest.mark.parametrize("name", MODELS)
def test_models_on_every_mesh(name, size, replicas):
    launch(size * replicas, train, name, replicas, {"pipeline_parallel_size": size, "schedule": "1f1b"})


@pytest.mark.parametrize("schedule", ["gpipe", "interleaved", "zero_bubble", "zero_bubble_v"])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.torch_versions] * (n in SAMPLE)) for n in MODELS])
def test_models_under_every_schedule(name, schedule):
    launch(2, train, name, 1, {"pipeline_parallel_size": 2, "schedule": schedule, "num_microbatches": 3})
