"""Runs in which Lightning starts the process group, as it does for a user, and how NCCL's groups are used."""

import os
from datetime import timedelta

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

from lightning_pp import PipelineShardingStrategy
from tests.fake_cuda import nccl
from tests.fake_cuda.harness import launch_cuda
from tests.utils.cuda_training import Deep, Tied, build, plain_weights, to, tokens
from tests.utils.models import Residual, Stack, regression
from tests.utils.training import QUIET, assert_same, loader, weights

TIMEOUT = timedelta(seconds=150)


def fit(world, model, batches, options, *, shared=False, **flags):
    """The ranks talk over NCCL, or over gloo if they have one `shared` GPU."""
    rank, size = int(os.environ["RANK"]), options["pipeline_parallel_size"]
    devices = [torch.device("cuda", 0 if shared else index) for index in range(world)]
    backend = "gloo" if shared else None
    strategy = PipelineShardingStrategy(
        **options, parallel_devices=devices, process_group_backend=backend, timeout=TIMEOUT
    )
    trainer = pl.Trainer(strategy=strategy, accelerator="cuda", max_epochs=1, **QUIET, **flags)
    trainer.fit(model, loader(batches, rank // size, world // size))
    assert dist.get_backend() == (backend or "nccl")
    return trainer


def several_trainers(shared):
    """The first starts the group, and the others find it."""
    for make, batches, options in [
        (Tied, tokens(3), {"pipeline_parallel_size": 2, "schedule": "1f1b"}),
        (Deep, regression(3), {"pipeline_parallel_size": 2, "schedule": "zero_bubble_v"}),
        (Stack, regression(6), {"pipeline_parallel_size": 1, "sharding_stage": 1}),
        (Stack, regression(6), {"pipeline_parallel_size": 1, "sharding_stage": 2}),
    ]:
        trainer = fit(2, build(make), batches, options, shared=shared)
        expected = plain_weights(make, batches, 1, trainer.strategy.data_parallel_size)
        assert_same(to("cpu", weights(trainer)), expected, build(make).state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [False, True], ids=["nccl", "gloo on one device"])
def test_pipelines_and_replicas_train_on_a_group_that_lightning_starts(shared):
    launch_cuda(2, several_trainers, shared, init=False, gpus=1 if shared else 2)


class Breaking(Residual):
    calls = 0

    def forward(self, x):
        Breaking.calls += 1
        if Breaking.calls > 30 and dist.get_rank() == 1:
            raise ValueError("this block is broken")
        return super().forward(x)


def break_down(size):
    options = {"pipeline_parallel_size": size, "num_microbatches": 2, "bucket_cap_mb": 0.002}
    with pytest.raises((ValueError, RuntimeError), match="this block is broken"):
        fit(2, Stack(layer=Breaking), regression(40), options)
    return [operation.name for operation, _ in nccl.timed_waits]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 1], ids=["pipeline", "replicas"])
def test_an_error_on_one_rank_reaches_the_other_without_a_timed_wait_on_nccl(size):
    """NCCL aborts the communicator when such a wait runs out. The limit here is shorter than the strategy's."""
    assert launch_cuda(2, break_down, size, init=False, limit=100) == [[], []]


def nccl_groups():
    fit(4, Stack(depth=1), regression(2), {"pipeline_parallel_size": 2, "num_microbatches": 1})
    assert not nccl.timed_waits
    return [group.timeout for group in nccl.groups], sum(operation.name == "split" for operation in nccl.log)


@pytest.mark.fake_cuda
def test_nccls_watchdog_fires_after_the_strategys_timeout_and_no_group_is_split_off_the_world():
    for timeouts, splits in launch_cuda(4, nccl_groups, init=False):
        assert len(timeouts) >= 3 and min(timeouts) >= TIMEOUT + timedelta(minutes=1)
        assert splits == 0


def group_devices():
    fit(2, Stack(depth=1), regression(1), {"pipeline_parallel_size": 2, "num_microbatches": 1})
    ours = [group for group in nccl.groups if group is not dist.group.WORLD]
    return {(group.size(), group.bound_device_id.index, group.device.index) for group in ours}


@pytest.mark.fake_cuda
@pytest.mark.usefixtures("shared_workers")
def test_every_group_knows_its_device_so_that_a_barrier_does_not_guess_one():
    assert launch_cuda(2, group_devices) == [{(1, rank, rank), (2, rank, rank)} for rank in range(2)]


class Marking(Stack):
    """Notes how many NCCL operations there have been when the second batch starts."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            self.issued = len(nccl.log)


def first_uses(options):
    batches = regression(2 * 4 // options["pipeline_parallel_size"])
    trainer = fit(4, model := Marking(depth=1), batches, {"num_microbatches": 1, **options})
    steady = [operation for operation in nccl.log[model.issued :] if operation.group is not dist.group.WORLD]
    first = {}
    for operation in nccl.log:
        first.setdefault((operation.name, operation.group, operation.peer), operation.size)
    assert trainer.global_step > 1
    return {operation.name: first[operation.name, operation.group, operation.peer] for operation in steady}


@pytest.mark.fake_cuda
@pytest.mark.usefixtures("shared_workers")
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"pipeline_parallel_size": 2}, {"send", "recv", "reduce_scatter", "all_gather"}),
        ({"pipeline_parallel_size": 1, "sharding_layout": "parameter"}, {"reduce", "broadcast"}),
        ({"pipeline_parallel_size": 1, "sharding_group_size": 2}, {"reduce_scatter", "all_reduce", "all_gather"}),
    ],
)
def test_each_operation_is_warmed_up_before_it_carries_data(options, names):
    """NCCL connects on the first use of each. One float for each rank is less than any of the model's messages."""
    for sizes in launch_cuda(4, first_uses, options):
        assert set(sizes) == names and max(sizes.values()) <= 4 * 4
