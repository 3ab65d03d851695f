"""Waking a thread of another rank through the rendezvous store, without polling.

The thread waits for its rank's key, which costs the store nothing until someone sets it. News is written first and the
key afterwards, and the thread deletes the key before it looks for news. So none is missed.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist

_LONGEST_WAIT = timedelta(days=20)  # The store counts milliseconds in 32 bits.
_RECONNECT = timedelta(seconds=1)


class Mailbox:
    """
    Attributes:
        incoming: The store, for the thread that waits. It has its own connection, as one serves one call at a time.
        outgoing: The store, for all other threads.
    """

    def __init__(self, store: Any, prefix: str, rank: int) -> None:
        self.rank, self._prefix = rank, prefix
        # torch's type stubs lack `clone`, and allow only text as values.
        self.outgoing: Any = dist.PrefixStore(prefix, store)
        self.incoming: Any = dist.PrefixStore(prefix, connection := store.clone())
        self._connection = connection

    def wait(self) -> None:
        self.incoming.wait([key := _key(self.rank)], _LONGEST_WAIT)
        self.incoming.delete_key(key)

    def wake(self, rank: int) -> None:
        """It does not wait for the store's answer, so it is safe when the store's process is frozen."""
        self.outgoing.set(_key(rank), "")

    def wake_all(self, ranks: list[int]) -> None:
        """For the thread that waits."""
        self.incoming.multi_set(list(map(_key, ranks)), [""] * len(ranks))

    def reconnect(self) -> None:
        """After an error. It fails soon if the store is gone, since a clone connects within its original's time-out."""
        usual = self._connection.timeout
        self._connection.set_timeout(_RECONNECT)
        incoming, outgoing = self._connection.clone(), self._connection.clone()
        for connection in (incoming, outgoing):
            connection.set_timeout(usual)
        self._connection = incoming
        self.incoming, self.outgoing = (dist.PrefixStore(self._prefix, store) for store in (incoming, outgoing))


def _key(rank: int) -> str:
    return f"wake/{rank}"
