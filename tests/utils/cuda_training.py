"""Training on CUDA under the strategy, and by plain PyTorch on the same device. For use inside `launch_cuda`."""

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map

from tests.utils.models import Residual, Stack, Trained
from tests.utils.training import assert_same, from_rank_zero, loader, make_trainer, reference, weights

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]


class Deep(Stack):
    """Enough blocks for two stages on each of four ranks."""

    def __init__(self, layer=Residual):
        super().__init__(depth=8, layer=layer)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


class Tied(Trained):
    """A language model whose head is its embedding."""

    def __init__(self, depth=4):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(depth)))
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def training_step(self, batch, batch_idx):
        scores = self.head(self.layers(self.embed(batch[0])))
        return F.cross_entropy(scores.flatten(0, 1).float(), batch[1].flatten())


def tokens(count=4, rows=4):
    generator = torch.Generator().manual_seed(1)
    sizes = [rows] * count if isinstance(rows, int) else rows
    return [tuple(torch.randint(11, (size, 3), generator=generator) for _ in range(2)) for size in sizes]


def describe(setting):
    """A test's name for some options: their values, with a switch named if it is on."""
    return "-".join(name if value is True else str(value) for name, value in setting.items() if value is not False)


def build(make):
    pl.seed_everything(0, verbose=False)
    return make()


def to(device, tensors):
    return tree_map(lambda tensor: tensor.to(device), tensors)


def cuda_trainer(options, **flags):
    return make_trainer(options, **{"accelerator": "cuda", **flags})


def fit_on_cuda(model, batches, options, **flags):
    """`options` must give `pipeline_parallel_size`. A model that can validate does. Returns the Trainer."""
    size, trainer = options["pipeline_parallel_size"], cuda_trainer(options, **flags)
    data = loader(batches, dist.get_rank() // size, dist.get_world_size() // size)
    trainer.fit(model, data, data if "validation_step" in vars(type(model)) else None)
    return trainer


def plain_weights(make, batches, *args, **kwargs):
    """The host's copy of the weights that `reference` trains on the device."""
    return from_rank_zero(lambda: to("cpu", reference(build(make).cuda(), to("cuda", batches), *args, **kwargs)))


def check_cuda_parity(make, batches, options, **flags):
    """Compare the trained weights with plain PyTorch's, and return the Trainer.

    The reference trains on whole batches, unless `options` give `num_microbatches`.
    """
    trainer = fit_on_cuda(build(make), batches, options, **flags)
    assert trainer.strategy.root_device.type == "cuda"
    counts = options.get("num_microbatches", 1), trainer.strategy.data_parallel_size, trainer.accumulate_grad_batches
    actual, expected = to("cpu", weights(trainer)), plain_weights(make, batches, *counts)
    if trainer.strategy.data_parallel_rank == 0 or not list(trainer.lightning_module.buffers()):
        assert_same(actual, expected, build(make).state_dict())
    return trainer


def cuda_parity(*args, **kwargs):
    """`check_cuda_parity` as the function of a `launch_cuda`, which cannot return a Trainer."""
    check_cuda_parity(*args, **kwargs)
