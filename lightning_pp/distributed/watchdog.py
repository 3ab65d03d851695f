"""Ending all ranks when one fails.

A thread on each rank polls the rendezvous store, whatever the main thread is blocked in. On the news that a rank has
failed, every rank closes its connections and so leaves any wait. The thread also answers the `TensorFetcher`.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_pp.distributed import serialization
from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.distributed.rank_status import RankState, RankStatus
from lightning_pp.distributed.tensor_fetcher import FAST_POLL, TensorFetcher
from lightning_pp.utils.torch_compat import default_store

_SLOW_POLL = 0.1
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
        # torch's type stubs lack `clone`, and allow only text as values.
        store: Any = default_store()
        self._store: Any = dist.PrefixStore(prefix, store.clone())  # A connection serves one call at a time.
        self._own: RankStatus | None = None
        self._stopping = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="lightning_pp-watchdog", daemon=True)
        self.fetcher = TensorFetcher(dist.PrefixStore(prefix, store), self._store, timeout, self._thread.is_alive)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(1)

    def fail(self, status: RankStatus) -> None:
        """Tell all ranks that this one has failed, and wait for their statuses."""
        self._own = status
        self._wake.set()
        self._thread.join(2 * _STATUS_WAIT)
        if self._thread.is_alive() and not self.statuses:
            self._close()

    def _listen(self) -> None:
        busy_until = 0.0
        try:
            while True:
                self._wake.wait(FAST_POLL if time.monotonic() < busy_until else _SLOW_POLL)
                if self._stopping:
                    return
                if self._own is not None or self._store.check(["failure"]):
                    self._share_statuses()
                    break
                if self.fetcher.answer():
                    busy_until = time.monotonic() + 1
        except RuntimeError:
            if self._stopping:
                return
        self._close()

    def _share_statuses(self) -> None:
        store = self._store
        first = int(store.compare_set("failure", "", str(self.rank)))
        self._wake.wait(_GRACE)
        state, text = self._own or self._status()
        store.set(f"status/{self.rank}", serialization.dumps((state.name, text[:_LONGEST_TEXT])))
        keys = {rank: f"status/{rank}" for rank in (first, *self._ranks)}
        self._await(list(keys.values()))
        found = {rank: serialization.loads(store.get(key)) for rank, key in keys.items() if store.check([key])}
        statuses = {rank: RankStatus(RankState[name], text) for rank, (name, text) in found.items()}
        self.statuses = {rank: statuses.get(rank, RankStatus(RankState.SILENT)) for rank in keys}
        store.set(f"read/{self.rank}", "")
        if self.rank == 0:  # The store usually lives in this process, which may exit next.
            self._await([f"read/{rank}" for rank in found], 1.0)

    def _await(self, keys: list[str], seconds: float = _STATUS_WAIT) -> None:
        deadline = time.monotonic() + seconds
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.02)
