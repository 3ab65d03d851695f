"""A model with one layer, which cannot be divided into stages."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.demos.boring_classes import BoringModel

from tests.utils.harness import launch
from tests.utils.training import assert_same, loader, make_trainer, parity, reference, weights

pytestmark = pytest.mark.usefixtures("shared_workers")


def boring():
    replicas = dist.get_world_size()
    data = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    trainer = make_trainer(strategy="pp_sharding", limit_val_batches=0)
    trainer.fit(BoringModel(), loader(list(data.split(2)), dist.get_rank(), replicas))
    assert (trainer.strategy.data_parallel_size, trainer.strategy.pipeline_rank) == (replicas, 0)
    torch.manual_seed(0)
    assert_same(weights(trainer), reference(BoringModel(), list(data.split(2)), replicas=replicas))


@pytest.mark.parametrize("world", [1, 2, 4])
def test_a_model_with_one_layer_trains_as_sharded_data_parallel(world):
    launch(world, boring)


@pytest.mark.parametrize(("size", "replicas"), [(2, 1), (4, 1), (1, 2), (2, 2)])
def test_a_model_with_one_layer_on_every_mesh(size, replicas):
    batches = list(torch.randn(6, 4, 32, generator=torch.Generator().manual_seed(0)))
    launch(size * replicas, parity, BoringModel, batches, {"pipeline_parallel_size": size}, limit_val_batches=0)
