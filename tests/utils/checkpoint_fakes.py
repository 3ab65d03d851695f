"""A model trained by plain PyTorch, and the share of it that a rank would hold."""

import copy

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn

from lightning_pp.checkpoint.manager import CheckpointManager
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.sharding.param_shard import ParamShard
from lightning_pp.strategy.lightning_compat import CheckpointIOView
from lightning_pp.tensors.placeholder import drop, is_placeholder


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        self.cube = nn.Parameter(torch.randn(2, 3, width))
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("mask", torch.rand(width) > 0.5)
        self.register_buffer("nothing", torch.zeros(0, 2))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.norm(self.linear(x)) * self.scale + self.cube.square().mean((0, 1))

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Model(nn.Sequential):
    def __init__(self, width=5, seed=0):
        torch.manual_seed(seed)
        super().__init__(nn.Embedding(7, width), Block(width), Block(width), nn.Linear(width, 7))
        self[3].weight = self[0].weight
        self[2].linear.bias.requires_grad_(False)


def optimizer_for(model, kind=torch.optim.AdamW):
    parameters = list(model.parameters())
    return kind([{"params": parameters[::2], "name": "even"}, {"params": parameters[1::2], "lr": 0.1}], lr=0.01)


def trained(steps=2, kind=torch.optim.AdamW):
    model = Model()
    optimizer = optimizer_for(model, kind)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(7)).square().mean().backward()
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.5
    return model, optimizer


def plain_checkpoint(steps=2, kind=torch.optim.AdamW):
    model, optimizer = trained(steps, kind)
    return {"global_step": steps, "state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}


def assert_same(actual, expected, where=""):
    if isinstance(expected, dict):
        assert actual.keys() - {"lightning_pp"} == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected), where
        assert_same(dict(enumerate(actual)), dict(enumerate(expected)), where)
    elif isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype and torch.equal(actual, expected), where
    else:
        assert actual == expected, where


def mesh_of(pipeline_size, shard_count=None):
    return Mesh(pipeline_size, torch.device("cpu"), shard_count=shard_count)


class Rank:
    """Stands in for the strategy and its engine. With `steps=0` the weights are not the reference's."""

    def __init__(self, mesh, form, *, steps=2, flat=True, half=False, kind=torch.optim.AdamW, io=None):
        self.mesh, self.steps, self.io = mesh, steps, io or TorchCheckpointIO()
        self.checkpoints = CheckpointManager(form)
        reference, optimizer = trained(steps, kind)
        self.model = copy.deepcopy(reference) if steps else Model(seed=1)
        self.model.to(torch.float16 if half else torch.float32)
        self.optimizer = optimizer_for(self.model, kind)
        self.optimizer.param_groups[0]["lr"] = 0.5 if steps else 0.01
        self._shards = []
        for index, (name, parameter) in enumerate(reference.named_parameters()):
            if self.owns(int(name[0])) and parameter.requires_grad:
                self._shards += self.cut(index, name, parameter.detach(), optimizer.state[parameter], flat)
        for index, block in enumerate(self.model):
            if not self.owns(index):
                block.calls = 0
                for name, tensor in [*block.named_parameters(), *block.named_buffers()]:
                    if not (tensor is self.model[0].weight and (self.owns(0) or self.owns(3))):
                        drop(tensor, name)
            elif mesh.replica and isinstance(block, Block):
                block.norm.running_mean.add_(1)

    def owns(self, block):
        return block * self.mesh.pipeline_size // 4 == self.mesh.pipeline_rank

    def cut(self, index, name, master, state, flat):
        count, rank, size = self.mesh.shard_count, self.mesh.shard_rank, master.numel()
        if not flat:
            return [ParamShard(name, 0, size, True, master, state)] if index % count == rank else []
        start, stop = (size * i // count for i in (rank, rank + 1))
        part = {k: v if k == "step" else v.reshape(-1)[start:stop] for k, v in state.items()}
        return [ParamShard(name, start, stop, False, master.reshape(-1)[start:stop], part)] if stop > start else []

    def param_shards(self, optimizer=None):
        return self._shards

    def save(self, path, hook=None, sharded=True):
        sharded = self if sharded else None
        checkpoint = {
            "global_step": self.steps,
            "state_dict": self.checkpoints.model_state(self.model, sharded, self.mesh),
            "optimizer_states": [self.checkpoints.optimizer_state(self.model, self.optimizer, sharded, self.mesh)],
        }
        if hook:
            hook(checkpoint)
        self.checkpoints.save(checkpoint, path, self.mesh, CheckpointIOView(self.io), None, {"scale": 8.0})

    def read(self, path, weights_only=True):
        return self.checkpoints.load(path, self.mesh.world_host, CheckpointIOView(self.io), weights_only)

    def load(self, path):
        checkpoint = self.read(path)
        self.checkpoints.load_model(checkpoint, self.model, self.mesh, True)
        return self.checkpoints.load_optimizers(checkpoint, self.model, [self.optimizer])[0]

    def assert_resumes(self, path, expected):
        """After loading `path`, this rank must hold what the rank `expected` holds."""
        reader = self.load(path)
        reference = trained(expected.steps)[0].state_dict() if self.mesh.replica else expected.model.state_dict()
        for name, value in self.model.state_dict().items():
            if isinstance(value, torch.Tensor) and not is_placeholder(value):
                assert_same(value, reference[name], name)
        assert self.optimizer.param_groups[0]["lr"] == 0.5
        for shard in expected.param_shards():
            assert_same(reader(shard), shard.state, shard.name)
