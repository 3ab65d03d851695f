"""Nothing deadlocks where each NCCL operation blocks its rank until all of its ranks have issued it.

That is the worst that CUDA may do: one hardware queue, and a synchronisation after every call.
"""

import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn

from lightning_pp.distributed.requests import Requests
from tests.fake_cuda import nccl
from tests.fake_cuda.harness import launch_cuda
from tests.utils.cuda_training import (
    SCHEDULES,
    Deep,
    Tied,
    build,
    check_cuda_parity,
    cuda_parity,
    cuda_trainer,
    describe,
    fit_on_cuda,
    plain_weights,
    to,
    tokens,
)
from tests.utils.models import Residual, Stack, regression
from tests.utils.training import assert_same, loader, weights

pytestmark = [pytest.mark.fake_cuda, pytest.mark.usefixtures("shared_workers")]


def on_the_worst_device(*args, **kwargs):
    return launch_cuda(*args, worst=True, limit=60, **kwargs)


class Synchronizing(Residual):
    """Waits for the whole device in its forward pass and in its backward pass."""

    def forward(self, x):
        torch.cuda.synchronize()
        if (y := super().forward(x)).requires_grad:
            y.register_hook(lambda grad: torch.cuda.synchronize())
        return y


class Impatient(Deep):
    def __init__(self):
        super().__init__(layer=Synchronizing)


class TwoPass(Impatient):
    def training_step(self, batch, batch_idx):
        first = self(batch[0])
        return F.mse_loss(first + self(batch[0] + first.repeat(1, 4).tanh()), batch[1])


def pipeline(make, schedule, sync_recv):
    """The second batch has fewer rows than the others have micro-batches."""
    options = {"pipeline_parallel_size": dist.get_world_size(), "num_microbatches": 6}
    check_cuda_parity(make, regression(rows=[12, 5]), {**options, "schedule": schedule, "sync_recv": sync_recv})
    assert sum(operation.name == "send" for operation in nccl.log) > 10, "the tensors did not go over NCCL"


@pytest.mark.parametrize("sync_recv", [True, False])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule(schedule, sync_recv):
    on_the_worst_device(3, pipeline, Impatient, schedule, sync_recv)


@pytest.mark.parametrize(("schedule", "sync_recv"), [("interleaved", False), ("zero_bubble_v", True)])
def test_a_longer_pipeline(schedule, sync_recv):
    on_the_worst_device(4, pipeline, Impatient, schedule, sync_recv)


@pytest.mark.parametrize(("schedule", "sync_recv"), [("interleaved", "auto"), ("zero_bubble_v", True)])
def test_a_step_may_synchronize_a_device_that_otherwise_runs_ahead(schedule, sync_recv):
    launch_cuda(3, pipeline, Impatient, schedule, sync_recv, limit=60)


@pytest.mark.parametrize(("ranks", "schedule", "sync_recv"), [(2, "1f1b", True), (3, "zero_bubble_v", False)])
def test_a_model_that_runs_twice_in_a_step(ranks, schedule, sync_recv):
    on_the_worst_device(ranks, pipeline, TwoPass, schedule, sync_recv)


@pytest.mark.parametrize(
    ("schedule", "stage", "sync_recv"),
    [
        ("gpipe", 2, False),
        ("1f1b", 1, False),
        ("interleaved", 2, False),
        ("zero_bubble", 0, True),
        ("zero_bubble_v", 1, False),
        ("zero_bubble_v", 2, True),
    ],
)
def test_two_pipelines_with_tied_weights_and_unequal_batches(schedule, stage, sync_recv):
    options = {"pipeline_parallel_size": 2, "num_microbatches": 4, "bucket_cap_mb": 0.0005}
    options |= {"schedule": schedule, "sharding_stage": stage, "sync_recv": sync_recv}
    on_the_worst_device(4, cuda_parity, Tied, tokens(rows=[4, 4, 4, 4, 2, 4]), options)


@pytest.mark.parametrize(
    "setting",
    [
        {"pipeline_parallel_size": 4},
        {"pipeline_parallel_size": 2, "sharding_stage": 2, "sharding_layout": "parameter"},
        {"pipeline_parallel_size": 2, "num_microbatches": 1, "overlap_accumulation": True, "offload_optimizer": True},
        {"pipeline_parallel_size": 1, "sharding_stage": 2, "sharding_group_size": 2},
    ],
    ids=describe,
)
def test_accumulation(setting):
    batches = tokens(4 * 4 // setting["pipeline_parallel_size"])
    on_the_worst_device(4, cuda_parity, Tied, batches, {"bucket_cap_mb": 0.0005, **setting}, accumulate_grad_batches=2)


class Talking(Deep):
    """The replicas communicate inside the step, in both directions."""

    def __init__(self):
        super().__init__()
        for layer in self.layers[::3]:
            layer.norm = nn.BatchNorm1d(8)

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx), sync_dist=True)
        return loss


def collectives_in_the_step():
    batches = regression(6)
    options = {"pipeline_parallel_size": 2, "num_microbatches": 2, "schedule": "zero_bubble_v", "bucket_cap_mb": 0.002}
    trainer = fit_on_cuda(build(Talking), batches, options, sync_batchnorm=True)
    joined = [  # Each half holds one micro-batch of both replicas.
        tuple(torch.cat([a[:4], b[:4], a[4:], b[4:]]) for a, b in zip(*batches[start : start + 2], strict=True))
        for start in (0, 2, 4)
    ]
    assert_same(to("cpu", weights(trainer)), plain_weights(Talking, joined, 2), build(Talking).state_dict())


def test_collectives_in_the_step():
    on_the_worst_device(4, collectives_in_the_step)


class Predicting(Tied):
    def predict_step(self, batch, batch_idx):
        return self.head(self.layers(self.embed(batch[0])))


def save_and_predict(kind):
    batches, plain = tokens(4), Predicting()
    options = {"pipeline_parallel_size": 2, "num_microbatches": 1, "state_dict_type": kind}
    trainer = check_cuda_parity(Predicting, batches, options)
    plain.load_state_dict(weights(trainer))
    trainer.save_checkpoint("last.ckpt")
    predictions = trainer.predict(Predicting(), loader(batches), ckpt_path="last.ckpt")
    torch.testing.assert_close(to("cpu", predictions), [plain.predict_step(batch, 0) for batch in batches])


@pytest.mark.parametrize(("ranks", "kind"), [(4, "full"), (2, "sharded")])
def test_checkpoints_and_prediction(ranks, kind):
    on_the_worst_device(ranks, save_and_predict, kind)


class Peeking(Stack):
    """Rank 0 asks another rank for a weight, while that rank is already waiting for it."""

    def on_train_epoch_end(self):
        strategy, self.norm = self.trainer.strategy, None
        if self.global_rank == 0:
            self.head.bias.tolist()
        strategy.barrier()
        dist.all_reduce(self.head.bias.new_ones(1) * self.head.bias.sum().item())
        self.norm = strategy.broadcast(self.head.weight.norm().item() if self.global_rank == 0 else None)


def peek():
    trainer = check_cuda_parity(Peeking, regression(2), {"pipeline_parallel_size": 2, "num_microbatches": 1})
    assert trainer.lightning_module.norm == pytest.approx(weights(trainer)["head.weight"].norm().item())


def test_a_hook_reads_a_weight_on_rank_zero_before_a_barrier_or_a_broadcast():
    on_the_worst_device(2, peek)


class Changing(Stack):
    """Later steps need what the first did not: an early tensor on the last stage, and a late one on rank 0 alone."""

    def training_step(self, batch, batch_idx):
        x = (early := self.first(batch[0])) * 2
        for layer in self.layers:
            x = layer(x)
        loss = F.mse_loss(self.head(x + early if batch_idx == 1 else x), batch[1])
        if batch_idx == 2 and self.global_rank == 0:
            print(loss.item(), file=io.StringIO())
        return loss


def never_asking():
    with mock.patch.object(Requests, "fetch", side_effect=AssertionError("a rank was asked for a tensor")):
        cuda_parity(Changing, regression(3), {"pipeline_parallel_size": dist.get_world_size(), "num_microbatches": 4})


def test_a_stage_gets_a_tensor_that_the_first_step_did_not_need():
    on_the_worst_device(3, never_asking)


class Reporting(Stack):
    """All ranks read the last one's weight. That one has nothing to ask for, so it is first at each collective."""

    def __init__(self):
        super().__init__()
        self.mean, self.seen = torchmetrics.MeanMetric(), []

    def on_before_optimizer_step(self, optimizer):
        strategy, bias = self.trainer.strategy, self.head.bias.detach()
        strategy.grad_norm(3 + 0 * bias.sum().item())
        self.mean.update(bias.sum())
        total = self.mean.compute()
        self.seen.append([total, self.all_gather(bias.sum()).mean(), strategy.reduce(bias.sum())])
        self.mean.reset()


def report(batch_per_rank):
    options = {"pipeline_parallel_size": 2, "num_microbatches": 1}
    model, options = build(Reporting), {"batch_per_rank": True} if batch_per_rank else options
    expected = model.head.bias.sum().item()
    cuda_trainer(options).fit(model, loader(regression(2)))
    assert [value.item() for value in model.seen[0]] == pytest.approx([expected] * 3)


@pytest.mark.parametrize("batch_per_rank", [False, True])
def test_a_hook_reads_a_weight_before_a_norm_a_metric_or_a_collective(batch_per_rank):
    on_the_worst_device(2, report, batch_per_rank)


def a_batch_for_each_rank(size):
    ranks, options = dist.get_world_size(), {"pipeline_parallel_size": size, "batch_per_rank": True}
    trainer, batches = cuda_trainer(options), tokens(3 * ranks)
    trainer.fit(build(Tied), loader(batches, dist.get_rank(), ranks))
    assert_same(to("cpu", weights(trainer)), plain_weights(Tied, batches, 1, ranks), build(Tied).state_dict())


@pytest.mark.parametrize(("ranks", "size"), [(3, 3), (4, 2)])
def test_a_batch_for_each_rank(ranks, size):
    on_the_worst_device(ranks, a_batch_for_each_rank, size)
