"""What crosses the boundary between two stages."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from tests.utils import internals
from tests.utils.harness import launch
from tests.utils.models import Residual, Stack, llama, regression, text
from tests.utils.training import fit, parity

pytestmark = pytest.mark.torch_versions


@dataclasses.dataclass
class Mask:
    keep: torch.Tensor
    name: str


class Chatty(Residual):
    def forward(self, x, flag, count, nothing, scale, mask):
        assert nothing is None and mask.name == "mask"
        x = super().forward(x) * mask.keep * scale + (count if flag else -count) * 0.01
        return x, not flag, count + 1, None, scale.detach() * 0.9, Mask(x > -1, "mask")


class OddValues(Stack):
    def __init__(self):
        super().__init__(layer=Chatty)

    def training_step(self, batch, batch_idx):
        x = self.first(batch[0])
        state = x, True, 0, None, torch.tensor(1.0), Mask(x > -1, "mask")
        for layer in self.layers:
            state = layer(*state)
        return F.mse_loss(self.head(state[0]), batch[1])


def test_bools_ints_none_and_mask_objects_cross_cuts():
    launch(4, parity, OddValues, regression(), {"pipeline_parallel_size": 4})


def sent_bytes():
    model, sizes = llama(), []

    def count(*_):
        transport = internals.transport(model)
        send = type(transport).send
        sizes.clear()
        transport.send = lambda peer, key, values, tensors=(): (
            sizes.append((key[0], [tuple(t.shape) for t in tensors])),
            send(transport, peer, key, values, tensors),
        )

    model.on_train_batch_start = count
    trainer = fit(model, text(2, lengths=(6,), masked=False), {"pipeline_parallel_size": 2, "num_microbatches": 2})
    return sizes, len(internals.pipeline_plan(trainer).profile.opaque)


def test_a_cache_that_nobody_reads_costs_nothing_and_only_what_is_read_is_sent():
    (forward, opaque), (backward, _) = launch(2, sent_bytes)
    assert opaque == 7
    assert [shapes.count((2, 6, 16)) for kind, shapes in forward if kind == "activations"] == [1, 1]
    # With each gradient go the loss and the copy of it that was logged.
    assert [shapes for kind, shapes in backward if kind != "vote"] == [[(2, 6, 16), (), ()]] * 2
