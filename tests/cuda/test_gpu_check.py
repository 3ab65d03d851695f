"""`scripts/gpu-check`, on the fake device."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from gpu_check import jobs
from gpu_check.model import LanguageModel
from gpu_check.plan import Layout, checks_for
from gpu_check.training import Rank
from tests.fake_cuda.harness import launch_cuda, require_fake_cuda

pytestmark = pytest.mark.fake_cuda

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"


def gpu_check(*arguments):
    """The finished process, and its table's ranks and results by the check's name."""
    require_fake_cuda()
    environment = {**os.environ, "PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    done = subprocess.run([SCRIPT, *arguments], env=environment, capture_output=True, text=True, timeout=280)
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    return done, {name: (ranks, result) for name, ranks, result, _ in rows[1:]}


def test_each_kind_of_check_passes_on_two_devices():
    names = [
        "parity: 16-mixed",
        "parity: resuming a sharded checkpoint",
        "parity: replicas with a slow communication stream",
        "host syncs: bf16-true",
        "memory: sharding stage 2",
        "speed: DDP",
        "speed: FSDP2",
        "speed: pp_sharding, no pipeline",
        "hang: zero_bubble_v, sync_recv=True",
        "hang: an error on one rank",
    ]
    done, table = gpu_check("--fake", "--gpus", "2", "--only", *names)
    assert (done.returncode, table) == (0, dict.fromkeys(names, ("2, NCCL", "ok"))), done.stdout + done.stderr
    assert "which is no GPU" in done.stdout.splitlines()[0]


def test_one_device_is_shared_by_two_ranks():
    expected = {
        "parity: 1f1b": ("2, gloo", "ok"),
        "parity: one rank": ("1, NCCL", "ok"),
        "hang: reductions": ("", "skipped"),
    }
    done, table = gpu_check("--fake", "--gpus", "1", "--only", *expected)
    assert (done.returncode, table) == (0, expected), done.stdout + done.stderr


def test_a_check_that_does_not_end_is_reported_and_the_next_one_runs():
    done, table = gpu_check("--fake", "--gpus", "2", "--patience", "0.01", "--only", "sharding stage 2")
    assert (done.returncode, [result for _, result in table.values()]) == (1, ["HUNG", "HUNG"])
    assert "most recent call first" in done.stdout


def with_a_wrong_gradient():
    with mock.patch.object(LanguageModel, "training_step", lambda self, tokens, batch_idx: 1.01 * self(tokens)):
        return jobs.parity(Rank(dist.get_rank(), Layout(2), fake=True), {"pipeline_parallel_size": 1})[0]


def test_a_gradient_that_is_off_by_a_hundredth_fails_the_parity_check():
    assert launch_cuda(2, with_a_wrong_gradient) == [False, False]


@pytest.mark.parametrize("gpus", range(1, 9))
def test_the_pipelines_of_every_check_divide_its_ranks(gpus):
    for check in (check for check in checks_for(gpus) if check.layout and "options" in check.arguments):
        assert check.layout.ranks % check.arguments["options"]["pipeline_parallel_size"] == 0, check
