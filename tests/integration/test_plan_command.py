import copy
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_pp import PipelineError, UnsupportedError, plan
from lightning_pp.tensors.placeholder import is_placeholder
from tests.utils import internals, models
from tests.utils.harness import launch
from tests.utils.projects import Causal, write
from tests.utils.training import fit

LLAMA_70B = """\
model:
  class_path: tests.utils.projects.Causal
  init_args:
    config: {vocab_size: 128256, hidden_size: 8192, intermediate_size: 28672, num_hidden_layers: 80,
             num_attention_heads: 64, num_key_value_heads: 8}
trainer: {precision: bf16-true, devices: 8, num_nodes: 4}
"""


class Allocations(TorchDispatchMode):
    """The largest tensor with memory that any operator has returned."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        real = [leaf.numel() for leaf in tree_leaves(result) if type(leaf) is torch.Tensor and not leaf.is_meta]
        self.largest = max([self.largest, *real])
        return result


def build(kind, optimizer):
    torch.manual_seed(0)
    if kind == "tied":
        model = models.llama(tie_word_embeddings=True, vocab_size=256, hidden_size=32, intermediate_size=128)
    else:
        model = models.Stack(depth=8, width=64)
    if kind == "frozen":
        for layer in model.layers:
            layer.up.requires_grad_(False)
    model.configure_optimizers = partial(make_optimizer, optimizer, model)
    return model


def make_optimizer(name, model):
    return getattr(torch.optim, name)(model.parameters(), lr=1e-3)


def measure(kind, optimizer, precision, options):
    model = build(kind, optimizer)
    fit(model, models.text() if kind == "tied" else models.regression(), options, precision=precision)
    real = [tensor.untyped_storage() for tensor in model.parameters() if not is_placeholder(tensor)]
    weights = sum({storage.data_ptr(): storage.nbytes() for storage in real}.values())
    return weights + sum(internals.held_bytes(model).values())


@pytest.mark.parametrize(
    ("kind", "optimizer", "precision", "devices", "options"),
    [
        ("plain", "AdamW", "32-true", 2, {"pipeline_parallel_size": 2}),
        ("plain", "AdamW", "bf16-true", 4, {"pipeline_parallel_size": 2, "sharding_stage": 2}),
        ("tied", "Adam", "32-true", 2, {"pipeline_parallel_size": 2}),
        ("frozen", "Adagrad", "bf16-true", 2, {"pipeline_parallel_size": 1, "grad_dtype": "bf16"}),
        ("plain", "Adafactor", "32-true", 2, {"pipeline_parallel_size": 1, "offload_optimizer": True}),
    ],
)
def test_memory_is_within_a_tenth_of_a_measured_run(kind, optimizer, precision, devices, options):
    ranks = plan(build(kind, optimizer), devices=devices, precision=precision, **options).ranks
    estimates = [rank.weights + rank.gradients + rank.optimizer + rank.host for rank in ranks]
    measured = launch(devices, measure, kind, optimizer, precision, options)
    assert estimates * (devices // len(ranks)) == pytest.approx(measured, rel=0.1)


def test_llama_70b_is_planned_without_allocating(tmp_path):
    with Allocations() as allocations:
        result = plan(write(tmp_path, LLAMA_70B), memory="80GB")
    assert allocations.largest < 1000
    assert "70.6 B parameters" in str(result) and "Activations are not included" in str(result)
    # Half weights and fp32 gradients, with Adam's state and the masters divided between four replicas.
    assert sum(rank.total for rank in result.ranks) == pytest.approx(70.55e9 * (6 + 12 / 4), rel=1e-3)
    assert result.fits and result.recommended == {"pipeline_parallel_size": 16}


def test_from_pretrained_needs_only_the_configuration(tmp_path):
    hf.LlamaConfig(**models.SIZES, vocab_size=4096, dtype="bfloat16").save_pretrained(tmp_path)
    with Allocations() as allocations:
        (rank,) = plan(Causal(pretrained=str(tmp_path)), devices=1).ranks
    assert allocations.largest < 1000
    count = sum(parameter.numel() for parameter in models.llama(vocab_size=4096).parameters())
    assert rank.weights == pytest.approx(2 * count, rel=1e-3)
    with pytest.raises(OSError):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path)


class Reading(models.Trained):
    def configure_model(self):
        widths = torch.linspace(16, 64, 4).int().tolist()
        self.layers = nn.ModuleList(nn.Linear(width, 10, bias=False) for width in widths)


def test_a_model_that_reads_tensors_while_it_is_built():
    result = plan(Reading(), devices=1)
    assert result.ranks[0].weights == 4 * 10 * (16 + 32 + 48 + 64)
    assert "freed at once" in str(result)


def test_the_module_is_left_unchanged():
    model = models.Stack()
    before = copy.deepcopy(model.state_dict())
    plan(model, devices=2, precision="bf16-true")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model._trainer is None


def test_idle_share_is_that_of_the_schedule():
    model = models.Trained()
    model.layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8)))
    assert plan(model, devices=4, schedule="1f1b", num_microbatches=5).idle_share == pytest.approx(3 / 8)
    window = {"num_microbatches": 1, "overlap_accumulation": True, "accumulate_grad_batches": 9}
    assert plan(model, devices=4, schedule="1f1b", **window).idle_share == pytest.approx(3 / 12)


def test_recommendations_grow_more_intrusive_and_fit():
    model, options = build("plain", "AdamW"), {"devices": 4, "pipeline_parallel_size": 1, "sharding_stage": 0}
    options["bucket_cap_mb"] = 0.01
    count = sum(parameter.numel() for parameter in model.parameters())
    for per_parameter, expected in [
        (21, {}),
        (13, {"sharding_stage": 1}),
        (10, {"sharding_stage": 2}),
        (6, {"pipeline_parallel_size": 4}),
        (3, {"pipeline_parallel_size": 4, "offload_optimizer": True}),
    ]:
        result = plan(model, memory=count * per_parameter, **options)
        assert result.fits and result.recommended == expected
        assert max(rank.total for rank in plan(model, **{**options, **expected}).ranks) <= count * per_parameter
    result = plan(model, memory=count // 2, **options)
    assert result.fits is False and "No options fit" in str(result)


class Broken(models.Trained):
    def configure_model(self):
        raise KeyError("vocabulary")


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="--devices"):
        plan(models.Stack())
    with pytest.raises(ValueError, match="80GB"):
        plan(models.Stack(), devices=2, memory="80")
    with pytest.raises(UnsupportedError, match="LBFGS"):
        plan(build("plain", "LBFGS"), devices=2)
    with pytest.raises(PipelineError, match=r"KeyError: 'vocabulary' \(.*test_plan_command.py, line"):
        plan(Broken(), devices=2)
