import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from lightning_pp.pipeline import split_backward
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
    split_backward._LEAST_DIRECT, made = 0, []
    apply = split_backward._Linear.apply
    split_backward._Linear.apply = lambda *args: made.append(1) or apply(*args)
    for make in (Stack, Awkward, Hooked):
        trainer = check_parity(
            make, regression(8), {"pipeline_parallel_size": 1, "sharding_stage": stage}, accumulate=2
        )
        assert "forward" not in vars(trainer.lightning_module.head)
    return len(made)


@pytest.mark.parametrize("stage", [1, 2])
def test_gradients_written_into_buckets_equal_plain_pytorchs(stage):
    assert min(launch(2, train, stage)) > 100
