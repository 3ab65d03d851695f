from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_pp.engine.grad_sink import GradientSink
from lightning_pp.pipeline import split_backward
from lightning_pp.sharding.optimizer import ShardedOptimizer
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import check_parity

pytestmark = pytest.mark.torch_versions


class Awkward(Stack):
    """A layer called twice, a checkpointed one, a weight read outside its layer, and a gradient penalty."""

    def training_step(self, batch, batch_idx):
        x = batch[0].clone().requires_grad_()
        hidden = self.layers[0](self.layers[0](self.first(x)))
        out = self.head(self.layers[3](self.layers[2](checkpoint(self.layers[1], hidden, use_reentrant=False))))
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return F.mse_loss(out, batch[1]) + 0.1 * slope.square().mean() + 0.1 * self.head.weight.square().sum()


def mask(weight):
    weight.grad.triu_()


class Hooked(Stack):
    def __init__(self):
        super().__init__()
        self.layers[1].up.weight.register_hook(torch.triu)
        self.layers[2].up.weight.register_post_accumulate_grad_hook(mask)


def train(stage):
    made, apply = [], split_backward.apply_natively
    for make in (Stack, Awkward, Hooked):
        with (
            mock.patch.object(split_backward, "_LEAST_DIRECT", 1),
            mock.patch.object(split_backward, "apply_natively", lambda *args: made.append(1) or apply(*args)),
        ):
            options = {"pipeline_parallel_size": 1, "sharding_stage": stage}
            trainer = check_parity(make, regression(8), options, accumulate=2)
        assert "forward" not in vars(trainer.lightning_module.head)
    return len(made)


@pytest.mark.parametrize("stage", [1, 2])
def test_gradients_written_into_buckets_equal_plain_pytorchs(stage):
    assert min(launch(2, train, stage)) > 100


class Mixer(nn.Module):
    """A convolution, a matrix of its own, and a layer without outputs."""

    def __init__(self, width):
        super().__init__()
        self.convolution, self.nothing = nn.Conv1d(1, 1, 3, padding=1), nn.Linear(width, 0)
        self.matrix = nn.Parameter(torch.randn(width, width) / width)

    def forward(self, x):
        mixed = self.convolution(x[:, None])[:, 0].tanh() @ self.matrix
        return x + torch.cat([mixed, self.nothing(x)], 1)


class Tied(Stack):
    """The first and the last stage use one matrix, as a table and in a product."""

    def __init__(self):
        super().__init__(layer=Mixer)
        self.first, self.head = nn.Embedding(2, 8), nn.Linear(8, 2)
        self.head.weight = self.first.weight

    def forward(self, x):
        return super().forward((x[:, 0] > 0).long()) / 8


class Compiled(Stack):
    """A weight gains a hook after the first batch."""

    def __init__(self):
        super().__init__(layer=Mixer)
        for layer in self.layers:
            layer.compile(backend="aot_eager", fullgraph=True)

    def training_step(self, batch, batch_idx):
        if batch_idx == 2 and not vars(self).setdefault("hook", None):
            self.hook = self.layers[1].matrix.register_hook(torch.triu) is not None
        return super().training_step(batch, batch_idx)


class Wide(Stack):
    """Its products are worth merging."""

    def __init__(self):
        super().__init__(width=256, layer=lambda width: nn.Linear(width, width))

    def forward(self, x):
        hidden = self.first(x).tanh()
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return self.head(hidden)


class Skipping(Wide):
    """A batch's last micro-batch leaves out a layer whose earlier products are waiting."""

    def forward(self, x):
        hidden = self.first(x).tanh()
        for layer in self.layers[: 3 if x[-1, 0] == 9 else 4]:
            hidden = layer(hidden).tanh()
        return self.head(hidden)


def merge_without_a_pipeline():
    batches, add, rows = regression(8), ShardedOptimizer.add_product, set()
    for x, _ in batches:
        x[-1, 0] = 9
    with (
        mock.patch.object(split_backward, "_LEAST_DIRECT", 2**16),
        mock.patch.object(ShardedOptimizer, "add_product", lambda s, w, a, b: rows.add(len(b)) or add(s, w, a, b)),
    ):
        check_parity(Skipping, batches, {"pipeline_parallel_size": 1, "microbatch_weight": lambda batch: len(batch[0])})
    return rows


def test_waiting_products_are_added_even_after_their_bucket_is_reduced():
    assert launch(2, merge_without_a_pipeline) == [{6, 8}] * 2


def defer(make, options):
    """Returns the operations of the products that this rank took, and the rows of the matrix products."""
    taken, rows, take, add = set(), set(), GradientSink.take_product, ShardedOptimizer.add_product
    with (
        mock.patch.object(GradientSink, "take_product", lambda s, p: taken.add(p.operation.name) or take(s, p)),
        mock.patch.object(ShardedOptimizer, "add_product", lambda s, w, a, b: rows.add(len(b)) or add(s, w, a, b)),
    ):
        check_parity(make, regression(8), {"pipeline_parallel_size": 2, "schedule": "zero_bubble_v", **options})
    return taken, rows


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("make", "options", "operations", "most_rows"),
    [
        (Tied, {}, {"embedding", "convolution", "matmul", "linear"}, 2),
        (Compiled, {"activation_checkpointing": True}, {"convolution", "matmul", "linear"}, 2),
        (Wide, {}, {"linear"}, 8),
    ],
)
def test_deferred_gradients_equal_plain_pytorchs(make, options, operations, most_rows):
    taken, rows = launch(2, defer, make, options)[0]
    assert (taken, max(rows)) == (operations, most_rows)
