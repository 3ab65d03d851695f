"""Training on CUDA under the strategy, and by plain PyTorch on the same device. For use inside `launch_cuda`."""

import lightning.pytorch as pl
import torch.distributed as dist
from torch.utils._pytree import tree_map

from tests.utils.training import assert_same, from_rank_zero, loader, make_trainer, reference, weights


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
