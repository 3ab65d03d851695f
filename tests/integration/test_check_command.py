import copy
import multiprocessing
import os
import random
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pp import PipelineError, UnsupportedError, check
from lightning_pp.engine.engine import Engine
from tests.utils import models
from tests.utils.projects import YAML, valid_targets, write

DEFAULTS = {"time_limit": 120, "steps": 2}
LIMITS = {**DEFAULTS, "num_microbatches": 2}


def test_a_right_model_with_dropout_passes_and_is_left_unchanged():
    model = models.gpt2(resid_pdrop=0.1, embd_pdrop=0.1, attn_pdrop=0.1)
    before = copy.deepcopy(model.state_dict())
    result = check(model, models.text(), activation_checkpointing=True, **LIMITS)
    assert result.agrees and result.difference < 1e-5 and result.cutting_effect < 1e-5
    assert "2 pipeline rank(s)" in str(result) and "Dropout was turned off" in str(result)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_noise_is_neutralised_in_a_class_that_cannot_be_imported():
    class Noisy(models.Stack):
        def training_step(self, batch, batch_idx):
            x, y = batch
            level = torch.randint(1, 10, (len(x),))[:, None] * torch.rand(len(x), 1) * random.random()
            output = self(x + level * torch.randn_like(x))
            return F.mse_loss(output + torch.normal(torch.zeros_like(y), 0.5), y + torch.randn(y.shape))

    result = check(Noisy(), models.regression(), **LIMITS)
    assert result.agrees and result.cutting_effect < 1e-5


def normalised(width):
    return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh())


def normalised_stack():
    torch.manual_seed(0)
    return models.Stack(layer=normalised)


@pytest.mark.slow
def test_batch_norm_is_reported_and_the_remedy_works():
    model, data = normalised_stack(), models.regression(rows=8)
    result = check(model, data, **LIMITS)
    assert result.agrees and result.cutting_effect > 0.1 and result.cutting_matters
    assert "BatchNorm1d" in str(result) and "Without `num_microbatches`" in str(result)
    result = check(model, data, accumulate_grad_batches=2, **DEFAULTS)
    assert result.agrees and result.cutting_effect == 0 and not result.cutting_matters
    assert "Batches stay whole" in str(result) and "BatchNorm1d" in str(result)


def cancelling():
    """A bias goes into a norm, so its terms cancel. The norm's input is small, which makes them about 1e3."""
    torch.manual_seed(0)
    model = models.Stack(depth=1)
    model.head = nn.Sequential(nn.Conv1d(1, 2, 1), nn.InstanceNorm1d(2, eps=1e-12), nn.Flatten(), nn.Linear(16, 2))
    model.head[0].bias.data.zero_()
    model.head[0].register_forward_pre_hook(lambda _, inputs: inputs[0][:, None] * 1e-5)
    return model


@pytest.mark.parametrize(("fault", "agrees"), [(None, True), ("head.0.bias", False)])
@pytest.mark.slow
def test_a_gradient_that_is_only_rounding_is_excused_but_not_a_fault_in_it(monkeypatch, fault, agrees):
    train = Engine.train_batch

    def faulty(self, *args, **kwargs):
        outputs = train(self, *args, **kwargs)
        if self.model.mesh.rank == 1:
            self.model.optimizer.add(self.model.module.get_parameter(fault), torch.ones(2))
        return outputs

    if fault:
        monkeypatch.setattr(Engine, "train_batch", faulty)
    result = check(cancelling(), models.regression(rows=16), **LIMITS)
    assert result.agrees == agrees and (agrees or result.worst_parameter == fault), result
    assert ("Not counted: `head.0.bias`, whose" in str(result)) == agrees


def uneven_masks():
    data = models.text(masked=False)
    for batch in data:
        batch["labels"][0, 2:] = -100
    return data


@pytest.mark.parametrize("options", [{}, {"num_microbatches": 2}, {"microbatch_weight": valid_targets}])
@pytest.mark.slow
def test_uneven_masks_are_cut_exactly(options):
    result = check(models.llama(), uneven_masks(), **DEFAULTS, **options)
    assert result.agrees and result.cutting_effect < 1e-5
    assert "whole batches" in str(result) and "Batches are cut" in str(result)


def test_a_wrong_weight_is_reported():
    result = check(models.llama(), uneven_masks(), microbatch_weight=lambda batch: 1, **LIMITS)
    assert result.agrees and result.cutting_effect > 0.1


def test_a_cut_that_is_asked_for_is_compared_with_its_automatic_weights():
    model = normalised_stack()
    model.training_step = lambda batch, batch_idx: (model(batch[0]) - batch[1]).square().sum()
    result = check(model, models.regression(), **LIMITS)
    assert result.agrees and result.cutting_matters and "weighted as the loss counts" in str(result)


def test_a_small_fault_in_one_parameter_of_the_strategy_is_found(monkeypatch):
    train = Engine.train_batch

    def faulty(self, *args, **kwargs):
        outputs = train(self, *args, **kwargs)
        if self.model.mesh.rank == 1:
            self.model.optimizer.add(self.model.module.head.bias, torch.full((2,), 1e-3))
        return outputs

    monkeypatch.setattr(Engine, "train_batch", faulty)
    result = check(models.Stack(), models.regression(), **LIMITS)
    assert not result.agrees and result.worst_parameter == "head.bias" and "DIFFER" in str(result)


@pytest.mark.slow
def test_a_yaml_with_replicas_half_precision_and_accumulation(tmp_path):
    result = check(write(tmp_path, YAML), **LIMITS)
    assert result.agrees and result.cutting_effect < 1e-5
    assert "2 pipeline rank(s) x 2 replica(s)" in str(result) and "bf16-true" in str(result)


def test_a_pytorch_lightning_module_with_its_own_data_and_the_yaml_optimizer(tmp_path):
    path = write(tmp_path, "model: {width: 16}\noptimizer: {class_path: Adam, init_args: {lr: 1e-3}}")
    assert check(path, model_class="tests.utils.projects.Legacy", **LIMITS).agrees


def test_manual_optimization_is_refused_by_check_itself():
    model = models.Stack()
    model.automatic_optimization = False
    with pytest.raises(UnsupportedError, match=r"^`check` .* cannot judge manual optimization"):
        check(model, models.regression(), **LIMITS)


def test_a_refusal_is_shown_with_its_remedy():
    model = models.Stack()
    model.configure_optimizers = lambda: torch.optim.LBFGS(model.parameters())
    with pytest.raises(UnsupportedError, match=r"refuses.*LBFGS.*such as AdamW"):
        check(model, models.regression(), **LIMITS)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda model, x: model(x[:, :3]), r"fails without the strategy.*shapes.*models.py, line"),
        (lambda model, x: model(x)[7].sum(), r"fails under it: IndexError"),
        (lambda model, x: model(x).sum() * 0, "All gradients are zero"),
        (lambda model, x: model(x).sum() * torch.nan, "is not finite"),
        (lambda model, x: os._exit(1), "process died"),
    ],
)
def test_what_cannot_be_compared_is_never_passed(step, message):
    model = models.Stack()
    model.training_step = lambda batch, batch_idx: step(model, batch[0])
    with pytest.raises(PipelineError, match=message):
        check(model, models.regression(), **LIMITS)


def test_the_time_limit_ends_the_processes():
    model, before = models.Stack(), multiprocessing.active_children()
    model.on_train_start = lambda: time.sleep(600)
    with pytest.raises(PipelineError, match="did not finish in 1 s"):
        check(model, models.regression(), time_limit=1)
    assert multiprocessing.active_children() == before
