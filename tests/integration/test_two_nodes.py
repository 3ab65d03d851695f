"""Two nodes under torchrun, in network namespaces that are joined by one virtual cable and by nothing else."""

import contextlib
import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.utils.jobs import Job
from tests.utils.launched import STEPS_IN_EPOCH

pytestmark = [
    pytest.mark.network,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not shutil.which("ip") or os.geteuid() != 0, reason="needs root and iproute2"),
]
ADDRESSES = ["10.213.0.1", "10.213.0.2"]
CABLE = "cable"
TIMEOUT = 40  # Also bounds how far apart the ranks may start.
RANKS = [[0, 1], [2, 3]]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, timeout=30)


@pytest.fixture
def namespaces():
    names = [f"lightning-pp-{os.getpid()}-{node}" for node in (0, 1)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", CABLE, "type", "veth", "peer", "name", CABLE, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", CABLE)
            for link in ("lo", CABLE):
                ip("-n", name, "link", "set", link, "up")
        yield names


@contextlib.contextmanager
def torchrun(namespaces, folder, port, **settings):
    """One pipeline on each node, so the cable carries the gradient reduction."""
    folder.mkdir()
    settings = {"epochs": 3, "nodes": 2, "timeout": TIMEOUT, **settings}
    with contextlib.ExitStack() as stack:
        jobs = []
        for node, name in enumerate(namespaces):
            command = ["ip", "netns", "exec", name, sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += ["--nproc-per-node=2", f"--node-rank={node}", f"--master-addr={ADDRESSES[0]}"]
            job = Job(
                [*command, f"--master-port={port}"], folder, f"node-{node}", {"GLOO_SOCKET_IFNAME": CABLE}, **settings
            )
            jobs.append(stack.enter_context(job))
        yield jobs


def finish(jobs):
    for job in jobs:
        assert job.await_end(400) == 0, job.output
    return [jobs[0].read(f"ended-{rank}") for rank in range(4)]


def test_a_cut_link_fails_on_both_sides_and_a_restart_continues_exactly(namespaces, tmp_path):
    with torchrun(namespaces, tmp_path / "whole", 29500) as jobs:
        expected = finish(jobs)[0]["weights"]

    checkpoints, step = str(tmp_path / "checkpoints"), STEPS_IN_EPOCH + 2
    with torchrun(namespaces, tmp_path / "cut", 29501, checkpoints=checkpoints, started_at=step, pause=True) as jobs:
        for job, ranks in zip(jobs, RANKS, strict=True):
            job.await_ranks(ranks, 400)
        ip("-n", namespaces[1], "link", "set", CABLE, "down")
        cut = time.time()
        (tmp_path / "cut" / "go").touch()
        for job, ranks in zip(jobs, RANKS, strict=True):
            assert job.await_end(2 * TIMEOUT + 120) != 0
            # torchrun ends a node's other ranks as soon as one has exited.
            reports = [job.read(f"ended-{rank}") for rank in ranks if (job.folder / f"ended-{rank}").exists()]
            assert any("out of reach" in r["error"] or "network is down" in r["error"] for r in reports), job.output
            print(*(f"after {report['time'] - cut:.0f} s: {report['error']}" for report in reports), sep="\n")
            assert all(report["time"] - cut < 2 * TIMEOUT + 20 for report in reports)

    ip("-n", namespaces[1], "link", "set", CABLE, "up")
    with torchrun(namespaces, tmp_path / "resumed", 29502, checkpoints=checkpoints) as jobs:
        for report in finish(jobs):
            assert report["first_step"] == STEPS_IN_EPOCH
            assert report["weights"] == expected
