"""Under Lightning's own launcher, a signal to any rank leaves no process and no thread behind."""

import os
import signal
import sys
import time

import pytest

from tests.utils.harness import free_port
from tests.utils.jobs import Job

LIMIT = 20


def interrupt(folder, send):
    """Send a signal in mid-training. Returns the job and the reports of the ranks that left `fit`."""
    with Job([sys.executable], folder, environment={"MASTER_PORT": str(free_port())}, epochs=100_000) as job:
        pids = job.await_ranks([0, 1])
        time.sleep(0.3)
        sent = time.time()
        send(pids)
        job.await_end(2 * LIMIT)
    reports = {rank: job.read(f"ended-{rank}") for rank in (0, 1) if (folder / f"ended-{rank}").exists()}
    for report in reports.values():
        assert report["time"] - sent < LIMIT and report["threads"] == [], job.output
    return job, reports


@pytest.mark.slow
def test_when_the_main_process_is_killed_the_others_say_so_and_exit(tmp_path):
    _, reports = interrupt(tmp_path, lambda pids: os.kill(pids[0], signal.SIGKILL))
    assert "rank 0" in reports[1]["error"] and "has died" in reports[1]["error"]


@pytest.mark.slow
def test_when_another_rank_is_killed_the_run_fails(tmp_path):
    job, reports = interrupt(tmp_path, lambda pids: os.kill(pids[1], signal.SIGKILL))
    assert job.main.returncode != 0
    # Lightning's observer of child processes may be the first to notice, and then kills the main process.
    assert "No answer from rank 1" in reports[0]["error"] if reports else "terminated with code -9" in job.output


@pytest.mark.slow
def test_ctrl_c(tmp_path):
    job, reports = interrupt(tmp_path, lambda pids: os.killpg(pids[0], signal.SIGINT))
    assert job.main.returncode != 0 and "KeyboardInterrupt" in job.output
    assert 0 in reports, job.output


@pytest.mark.slow
def test_sigterm(tmp_path):
    job, reports = interrupt(tmp_path, lambda pids: os.kill(pids[0], signal.SIGTERM))
    assert all("SIGTERMException" in reports[rank]["error"] for rank in (0, 1)), job.output
