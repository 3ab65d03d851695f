"""A step that cannot be replayed correctly is an error on every rank, which names the remedy."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from tests.utils.harness import launch
from tests.utils.models import regression
from tests.utils.steps import Step
from tests.utils.training import fit


def by_rank(self, x, y, _):
    return F.mse_loss(self(x) * (1 + self.global_rank), y)


def alias_changed_after_a_cut(self, x, y, _):
    hidden = self.first(x)
    view = hidden[:, :2]
    out = self.through(hidden * 1)
    hidden.mul_(2)
    return self.loss(out, y) + view.mean()


def input_gradient(self, x, y, _):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(self(x).sum(), x, create_graph=True)[0].square().mean()


def raw_collective(self, x, y, _):
    loss = F.mse_loss(self(x), y)
    dist.all_gather([torch.zeros(()), torch.zeros(())], loss.detach())
    return loss


def collective_over_stages(self, x, y, _):
    loss = F.mse_loss(self(x), y)
    dist.all_reduce(loss.detach(), group=self.device_mesh.get_group("pipeline_parallel"))
    return loss


def own_profiler(self, x, y, _):
    with torch.profiler.profile():
        return F.mse_loss(self(x), y)


def checkpoint_over_ranks(self, x, y, _):
    return self.loss(checkpoint_sequential([*self.layers, nn.Identity()] * 2, 2, self.first(x), use_reentrant=True), y)


def late_freezing(self, x, y, index):
    if index:
        self.requires_grad_(False)
    target = self(x).detach()
    self.requires_grad_(True)
    return F.mse_loss(self(x), y + target)


def mapped(self, x, y, _):
    return self.loss(self.through(torch.vmap(torch.tanh)(self.first(x) * 2)), y)


def sparse_at_a_cut(self, x, y, _):
    neighbours = (x @ x.T).relu().to_sparse()
    return self.loss(torch.sparse.mm(neighbours, self.through(self.first(x))), y)


def train_step(step):
    fit(Step(step), regression(), {"pipeline_parallel_size": 2, "num_microbatches": 4})


@pytest.mark.parametrize(
    ("step", "remedy"),
    [
        (by_rank, "must not compute differently by rank"),
        (alias_changed_after_a_cut, "`.clone()` one of them"),
        (input_gradient, "pipeline_parallel_size=1"),
        (raw_collective, "self.all_gather"),
        (collective_over_stages, "self.all_gather"),
        (own_profiler, "Start it around `fit`"),
        (checkpoint_over_ranks, "Checkpoint one block at a time"),
        (mapped, "torch.vmap"),
        (sparse_at_a_cut, "Keep its indices and values"),
        (late_freezing, "on_train_batch_start"),
    ],
)
def test_what_cannot_be_right_is_an_error_on_every_rank(step, remedy):
    for failure in launch(2, train_step, step, may_fail=True):
        assert remedy in failure.message
