"""A training step that gathers features from all replicas."""

import torch
import torch.distributed as dist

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
