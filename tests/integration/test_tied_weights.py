"""Weights that two stages share."""

import pytest
import torch
from torch import nn

from tests.utils.harness import launch
from tests.utils.models import gpt2, text
from tests.utils.training import check_parity, fit, parity

pytestmark = pytest.mark.usefixtures("shared_workers")

TWO = {"pipeline_parallel_size": 2}


def tied():
    trainer = check_parity(gpt2, text(6), TWO)
    trainer = fit(trainer.lightning_module, text(100, rows=2), {**TWO, "num_microbatches": 2})
    return trainer.lightning_module.model.lm_head.weight.detach().clone()


def test_tied_copies_stay_bit_equal_on_stages_and_replicas():
    first, *others = launch(4, tied)
    assert all(torch.equal(first, other) for other in others)


def clip_norm(parameters):
    nn.utils.clip_grad_norm_(parameters, 0.1)


def clip_value(parameters):
    nn.utils.clip_grad_value_(parameters, 0.01)


@pytest.mark.parametrize(("algorithm", "value", "clip"), [("norm", 0.1, clip_norm), ("value", 0.01, clip_value)])
def test_clipping_and_accumulation_with_tied_weights(algorithm, value, clip):
    flags = {"gradient_clip_val": value, "gradient_clip_algorithm": algorithm}
    launch(4, parity, gpt2, text(10), TWO, accumulate=2, clip=clip, **flags)
