"""A sharded model and its plain PyTorch twin, trained side by side on every rank."""

import copy
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.sharding.config import ShardingConfig
from lightning_pp.sharding.optimizer import ShardedOptimizer
from lightning_pp.utils.trees import tensors_in

HALF = (torch.float16, torch.bfloat16)
_meshes = {}


def mesh_of(shard_count=None, pipeline_size=1):
    key = (shard_count or dist.get_world_size() // pipeline_size, pipeline_size)
    if key not in _meshes:
        _meshes[key] = Mesh(pipeline_size, torch.device("cpu"), shard_count=key[0])
    return _meshes[key]


def held_bytes(optimizer):
    """The distinct storage that a `ShardedOptimizer` holds now. A master that is a view of its weight costs nothing."""

    def size(tensors):
        storages = [tensor.untyped_storage() for tensor in tensors]
        return sum({(storage.device, storage.data_ptr()): storage.nbytes() for storage in storages}.values())

    reducer, weights = optimizer._reducer, optimizer._weights
    buffers = [reducer._storage, reducer._aside, getattr(reducer, "_open", {})]
    in_flight = [job.held for job in reducer._stream._jobs]
    return {
        "gradients": size(tensors_in([buffers, in_flight])),
        "masters": size(master for param, master in weights.masters.items() if weights.has_copies(param.bucket)),
        "state": size(tensors_in([entry.own for entry in optimizer.optimizers[0].state.values()])),
    }


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.1)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


class Net(nn.Module):
    """Odd sizes, a scalar parameter, and a layer that only some batches use."""

    def __init__(self):
        super().__init__()
        self.first, self.extra, self.last = nn.Linear(5, 11), nn.Linear(11, 11), nn.Linear(11, 3)
        self.gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, seed, extra=True):
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(seed))
        x = self.first(x.to(self.first.weight.dtype)).tanh()
        if extra:
            x = x + self.extra(x)
        return (self.last(x.to(self.last.weight.dtype)) * self.gain).float().square().mean()


class Rig:
    """The twin keeps fp32 weights for its optimizer, and computes every replica's gradients with a rounded copy."""

    def __init__(self, make=adam, *, build=Net, convert=None, shard_count=None, late=(), arms=True, **options):
        torch.manual_seed(0)
        self.mesh, self.arms, self.steps = mesh_of(shard_count), arms, 0
        self.twin = build()
        self.model = copy.deepcopy(self.twin)
        self.twin_optimizer, self.optimizer = make(self.twin), make(self.model)
        masters = {name: param.detach().clone() for name, param in self.model.named_parameters()}
        if convert is not None:
            convert(self.model) if callable(convert) else self.model.to(convert)
        self.rounded = copy.deepcopy(self.model)
        self.named = dict(self.model.named_parameters())
        names = {"stage": "sharding_stage", "layout": "sharding_layout", "offload": "offload_optimizer"}
        config = ShardingConfig(**{"bucket_cap_mb": 200 / 2**20, **{names.get(k, k): v for k, v in options.items()}})
        self.sharded = ShardedOptimizer(
            self.optimizer,
            chunks=[self.named],
            late=set(late),
            masters=masters,
            mesh=self.mesh,
            config=config,
            model=self.model,
        )
        assert not masters

    def backward(self, *, batches=2, microbatches=2, scale=1.0, loss=lambda model, seed, replica: model(seed)):
        sharded, count = self.sharded, batches * microbatches

        def part(model, replica, index):
            return loss(model, 1000 * self.steps + 100 * replica + index, replica) * (scale / count)

        for batch in range(batches):
            sharded.refresh()
            sharded.begin_batch()
            for index in range(batch * microbatches, (batch + 1) * microbatches):
                value = part(self.model, self.mesh.replica, index)
                with sharded.backward_pass([0] * self.arms, last=index == count - 1):
                    value.backward()
            sharded.end_batch()
            assert all(param.grad is None for param in self.model.parameters())
            self.optimizer.zero_grad()

        self.twin.zero_grad()
        pairs = list(zip(self.twin.parameters(), self.rounded.parameters(), strict=True))
        for (exact, rounded), working in zip(pairs, self.model.parameters(), strict=True):
            # Summing in another order can tip a half-precision rounding, so both sides start from the same bits.
            torch.testing.assert_close(working, exact.to(working.dtype))
            rounded.data.copy_(working)
            rounded.requires_grad_(exact.requires_grad)
        for replica in range(self.mesh.replica_count):
            for index in range(count):
                self.rounded.zero_grad()
                part(self.rounded, replica, index).backward()
                for exact, rounded in pairs:
                    if rounded.grad is not None:
                        grad = torch.zeros_like(exact).add_(rounded.grad.to_dense())
                        grad /= scale * self.mesh.replica_count
                        exact.grad = grad if exact.grad is None else exact.grad + grad

    def step(self):
        self.sharded.step()
        self.twin_optimizer.step()
        self.steps += 1

    def train(self, steps=3, *, scale=1.0, **options):
        for _ in range(steps):
            self.backward(scale=scale, **options)
            assert not self.sharded.finish(scale, check=scale != 1)
            self.step()
        return self

    def both(self):
        return (self.model, self.optimizer), (self.twin, self.twin_optimizer)

    def check(self):
        masters = self.sharded.full_masters()
        for name, expected in self.twin.named_parameters():
            param = self.named[name].detach()
            actual = masters.get(name, param)
            assert torch.equal(actual.to(param.dtype), param), name
            torch.testing.assert_close(actual, expected.detach().to(actual.dtype), rtol=1e-5, atol=1e-6)
        return self


class Bare(nn.Module):
    """Parameters whose gradient is `slope`, whatever their value."""

    def __init__(self, count=1, size=32):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(size) for _ in range(count))

    def forward(self, seed, slope=1.0):
        return sum(weight.float().sum() for weight in self.weights) * slope


@contextmanager
def case(*description):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"in case {description}") from error


@contextmanager
def traffic():
    """Record (collective, group, dtype, bytes sent) for each reduction of floating-point data."""
    calls, originals = [], {name: getattr(dist, name) for name in ("all_reduce", "all_to_all_single", "isend")}

    def spy(name):
        def call(*args, **kwargs):
            sent = args[1] if name == "all_to_all_single" else args[0]
            if sent.is_floating_point():
                calls.append((name, kwargs.get("group"), sent.dtype, sent.nbytes))
            return originals[name](*args, **kwargs)

        return call

    for name in originals:
        setattr(dist, name, spy(name))
    try:
        yield calls
    finally:
        for name, original in originals.items():
            setattr(dist, name, original)
