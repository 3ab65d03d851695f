"""The sharded optimizer through the Trainer: schedules, optimizers, hooks and recomputation."""

import queue
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from lightning_pp import UnsupportedError
from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, gpt2, llama, regression, text
from tests.utils.precision import TINY_BUCKETS, check, exact_weights, matches_plain, train
from tests.utils.training import assert_same, parity, weights

pytestmark = pytest.mark.usefixtures("shared_workers")

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]


def options(size, stage, **more):
    return {"pipeline_parallel_size": size, "sharding_stage": stage, "bucket_cap_mb": TINY_BUCKETS, **more}


TIED = {
    "stage 2": (2, {}),
    "stage 1, released": (1, {"release_grads": True, "sharding_layout": "parameter"}),
}
tied_llama = partial(llama, tie_word_embeddings=True)


@pytest.mark.parametrize("name", TIED)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_tied_weights_and_changing_shapes(schedule, name):
    stage, more = TIED[name]
    chosen = options(2, stage, schedule=schedule, num_microbatches=3, **more)
    launch(4, parity, tied_llama, text(6), chosen, accumulate=2)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.slow
def test_tied_weights_and_changing_shapes_in_mixed_precision(schedule):
    launch(4, matches_plain, tied_llama, text(6), options(2, 2, schedule=schedule), "bf16-mixed")


@pytest.mark.parametrize(
    ("stage", "layout", "precision"), [(1, "flat", "bf16-true"), (2, "flat", "32-true"), (2, "parameter", "16-true")]
)
def test_sharding_groups(stage, layout, precision):
    chosen = options(1, stage, sharding_layout=layout, sharding_group_size=2)
    flags = {"accumulate": 2, "clip": partial(clip_grad_norm_, max_norm=0.5), "gradient_clip_val": 0.5}
    launch(4, matches_plain, Stack, regression(28), chosen, precision, **flags)


class Lars(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                trust = (param.norm() + 0.1) / (param.grad.norm() + 1e-3)
                velocity = self.state[param].setdefault("velocity", torch.zeros_like(param))
                param.sub_(velocity.mul_(0.9).add_(param.grad * trust), alpha=group["lr"])


def named_groups(model):
    """The first two groups are each empty on one pipeline rank."""
    groups = [
        {"name": "head", "params": model.head.named_parameters("head"), "lr": 0.03},
        {"name": "first", "params": model.first.named_parameters("first"), "weight_decay": 0.5},
        {"name": "layers", "params": model.layers.named_parameters("layers")},
    ]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3)


OPTIMIZERS = {
    "groups": named_groups,
    "fused": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, fused=True),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters(), lr=0.02),
    "muon": lambda model: torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.02),
    "lars": lambda model: Lars(model.parameters()),
}


class Optimized(Stack):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def configure_optimizers(self):
        return OPTIMIZERS[self.name](self)


@pytest.mark.parametrize(
    ("chosen", "precision"),
    [
        pytest.param(options(2, 2), "32-true", id="pipeline"),
        pytest.param(options(1, 1, offload_optimizer=True), "bf16-true", id="offloaded"),
    ],
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name, chosen, precision):
    launch(4, matches_plain, partial(Optimized, name), regression(12), chosen, precision)


def _flat(name):
    train(partial(Optimized, name), regression(2), options(1, 1, sharding_layout="flat"))


@pytest.mark.parametrize("name", ["adafactor", "muon", "lars"])
def test_flat_is_refused_for_optimizers_that_need_whole_tensors(name):
    for failure in launch(2, _flat, name, may_fail=True, limit=60):
        assert failure.kind == UnsupportedError.__name__
        assert "not known to be elementwise" in failure.message


class Sometimes(Residual):
    def __init__(self, width):
        super().__init__(width)
        self.never, self.seldom = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return super().forward(self.seldom(x) if x[0, 0] > 0.6 else x)


def partly_trained(frozen):
    model = Stack(layer=Sometimes)
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("chosen", "precision"),
    [
        pytest.param(options(2, 2, split_points=["layers.2"], schedule="zero_bubble"), "32-true", id="zero_bubble"),
        pytest.param(options(2, 1, split_points=["layers.2"], release_grads=True), "16-true", id="released"),
        pytest.param(options(1, 2, sharding_layout="parameter"), "bf16-true", id="no pipeline"),
    ],
)
@pytest.mark.parametrize("frozen", [["layers.2.up"], ["first", "layers.0", "layers.1"]], ids=["a layer", "a stage"])
def test_frozen_and_unused_parameters(frozen, chosen, precision):
    launch(4, matches_plain, partial(partly_trained, frozen), regression(16), chosen, precision)


CLIPS = {"norm": partial(clip_grad_norm_, max_norm=0.1), "value": partial(clip_grad_value_, clip_value=0.1)}


def clipping(algorithm):
    return {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm, "clip": CLIPS[algorithm]}


@pytest.mark.parametrize(("size", "stage", "precision"), [(1, 0, "32-true"), (2, 2, "16-true"), (2, 1, "16-mixed")])
@pytest.mark.parametrize("algorithm", CLIPS)
def test_clipping(algorithm, size, stage, precision):
    launch(4, matches_plain, Stack, regression(16), options(size, stage), precision, **clipping(algorithm))


@pytest.mark.parametrize("algorithm", CLIPS)
def test_clipping_with_tied_weights(algorithm):
    launch(4, matches_plain, gpt2, text(6), options(2, 2), **clipping(algorithm))


def measured(make):
    """`make()`, with a hook that logs the gradient norm in both ways."""

    def before_step(optimizer):
        model.log_dict({"ours": model.trainer.strategy.grad_norm(), **grad_norm(model, 2)})

    def after_batch(*args):
        metrics = model.trainer.callback_metrics
        model.norms.append((metrics["ours"].item(), metrics["grad_2.0_norm_total"].item()))

    model = make()
    model.on_before_optimizer_step, model.on_train_batch_end, model.norms = before_step, after_batch, []
    return model


def _logged_norms(make, data, chosen, precision):
    trainer, plain = check(partial(measured, make), data, chosen, precision)
    found = torch.tensor(trainer.lightning_module.norms)
    expected = torch.tensor(plain.norms).unsqueeze(1).expand(-1, 2)
    finite = expected.isfinite()
    assert torch.equal(found.isfinite(), finite)
    torch.testing.assert_close(found[finite], expected[finite], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("make", "data", "chosen", "precision"),
    [
        pytest.param(Stack, regression(12), options(1, 0), "32-true", id="stage 0"),
        pytest.param(Stack, regression(12), options(1, 1), "16-mixed", id="stage 1"),
        pytest.param(Stack, regression(8), options(2, 2), "16-true", id="stage 2 with a pipeline"),
        pytest.param(gpt2, text(6), options(2, 1), "32-true", id="tied weights"),
    ],
)
def test_a_gradient_norm_logged_from_a_hook_is_the_global_one(make, data, chosen, precision):
    launch(4, _logged_norms, make, data, chosen, precision)


def _release(chosen, precision):
    data, flags = regression(20), {"precision": precision, "accumulate_grad_batches": 2}
    kept, released = (
        exact_weights(train(Stack, data, {**chosen, "release_grads": release}, **flags)) for release in (False, True)
    )
    torch.testing.assert_close(released, kept, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "stage", "layout", "precision"),
    [
        (1, 1, "flat", "32-true"),
        (1, 2, "parameter", "bf16-true"),
        (2, 1, "parameter", "16-mixed"),
        (2, 2, "flat", "32-true"),
    ],
)
def test_release_grads_changes_no_bit(size, stage, layout, precision):
    launch(4, _release, options(size, stage, sharding_layout=layout, schedule="zero_bubble"), precision)


class Stateful(nn.Module):
    """Each call changes a statistic, the vectors of a spectral norm and a counter. The last two shape its output."""

    def __init__(self, width):
        super().__init__()
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(width, width))
        self.norm, self.calls = nn.BatchNorm1d(width), 0
        self.register_buffer("level", torch.ones(width))

    def forward(self, x):
        self.calls += 1
        self.level.mul_(0.5).add_(x.detach().abs().mean(0))
        return x + self.norm(self.linear(x)).mul(self.level.clone()).tanh() / self.calls


class Dropping(Residual):
    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.norm(x)), 0.5).tanh())


class Counting(Residual):
    calls = 0

    def forward(self, x):
        Counting.calls.put(None)
        return super().forward(x)


PIPELINES = [(2, "1f1b"), (2, "zero_bubble_v")]
MESHES = [(1, "1f1b"), *PIPELINES]


def _same_when_recomputed(layer, chosen):
    make, data = partial(Stack, layer=layer), regression(4, rows=16)
    kept, redone = (weights(train(make, data, {**chosen, "activation_checkpointing": on})) for on in (False, True))
    assert_same(redone, kept)


@pytest.mark.parametrize(
    ("layer", "size", "schedule"), [*((Dropping, *mesh) for mesh in MESHES), (Stateful, 1, "1f1b")]
)
def test_activation_checkpointing_changes_no_weight(layer, size, schedule):
    launch(2, _same_when_recomputed, layer, options(size, 2, schedule=schedule))


# The plain run has one counter for all replicas, so it is a reference only where there is one.
@pytest.mark.parametrize(("size", "schedule"), PIPELINES)
def test_activation_checkpointing_of_blocks_with_state(size, schedule):
    chosen = options(size, 2, schedule=schedule, activation_checkpointing=True)
    launch(2, parity, partial(Stack, layer=Stateful), regression(2, rows=16), chosen)


@pytest.mark.parametrize("make", [gpt2, llama])
@pytest.mark.parametrize(("size", "schedule"), MESHES)
def test_activation_checkpointing_with_a_key_value_cache(size, schedule, make):
    chosen = options(size, 2, schedule=schedule, activation_checkpointing=True, num_microbatches=2)
    launch(2, parity, partial(make, use_cache=True), text(4), chosen)


def _calls(batches):
    Counting.calls = queue.SimpleQueue()  # A recomputation would leave no trace in a number or a list.
    train(partial(Stack, layer=Counting), regression(batches), options(1, 1, activation_checkpointing=True))
    return Counting.calls.qsize()


def test_activation_checkpointing_runs_each_block_twice():
    assert launch(2, _calls, 4)[0] - launch(2, _calls, 2)[0] == 4 * 2 * 2  # Blocks, micro-batches and passes.
