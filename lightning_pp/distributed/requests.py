"""Asking another rank's watchdog, through the rendezvous store, for what that rank did not send. This is rare."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor

from lightning_pp.distributed import serialization
from lightning_pp.distributed.mailbox import Mailbox
from lightning_pp.errors import PeerError, PipelineError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 1.0
_CHUNK = 1 << 22  # The store refuses larger values.
_BUSY = "busy"
_PATIENCE = 60.0  # Seconds.
_HELD_UP = (
    "On a GPU, a NCCL operation that waits for the first rank may be holding up the other's device. In a step, set "
    "`CUDA_DEVICE_MAX_CONNECTIONS=1`, with which stages send all tensors unasked. In a hook, call "
    "`trainer.strategy.barrier()` before your own `torch.distributed` call."
)


class Requests:
    """The watchdog's thread answers them while it `is_alive`. `is_busy` says whether this rank is at work."""

    def __init__(
        self, mailbox: Mailbox, timeout: timedelta, is_alive: Callable[[], bool], is_busy: Callable[[], bool]
    ) -> None:
        self._mailbox, self._timeout, self._is_alive, self._is_busy = mailbox, timeout, is_alive, is_busy
        self._services: dict[str, Callable[..., Tensor | None]] = {}
        self._served = 0

    def serve_with(self, serve: Callable[..., Tensor | None], service: str = "step") -> None:
        self._services[service] = serve

    def fetch(self, rank: int, *key: int | str, service: str = "step") -> Tensor | None:
        """Ask `rank` for its `serve(*key)`, as a host tensor."""
        layout, parts = self._ask(rank, (service, *key), f"to send a tensor of the {service}")
        return None if layout is None else serialization.unpack_tensor(layout, parts)

    def is_busy(self, rank: int) -> bool:
        return bool(self._ask(rank, (_BUSY,), "to say what it is doing")[0])

    def _ask(self, rank: int, request: tuple[Any, ...], what: str) -> tuple[Any, list[bytes]]:
        store, own = self._mailbox.outgoing, self._mailbox.rank
        name = f"{rank}/{store.add(f'requests/{rank}', 1)}"
        store.set(f"request/{name}", serialization.dumps(request))
        self._mailbox.wake(rank)
        start, pause, warned = time.monotonic(), _FIRST_PAUSE, False
        while not store.check([f"reply/{name}"]):
            if not self._is_alive() or (waited := time.monotonic() - start) > self._timeout.total_seconds():
                raise PeerError(f"Rank {own} gave up waiting for rank {rank} {what}.")
            if waited > _PATIENCE and not warned:
                warned = True
                warnings.warn(f"Rank {own} is still waiting for rank {rank} {what}. {_HELD_UP}", stacklevel=1)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        value, count, problem = serialization.loads(_take(store, f"reply/{name}"))
        if problem is not None:
            raise PipelineError(f"Rank {own} asked rank {rank} {what}, which failed: {problem}")
        return value, [_take(store, f"reply/{name}/{index}") for index in range(count)]

    def answer(self) -> None:
        """Answer the requests that have come."""
        store = self._mailbox.incoming
        while store.check([f"request/{(name := f'{self._mailbox.rank}/{self._served + 1}')}"]):
            topic, *key = serialization.loads(store.get(f"request/{name}"))
            try:
                (value, data), problem = self._reply(topic, key), None
            except Exception as error:  # The rank that asked raises it: this thread must live to hear of failures.
                value, data, problem = None, b"", f"{type(error).__name__}: {error}"
            starts = range(0, len(data), _CHUNK)
            for index, start in enumerate(starts):
                store.set(f"reply/{name}/{index}", data[start : start + _CHUNK])
            store.set(f"reply/{name}", serialization.dumps((value, len(starts), problem)))
            self._served += 1
            store.delete_key(f"request/{name}")

    def _reply(self, topic: str, key: list[int | str]) -> tuple[Any, bytes]:
        if topic == _BUSY:
            return self._is_busy(), b""
        tensor = self._services[topic](*key) if topic in self._services else None
        return (None, b"") if tensor is None else serialization.pack_tensor(tensor)


def _take(store: Any, key: str) -> bytes:
    value: bytes = store.get(key)
    store.delete_key(key)
    return value
