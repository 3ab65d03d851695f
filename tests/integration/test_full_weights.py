"""`full_weights()` gives the whole model, and reading another rank's weight outside it is an error."""

from pathlib import Path

import pytest
import torch

from lightning_pp import PipelineError
from lightning_pp.tensors.placeholder import is_placeholder
from tests.utils.harness import launch
from tests.utils.models import gpt2, text
from tests.utils.training import assert_same, fit, reference

TWO = {"pipeline_parallel_size": 2}


def export():
    torch.manual_seed(0)
    model = gpt2()
    trainer = fit(model, text(2), {**TWO, "num_microbatches": 2, "timeout": 3})
    with pytest.raises(PipelineError, match=r"model\.transformer\..*full_weights"):
        model.model.save_pretrained(f"half{trainer.global_rank}")
    assert not list(Path().glob("half*/*.safetensors"))
    with trainer.strategy.full_weights():
        if trainer.is_global_zero:
            model.model.save_pretrained("whole")
    assert any(is_placeholder(parameter) for parameter in model.parameters())
    if trainer.is_global_zero:
        torch.manual_seed(0)
        plain = gpt2()
        reference(plain, text(2), 2)
        assert_same(type(plain.model).from_pretrained("whole").state_dict(), plain.model.state_dict())
        with pytest.raises(PipelineError, match="Enter it on every rank"), trainer.strategy.full_weights():
            pass
        with pytest.raises(PipelineError, match="Run it on every rank"):
            model.model(torch.tensor([[1]]))


def test_the_whole_model_after_fit_and_errors_outside_the_context():
    launch(2, export)
