"""Lets a rank read sharded weights by itself, as a hook on rank 0 does. A thread on each peer sends its shard.

This goes through the host, so it is slower than an all-gather. But it needs no order among the ranks.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import itertools
import sys
import threading
import time
import weakref
from datetime import timedelta
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_pp.distributed.mesh import Mesh
from lightning_pp.distributed.rank_status import RankState, status_of
from lightning_pp.errors import PeerError
from lightning_pp.sharding.slab import Slab
from lightning_pp.utils.profiling import Phase, phase

_REQUEST, _VERDICT, _DATA, _GOODBYE = range(0x5301, 0x5305)  # Tags.
_PATIENCE = 60.0  # In seconds, of a rank that has ended with peers that only wait.
_FOREVER = timedelta(days=3650)  # gloo closes its connections when a wait times out.


class _Topic(enum.IntEnum):
    SHARD = enum.auto()
    MASTERS = enum.auto()
    ACTIVITY = enum.auto()


class _Activity(enum.IntEnum):
    BUSY = enum.auto()
    WAITING = enum.auto()
    LEAVING = enum.auto()


class ShardServer:
    """One for each mesh. It runs until the process ends, and a rank that ends waits for its peers to end too."""

    _servers: ClassVar[weakref.WeakKeyDictionary[Mesh, ShardServer]] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, mesh: Mesh) -> ShardServer:
        if mesh not in cls._servers:
            cls._servers[mesh] = cls(mesh)
        return cls._servers[mesh]

    def __init__(self, mesh: Mesh) -> None:
        self._group: Any = mesh.shard_host
        self._device, self._timeout, self._rank = mesh.device, mesh.timeout, mesh.shard_rank
        self._peers = [(self._rank + shift) % mesh.shard_count for shift in range(1, mesh.shard_count)]
        self._slabs: weakref.WeakValueDictionary[int, Slab] = weakref.WeakValueDictionary()
        self._number_of: weakref.WeakKeyDictionary[Slab, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._written: torch.cuda.Event | None = None
        self._main, self._asking = threading.get_ident(), threading.Lock()
        self._is_leaving, self._last_needed = False, 0.0
        threading.Thread(target=self._serve, name="lightning_pp-shards", daemon=True).start()
        atexit.register(self._linger)
        mesh.note_served_shards()

    def offer(self, slab: Slab) -> None:
        """All ranks offer their parts of the same slabs, in the same order."""
        self._number_of[slab] = number = next(self._numbers)
        self._slabs[number] = slab

    def note_writes(self) -> None:
        """What the current stream has been given must end before a shard is sent."""
        if self._device.type == "cuda":
            self._written = torch.cuda.current_stream(self._device).record_event()

    @phase(Phase.ALL_GATHER_WEIGHTS)
    def fetch(self, slab: Slab, *, masters: bool = False) -> Tensor:
        """All of the slab, on its device."""
        own, bucket = slab.values(masters=masters), slab.bucket
        full = torch.empty(bucket.size, dtype=own.dtype, device="cpu")
        parts = {peer: full[bucket.bounds[peer] : bucket.bounds[peer + 1]].view(torch.uint8) for peer in self._peers}
        problem = f"`{bucket.params[0].name}` is sharded, and a rank that has a part of it"
        remedy = "Read it inside `with trainer.strategy.full_weights():`, which all ranks enter."
        try:
            found = self._ask(_Topic.MASTERS if masters else _Topic.SHARD, self._number_of[slab], parts)
        except RuntimeError as error:
            raise PeerError(f"{problem} does not answer. {remedy} ({error})") from None
        if not all(found):
            raise PeerError(f"{problem} has deleted the model. {remedy}")
        full = full.to(slab.shard.device)
        full[bucket.start : bucket.stop].copy_(own)
        return full

    def is_any_peer_busy(self) -> bool:
        return _Activity.BUSY in self._activities()

    def _activities(self) -> set[int]:
        return set(self._ask(_Topic.ACTIVITY, 0, {peer: torch.empty(0, device="cpu") for peer in self._peers}))

    def _ask(self, topic: _Topic, number: int, parts: dict[int, Tensor]) -> list[int]:
        verdicts = torch.zeros(len(parts), 1, dtype=torch.uint8, device="cpu")
        with self._asking:
            works = []
            for verdict, (peer, part) in zip(verdicts, parts.items(), strict=True):
                request = torch.tensor([self._rank, topic, number, len(part)], device="cpu")
                works += [self._group.send([request], peer, _REQUEST), self._group.recv([verdict], peer, _VERDICT)]
                works += [self._group.recv([part], peer, _DATA)] if len(part) else []
            for work in works:
                work.wait()
        return verdicts.flatten().tolist()

    def _serve(self) -> None:
        with contextlib.suppress(RuntimeError):  # The connections have closed, which those who ask find out too.
            while True:
                request = torch.empty(4, dtype=torch.int64, device="cpu")
                self._group.recv_anysource([request], _REQUEST).wait(_FOREVER)
                self._answer(*request.tolist())

    def _answer(self, peer: int, topic: int, number: int, size: int) -> None:
        data, verdict = None, 0
        if topic == _Topic.ACTIVITY:
            is_busy = not self._is_leaving and status_of(self._main).state is RankState.BUSY
            verdict = _Activity.LEAVING if self._is_leaving else _Activity.BUSY if is_busy else _Activity.WAITING
        elif (slab := self._slabs.get(number)) is not None:
            if self._written is not None:
                self._written.synchronize()
            data, verdict = slab.values(masters=topic == _Topic.MASTERS).cpu().view(torch.uint8), 1
            self._last_needed = time.monotonic()
        works = [self._group.send([torch.tensor([verdict], dtype=torch.uint8, device="cpu")], peer, _VERDICT)]
        if size:
            data = torch.empty(size, dtype=torch.uint8, device="cpu") if data is None else data
            works.append(self._group.send([data], peer, _DATA))
        for work in works:
            work.wait()

    def _linger(self) -> None:
        """At the end of the script, rank 0 may still be saving the model. One that waits for this rank is left."""
        if hasattr(sys, "last_value"):  # The script has failed.
            return
        self._is_leaving, self._last_needed, pause = True, time.monotonic(), 0.01
        deadline = time.monotonic() + self._timeout.total_seconds()
        with contextlib.suppress(RuntimeError):
            while (activities := self._activities()) != {_Activity.LEAVING}:
                if _Activity.BUSY in activities:
                    self._last_needed = time.monotonic()
                if time.monotonic() > min(deadline, self._last_needed + _PATIENCE):
                    return
                time.sleep(pause := min(2 * pause, 1.0))
            # A request that came while the interpreter shuts down would abort the process.
            box = torch.zeros(2, len(self._peers), 1, device="cpu")
            works = [self._group.recv([box[0, at]], peer, _GOODBYE) for at, peer in enumerate(self._peers)]
            for work in works + [self._group.send([box[1, 0]], peer, _GOODBYE) for peer in self._peers]:
                work.wait()
