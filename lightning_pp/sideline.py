"""A thread on each rank that talks through the rendezvous store, whatever the main thread is blocked in.

It carries two rare things: the news that a rank has failed, on which every rank closes its connections and so leaves
any wait, and requests for a tensor that was held back at a cut.
"""

from __future__ import annotations

import contextlib
import sys
import sysconfig
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp import wire
from lightning_pp.errors import PipelineError
from lightning_pp.mesh import exchange

_SLOW_POLL, _FAST_POLL = 0.1, 0.005
_STATUS_WAIT = 3.0  # For the other ranks to hear of a failure, before this one takes its connections away.
_GRACE = 0.5  # For this rank to run into the same error by itself.
_FAILED = "failed"
_CHUNK = 1 << 22  # The store refuses larger values.
_UNUSED_TAG = 0x7A11
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Sideline:
    """Collective over `group`, a gloo group. `groups` lists the groups to close on a failure."""

    def __init__(self, group: dist.ProcessGroup, groups: Callable[[], Iterable[Any]], timeout: timedelta) -> None:
        self.rank, self._ranks = dist.get_rank(), dist.get_process_group_ranks(group)
        self.serve: Callable[[Any], Tensor | None] = lambda _: None
        self.describe_wait: Callable[[], str | None] = lambda: None
        self._groups, self._timeout = groups, timeout
        prefix = f"lightning_pp/{exchange(uuid.uuid4().hex, group)[0]}"
        store = dist.distributed_c10d._get_default_store()
        self._requests = dist.PrefixStore(prefix, store)
        self._store = dist.PrefixStore(prefix, store.clone())  # A connection serves one call at a time.
        self._main = threading.get_ident()
        self._own_failure: str | None = None
        self._first_failure: tuple[int, str] | None = None
        self._statuses: list[str] = []
        self._stopping = self.closed_groups = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="lightning_pp-sideline", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(1)

    def fail(self, message: str) -> tuple[tuple[int, str] | None, list[str]]:
        """Tell all ranks that this one has failed.

        Returns the rank that failed first with its message, if it is another one, and what the others were doing.
        """
        self._own_failure = message
        self._wake.set()
        self._thread.join(2 * _STATUS_WAIT)
        if self._thread.is_alive():  # The store is out of reach.
            self._close_groups()
        first = self._first_failure
        return (None if first is None or first[0] == self.rank else first), self._statuses

    def fetch(self, rank: int, key: Any) -> Tensor | None:
        """Ask `rank` for `serve(key)`, as a host tensor."""
        if rank == self.rank:
            return self.serve(key)
        store = self._requests
        name = f"{rank}/{store.add(f'requests/{rank}', 1)}"
        store.set(f"request/{name}", wire.dumps(key))
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not store.check([f"reply/{name}"]):
            if not self._thread.is_alive() or time.monotonic() > deadline:
                raise PipelineError(f"Rank {self.rank} gave up waiting for rank {rank} to send a tensor of the step.")
            time.sleep(_FAST_POLL)
        layout, count = wire.loads(self._take(store, f"reply/{name}"))
        parts = [self._take(store, f"reply/{name}/{index}") for index in range(count)]
        return None if layout is None else wire.unpack_tensor(layout, parts)

    @staticmethod
    def _take(store: dist.Store, key: str) -> bytes:
        value = store.get(key)
        store.delete_key(key)
        return value

    def _listen(self) -> None:
        served, busy_until = 0, 0.0
        try:
            while True:
                self._wake.wait(_FAST_POLL if time.monotonic() < busy_until else _SLOW_POLL)
                if self._stopping:
                    return
                if self._own_failure is not None or self._store.check(["failure"]):
                    if self._share_failure():
                        return
                    break
                while self._store.check([f"request/{self.rank}/{served + 1}"]):
                    served += 1
                    self._reply(f"{self.rank}/{served}")
                    busy_until = time.monotonic() + 1
        except RuntimeError as error:
            if self._stopping:
                return
            if self._first_failure is None and self._own_failure is None:
                self._first_failure = 0, f"its process, which holds the rendezvous store, is gone ({error})"
        self._close_groups()

    def _reply(self, name: str) -> None:
        tensor = self.serve(wire.loads(self._take(self._store, f"request/{name}")))
        layout, data = (None, b"") if tensor is None else wire.pack_tensor(tensor)
        starts = range(0, len(data), _CHUNK)
        for index, start in enumerate(starts):
            self._store.set(f"reply/{name}/{index}", data[start : start + _CHUNK])
        self._store.set(f"reply/{name}", wire.dumps((layout, len(starts))))

    def _share_failure(self) -> bool:
        """Returns whether every rank has failed by itself, so that none is waiting for another."""
        self._wake.wait(_GRACE)
        store, own = self._store, self._own_failure
        first = store.get("failure") if own is None else store.compare_set("failure", "", f"{self.rank} {own}")
        rank, message = first.decode().split(" ", 1)
        self._first_failure = int(rank), message
        store.set(f"status/{self.rank}", self._status() if own is None else f"{_FAILED}: {own.splitlines()[0]:.200}")
        keys = [f"status/{rank}" for rank in self._ranks]
        deadline = time.monotonic() + _STATUS_WAIT
        while not store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._statuses = [
            f"rank {rank} {store.get(key).decode() if store.check([key]) else 'did not answer'}"
            for rank, key in zip(self._ranks, keys, strict=True)
        ]
        if self.rank == 0:  # The store usually lives in this process, and the others are still reading.
            time.sleep(0.2)
        return all(status.split()[2] == f"{_FAILED}:" for status in self._statuses)

    def _status(self) -> str:
        if wait := self.describe_wait():
            return f"was {wait}"
        frames = sys._current_frames()
        stack = traceback.extract_stack(frames[self._main]) if self._main in frames else []
        if stack and "lightning_pp" in stack[-1].filename:  # The step itself runs on a worker thread.
            stacks = [traceback.extract_stack(frame) for ident, frame in frames.items() if ident != self._main]
            busy = [s for s in stacks if any("relay" in f.filename for f in s) and "relay" not in s[-1].filename]
            stack = busy[0] if busy else stack
        places = [f for f in stack if not f.filename.startswith((*_LIBRARIES, "<"))][-1:] + stack[-1:]
        return "was in " + ", in ".join(dict.fromkeys(f"{f.name} ({f.filename}:{f.lineno})" for f in places))

    def _close_groups(self) -> None:
        self.closed_groups = True
        for group in list(self._groups()):
            with contextlib.suppress(RuntimeError, ValueError):
                if dist.get_backend(group) != "gloo":
                    group.abort()
                    continue
                # gloo has no abort, but it closes all of a group's connections when a wait times out.
                for peer in set(range(group.size())) - {group.rank()}:
                    with contextlib.suppress(RuntimeError):
                        group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
