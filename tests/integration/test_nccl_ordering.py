"""The real executor and transport over a backend with NCCL's rules."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from lightning_pp.pipeline.planner import build_program
from lightning_pp.pipeline.simulator import plan_prefetch
from tests.utils import nccl_rules
from tests.utils.harness import launch
from tests.utils.models import Stack, regression
from tests.utils.training import check_parity, loader, weights

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]


class Deep(Stack):
    def __init__(self):
        super().__init__(depth=8)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class TwoPass(Deep):
    def training_step(self, batch, batch_idx):
        first = self(batch[0])
        return F.mse_loss(first + self(batch[0] + first.repeat(1, 4).tanh()), batch[1])


def train(make, schedules):
    device = nccl_rules.Device()
    batches = regression(rows=[16, 7, 24])
    with mock.patch("lightning_pp.distributed.context.connect", lambda mesh: nccl_rules.connect(mesh, device)):
        for schedule in schedules:
            results = []
            for sync_recv in (True, False):
                options = {
                    "pipeline_parallel_size": dist.get_world_size(),
                    "schedule": schedule,
                    "sync_recv": sync_recv,
                }
                build_program.cache_clear()
                issued = len(device.issued)
                with mock.patch("lightning_pp.pipeline.planner.plan_prefetch", wraps=plan_prefetch) as planned:
                    trainer = check_parity(make, batches, {**options, "num_microbatches": 6})
                assert len(device.issued) - issued > 30, "the tensors did not take the device channel"
                assert planned.called == (not sync_recv)
                results.append(weights(trainer))
            torch.testing.assert_close(*results, rtol=0, atol=0)
        predictions = trainer.predict(trainer.lightning_module, loader(batches))
    device.synchronize()  # Every send has met its receive.
    plain = make()
    plain.load_state_dict(results[-1])
    torch.testing.assert_close(predictions, [plain(inputs) for inputs, _ in batches])


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_schedule_gives_plain_pytorchs_weights(ranks):
    launch(ranks, train, Deep, SCHEDULES, limit=240)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_model_that_runs_twice_in_a_step(ranks):
    launch(ranks, train, TwoPass, ["1f1b", "zero_bubble_v"], limit=240)


def pair(count=1, **options):
    device = nccl_rules.Device(**options)
    return device, 1 - dist.get_rank(), *(nccl_rules.Group(device, dist.new_group()) for _ in range(count))


def send_before_receiving_on_one_group():
    device, peer, group = pair(patience=1)
    group.send([torch.ones(1)], peer, 0)
    group.recv([torch.ones(1)], peer, 0)
    with pytest.raises(nccl_rules.RuleError, match="deadlock"):
        device.synchronize()


def wait_for_a_send_before_receiving():
    device, peer, *groups = pair(2, patience=1)
    groups[peer].send([torch.ones(1)], peer, 0).wait()  # Returns at once, but holds up what is issued later.
    groups[1 - peer].recv([torch.ones(1)], peer, 0)
    with pytest.raises(nccl_rules.RuleError, match="deadlock"):
        device.synchronize()


def rely_on_tags():
    device, peer, group = pair()
    for tag in (1, 2) if peer else (2, 1):
        (group.send if peer else group.recv)([torch.ones(tag)], peer, tag)
    with pytest.raises(nccl_rules.RuleError, match="mismatch"):
        device.synchronize()


def reuse_a_buffer_after_wait():
    device, peer, group = pair()
    buffer = torch.ones(1)
    if peer:
        group.send([buffer], peer, 0).wait()
        buffer.fill_(2)
    dist.barrier()
    if not peer:
        group.recv([buffer], peer, 0)
    device.synchronize()
    assert buffer == 2


@pytest.mark.parametrize(
    "mistake",
    [send_before_receiving_on_one_group, wait_for_a_send_before_receiving, rely_on_tags, reuse_a_buffer_after_wait],
)
def test_the_backend_punishes_a_breach_of_the_rules(mistake):
    launch(2, mistake, limit=60)
