from unittest import mock

import torch
import torch.nn.functional as F

from lightning_pp.engine import batch_sharing
from lightning_pp.engine.engine import Engine
from tests.utils.harness import launch
from tests.utils.models import Stack
from tests.utils.training import assert_same, fit, reference, weights


class Sequences(Stack):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(depth=2, width=192)  # Large enough for its gradients to get hooks of ours.
        self.double()

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch), batch[..., :2])


def train():
    counts, train_batch, model = [], Engine.train_batch, Sequences()
    batches = [torch.randn(8, length, 8, dtype=torch.float64) for length in (1, 1, 512, 1)]
    with (
        mock.patch.object(Engine, "train_batch", lambda e, ms, s: counts.append(len(ms)) or train_batch(e, ms, s)),
        mock.patch.object(batch_sharing, "has_inner_hooks", return_value=False) as search,
    ):
        trainer = fit(model, batches, {"pipeline_parallel_size": 2})
    assert_same(weights(trainer), reference(Sequences(), batches))
    return counts, search.call_count


def test_small_batches_get_fewer_microbatches_and_our_own_hooks_cause_no_search_for_hooked_blocks():
    for counts, searched_blocks in launch(2, train):
        assert counts[0] == counts[1] == counts[3] == 2 < counts[2]
        assert searched_blocks <= 2 * 4  # At the start and before the first batch.
