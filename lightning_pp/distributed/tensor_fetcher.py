"""Asking another rank, through the rendezvous store, for a tensor that it did not send. This is rare."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lightning_pp.distributed import serialization
from lightning_pp.errors import PeerError, PipelineError

FAST_POLL = 0.005
_CHUNK = 1 << 22  # The store refuses larger values.


class TensorFetcher:
    """Requests go through `asking`. The watchdog's thread answers them through `answering`, while `is_alive`."""

    def __init__(self, asking: Any, answering: Any, timeout: timedelta, is_alive: Callable[[], bool]) -> None:
        self.rank = dist.get_rank()
        self._requests, self._store, self._timeout, self._is_alive = asking, answering, timeout, is_alive
        self._serve: Callable[..., Tensor | None] = lambda *_: None
        self._served = 0

    def serve_with(self, serve: Callable[..., Tensor | None]) -> None:
        self._serve = serve

    def fetch(self, rank: int, *key: int) -> Tensor | None:
        """Ask `rank` for its `serve(*key)`, as a host tensor."""
        store = self._requests
        name = f"{rank}/{store.add(f'requests/{rank}', 1)}"
        store.set(f"request/{name}", serialization.dumps(key))
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not store.check([f"reply/{name}"]):
            if not self._is_alive() or time.monotonic() > deadline:
                raise PeerError(f"Rank {self.rank} gave up waiting for rank {rank} to send a tensor of the step.")
            time.sleep(FAST_POLL)
        layout, count, problem = serialization.loads(self._take(store, f"reply/{name}"))
        if problem is not None:
            raise PipelineError(f"Rank {rank} could not send rank {self.rank} a tensor of the step: {problem}")
        parts = [self._take(store, f"reply/{name}/{index}") for index in range(count)]
        return None if layout is None else serialization.unpack_tensor(layout, parts)

    @staticmethod
    def _take(store: dist.Store, key: str) -> bytes:
        value = store.get(key)
        store.delete_key(key)
        return value

    def answer(self) -> bool:
        """Answer the requests that have come, and return whether there were any."""
        before = self._served
        while self._store.check([f"request/{self.rank}/{self._served + 1}"]):
            self._served += 1
            self._reply(f"{self.rank}/{self._served}")
        return self._served > before

    def _reply(self, name: str) -> None:
        request = self._take(self._store, f"request/{name}")
        try:
            tensor = self._serve(*serialization.loads(request))
            layout, data = (None, b"") if tensor is None else serialization.pack_tensor(tensor)
        except Exception as error:  # The rank that asked raises it: this thread must live to hear of failures.
            self._store.set(f"reply/{name}", serialization.dumps((None, 0, f"{type(error).__name__}: {error}")))
            return
        starts = range(0, len(data), _CHUNK)
        for index, start in enumerate(starts):
            self._store.set(f"reply/{name}/{index}", data[start : start + _CHUNK])
        self._store.set(f"reply/{name}", serialization.dumps((layout, len(starts), None)))
