"""Training steps that communicate with the other replicas."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import assert_same, fit, loader, make_trainer, weights


class Gathering(Stack):
    def training_step(self, batch, batch_idx):
        features = self(batch[0])
        everyone = self.all_gather(features, sync_grads=True).flatten(0, 1)
        return (features @ everyone.T).logsumexp(1).mean()


def gathering(size):
    torch.manual_seed(0)
    model = Gathering()
    if size:
        return weights(fit(model, regression(), {"pipeline_parallel_size": size, "num_microbatches": 1}))
    make_trainer(strategy="ddp").fit(model, loader(regression(), dist.get_rank(), 2))
    return dict(model.state_dict())


def test_all_gather_with_gradients_in_a_step():
    assert_same(launch(4, gathering, 2)[3], launch(2, gathering, None)[0])


class Normalising(Stack):
    def training_step(self, batch, batch_idx):
        output = self(batch[0])
        replicas = dist.group.WORLD if self.device_mesh is None else self.device_mesh["data_parallel"]
        return (output - batch[1]).square().mean() / functional.all_reduce(
            output.detach().abs().mean(), "sum", replicas
        )


def normalising(size):
    torch.manual_seed(0)
    model = Normalising()
    if size:
        return weights(fit(model, regression(), {"pipeline_parallel_size": size, "num_microbatches": "auto"}))
    make_trainer(strategy="ddp").fit(model, loader(regression(), dist.get_rank(), 2))
    return dict(model.state_dict())


@pytest.mark.torch_versions
def test_a_functional_collective_is_refused_with_a_pipeline_and_works_without():
    for failure in launch(2, normalising, 2, may_fail=True):
        assert "functional collective" in str(failure)
    assert_same(launch(2, normalising, 1)[1], launch(2, normalising, None)[0])
