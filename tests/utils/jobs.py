"""Starting `launched.py` as a user would, and ending whatever it leaves."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil

SCRIPT = Path(__file__).with_name("launched.py")


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def as_from_a_terminal():
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs, and their children, ignore it.


class Job:
    """A context around one command, which gets a process group of its own, as it would from a shell."""

    def __init__(self, command, folder, name="output", environment=None, **settings):
        self.folder, self._log = folder, folder / f"{name}.log"
        variables = {**os.environ, "PYTHONPATH": str(SCRIPT.parents[2]), "OMP_NUM_THREADS": "1"}
        variables.update({"GLOO_SOCKET_IFNAME": "lo", **(environment or {})})
        command = [*map(str, command), str(SCRIPT), json.dumps({"folder": str(folder), **settings})]
        with self._log.open("w") as log:
            self.main = psutil.Popen(
                command, cwd=folder, env=variables, stdout=log, stderr=subprocess.STDOUT, preexec_fn=as_from_a_terminal
            )
        self._processes = {self.main.pid: self.main}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.running():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.main.wait()

    @property
    def output(self):
        return self._log.read_text()

    def running(self):
        """Its processes, including those seen earlier whose parent has gone."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._processes.update({child.pid: child for child in self.main.children(recursive=True)})
        return [process for process in self._processes.values() if is_running(process)]

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def await_ranks(self, ranks, limit=240):
        """Wait until `ranks` are training, and return their process ids."""
        deadline = time.monotonic() + limit
        while not all((self.folder / f"started-{rank}").exists() for rank in ranks):
            assert self.running() and time.monotonic() < deadline, self.output
            time.sleep(0.1)
        self.running()
        return [self.read(f"started-{rank}") for rank in ranks]

    def await_end(self, limit):
        deadline = time.monotonic() + limit
        while left := self.running():
            assert time.monotonic() < deadline, f"{left} still run after {limit} s:\n{self.output}"
            time.sleep(0.1)
        return self.main.wait()
