"""The tests on the fake device have teeth: they fail without one of the package's waits, or without its order."""

import contextlib
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.fake_cuda import nccl
from tests.fake_cuda.harness import launch_cuda
from tests.utils.cuda_training import cuda_parity
from tests.utils.models import Stack, regression

pytestmark = pytest.mark.fake_cuda


@contextlib.contextmanager
def skipping(owner, method, file, function):
    """Calls of the method do nothing, if they come from that function of the package."""
    original = getattr(owner, method)

    def perhaps(*args):
        caller = sys._getframe(1).f_code
        if not (caller.co_filename.endswith(f"lightning_pp/{file}") and caller.co_name == function):
            original(*args)

    with mock.patch.object(owner, method, perhaps):
        yield


def train_without(kind, file, function, size):
    owner, method = (nccl.Work, "wait") if kind == "work" else (torch.cuda.Stream, "wait_event")
    with skipping(owner, method, file, function):
        cuda_parity(Stack, regression(), {"pipeline_parallel_size": size, "num_microbatches": 2})


WAITS = {
    "for an activation": ("work", "distributed/p2p.py", "receive", 2),
    "for the all-gather": ("work", "sharding/update.py", "_wait_for", 1),
    "of a reduction for its gradients": ("event", "sharding/comm_stream.py", "_execute", 1),
    "of the update for the reductions": ("event", "sharding/comm_stream.py", "wait", 1),
}


@pytest.mark.parametrize("wait", WAITS)
def test_training_fails_without_the_wait(wait):
    failures = launch_cuda(2, train_without, *WAITS[wait], may_fail=True, limit=60)
    assert any(failure and "Race: " in failure.message for failure in failures), failures


def train_in_program_order():
    dist.barrier()  # From here on, a wait of seconds is a deadlock.
    nccl.patience = timedelta(seconds=8)
    with mock.patch("lightning_pp.pipeline.planner.order_transfers", lambda program, *_, **__: program):
        cuda_parity(Stack, regression(), {"pipeline_parallel_size": 2, "num_microbatches": 4, "schedule": "1f1b"})


def test_the_worst_device_deadlocks_without_the_global_order():
    failures = launch_cuda(2, train_in_program_order, worst=True, may_fail=True, limit=60)
    assert any(failure and "Deadlock in Operation(name='send'" in failure.message for failure in failures), failures
