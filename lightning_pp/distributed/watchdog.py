"""Ending all ranks when one fails.

A thread on each rank waits for news in the rendezvous store, whatever the main thread is blocked in. On hearing that a
rank has failed, every rank closes its connections and so leaves any wait. The thread also answers `Requests`.
"""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from lightning_pp.distributed import serialization
from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.distributed.mailbox import Mailbox
from lightning_pp.distributed.rank_status import RankState, RankStatus
from lightning_pp.distributed.requests import Requests
from lightning_pp.utils.torch_compat import default_store

_KEEP_ALIVE = 60.0  # In seconds. Firewalls drop a connection that is silent for some minutes.
_MOST_RECONNECTIONS = 3  # In a row.
_STATUS_WAIT = 3.0  # For the other ranks to hear of a failure, before this one takes its connections away.
_GRACE = 0.5  # For this rank to run into the same error by itself.
_LONGEST_TEXT = 1 << 16


class Watchdog:
    """Collective over `group`, a gloo group.

    On a failure it asks `status` what this rank is doing, and then calls `close`, on its own thread.

    Attributes:
        statuses: After a failure, every rank's status, beginning with the rank that reported it.
    """

    def __init__(
        self, group: dist.ProcessGroup, timeout: timedelta, status: Callable[[], RankStatus], close: Callable[[], None]
    ) -> None:
        self.rank, self._ranks = dist.get_rank(), dist.get_process_group_ranks(group)
        self.statuses: dict[int, RankStatus] = {}
        self._status, self._close = status, close
        prefix = f"lightning_pp/{all_gather_values(uuid.uuid4().hex, group)[0]}"
        self._mailbox = Mailbox(default_store(), prefix, self.rank)
        self._own: RankStatus | None = None
        self._has_failed, self._ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._listen, name="lightning_pp-watchdog", daemon=True)
        self._keeper = threading.Thread(target=self._keep_alive, name="lightning_pp-keep-alive", daemon=True)
        self.requests = Requests(
            self._mailbox, timeout, self._thread.is_alive, lambda: status().state is RankState.BUSY
        )
        self._thread.start()
        self._keeper.start()

    def stop(self) -> None:
        self._ended.set()
        self._wake()
        self._keeper.join(1)
        self._thread.join(1)

    def fail(self, status: RankStatus) -> None:
        """Tell all ranks that this one has failed, and wait for their statuses."""
        self._own = status
        self._has_failed.set()
        self._wake()
        self._thread.join(2 * _STATUS_WAIT)
        if self._thread.is_alive() and not self.statuses:
            self._close()

    def is_anyone_busy(self) -> bool:
        """If no other rank is, all are waiting for each other."""
        return any(self.requests.is_busy(rank) for rank in self._ranks if rank != self.rank)

    def _wake(self) -> None:
        if self._thread.is_alive():
            with contextlib.suppress(RuntimeError):  # The thread then has an error too, which wakes it.
                self._mailbox.wake(self.rank)

    def _keep_alive(self) -> None:
        while not self._ended.wait(_KEEP_ALIVE):
            self._wake()

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):
            if self._await_failure():
                self._share_statuses()
        if not self._ended.is_set():
            self._close()

    def _await_failure(self) -> bool:
        """Returns False once stopped. Raises if the store is gone."""
        errors = 0
        while not self._ended.is_set():
            try:
                if self._own is not None or self._mailbox.incoming.check(["failure"]):
                    return True
                self.requests.answer()
                self._mailbox.wait()
                errors = 0
            except RuntimeError:
                if self._ended.is_set() or (errors := errors + 1) > _MOST_RECONNECTIONS:
                    raise
                self._mailbox.reconnect()
        return False

    def _share_statuses(self) -> None:
        store = self._mailbox.incoming
        if (first := int(store.compare_set("failure", "", str(self.rank)))) == self.rank:
            self._mailbox.wake_all(self._ranks)
        self._has_failed.wait(_GRACE)
        state, text = self._own or self._status()
        store.set(f"status/{self.rank}", serialization.dumps((state.name, text[:_LONGEST_TEXT])))
        keys = {rank: f"status/{rank}" for rank in (first, *self._ranks)}
        complete = self._await(list(keys.values()))
        found = [rank for rank, key in keys.items() if complete or store.check([key])]
        values = map(serialization.loads, store.multi_get([keys[rank] for rank in found]))
        statuses = {rank: RankStatus(RankState[name], text) for rank, (name, text) in zip(found, values, strict=True)}
        self.statuses = {rank: statuses.get(rank, RankStatus(RankState.SILENT)) for rank in keys}
        store.set(f"read/{self.rank}", "")
        if self.rank == 0:  # The store usually lives in this process, which may exit next.
            self._await([f"read/{rank}" for rank in found], 1.0)

    def _await(self, keys: list[str], seconds: float = _STATUS_WAIT) -> bool:
        deadline, pause = time.monotonic() + seconds, 0.02
        while not (complete := bool(self._mailbox.incoming.check(keys))) and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 0.25)
        return complete
