"""The check at start-up on a release of torch that has not been tested."""

import pytest
import torch

from lightning_pp import UnsupportedError
from lightning_pp.engine import self_test
from lightning_pp.replay import activations, patches, refs

pytestmark = pytest.mark.torch_versions


@pytest.fixture(autouse=True)
def untested_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "99.1.0")
    self_test.self_test.cache_clear()
    yield
    self_test.self_test.cache_clear()


def test_it_passes_here_and_leaves_no_trace():
    state, setattr_before = torch.get_rng_state(), torch.nn.Module.__setattr__
    with torch.inference_mode():
        self_test.check_torch()
    assert self_test.self_test.cache_info().currsize == 1
    assert torch.equal(torch.get_rng_state(), state) and torch.nn.Module.__setattr__ is setattr_before


@pytest.mark.parametrize(
    ("module", "name", "broken"),
    [
        pytest.param(patches, "function_patches", lambda session: [], id="autograd functions pass the recorder by"),
        pytest.param(refs, "_ONE_REFERENCE", 99, id="references are counted differently"),
        pytest.param(refs, "swap_tensor_impl", lambda a, b: None, id="tensors are not swapped"),
        pytest.param(activations, "run_backward", lambda roots, gradients: None, id="no backward pass"),
    ],
)
def test_a_torch_that_behaves_differently_is_refused(monkeypatch, module, name, broken):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(UnsupportedError, match=r"not been tested with torch 99\.1\.0.*Install torch 2\.11"):
        self_test.check_torch()


def test_a_tested_release_pays_nothing(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.13.0+cpu")
    self_test.check_torch()
    assert self_test.self_test.cache_info().currsize == 0
