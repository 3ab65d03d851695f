"""Messages between neighbouring ranks of a pipeline.

A message is a key, plain values and tensors. The values and the host tensors travel as one frame, for which the sender
never waits. A message that comes before it is wanted is put aside.

Device tensors follow as NCCL transfers, which are posted when the frame is read. So device work never waits for a send
that has not been issued. A transfer may block its sender, which is why `pipeline/ordering.py` gives them one order.
"""

from __future__ import annotations

import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp.distributed import serialization
from lightning_pp.distributed.channels import Channel, open_channels
from lightning_pp.distributed.mesh import Mesh, is_direct
from lightning_pp.errors import PeerError, PipelineError

_HEADER = struct.Struct("<QQ")  # bytes in the frame, bytes of plain values
_MOST_VIEWS = 256
_WORTH_A_TRANSFER = 1 << 18  # In bytes. Smaller tensors share one, and are copied out of it.
_FRAME, _SHARED = -1, 0  # Where a tensor travels. Higher numbers are transfers of its own.
_T = TypeVar("_T")


class MessageKey(NamedTuple):
    """`stage` is the one that the message is for."""

    what: str
    stage: int | None = None
    microbatch: int | None = None

    def __str__(self) -> str:
        microbatch = "" if self.microbatch is None else f" of micro-batch {self.microbatch}"
        return f"the {self.what}{microbatch}" + ("" if self.stage is None else f" for stage {self.stage}")


class Message(NamedTuple):
    """`values` are builtins."""

    values: Any
    tensors: list[Tensor]


class _Arrived(NamedTuple):
    """A message whose frame has been read. Its device tensors may still be on their way into `buffers`."""

    message: Message
    layouts: list[tuple[serialization.BufferLayout, bool, int]]  # With: on the device? Where does it travel?
    buffers: list[Tensor]
    works: list[dist.Work]


class PeerConnection:
    """Both directions between this rank and one neighbour, which is rank `peer` of the device's `group`, if any."""

    def __init__(self, channel: Channel, group: Any, peer: int, device: torch.device) -> None:
        self.channel, self._group, self._peer, self._device = channel, group, peer, device
        self.direct = group is not None
        self._unconfirmed: deque[tuple[Callable[[], None] | None, list[dist.Work], list[Tensor]]] = deque()
        self._aside: dict[MessageKey, deque[_Arrived]] = {}
        self._views: dict[Any, Tensor] = {}
        self._sent = self._received = self._sent_earlier = 0

    def send(self, key: MessageKey, values: Any, tensors: Sequence[Tensor]) -> None:
        layouts, sizes = [], {_FRAME: 0}
        for tensor in tensors:
            on_device, place = tensor.device == self._device, _FRAME
            if on_device and self.direct and tensor.numel():
                sizes.setdefault(_SHARED, 0)
                alone = len(tensors) == 1 or tensor.numel() * tensor.element_size() >= _WORTH_A_TRANSFER
                place = len(sizes) - 1 if alone else _SHARED
            layout, sizes[place] = serialization.lay_out(tensor, sizes.get(place, 0))
            layouts.append((layout, on_device, place))
        on_host, *transfers = sizes.values()
        text = serialization.dumps((tuple(key), values, layouts, transfers, self._received))
        start = serialization.aligned(_HEADER.size + len(text))

        frame, buffers = self.channel.allocate(start + on_host), self._allocate(transfers)
        _HEADER.pack_into(frame, 0, start + on_host, len(text))
        frame[_HEADER.size : _HEADER.size + len(text)] = text
        for tensor, (layout, _, place) in zip(tensors, layouts, strict=True):
            if place == _FRAME:
                self._view(frame, start, layout).copy_(tensor)
            else:
                serialization.device_view(buffers[place], layout).copy_(tensor)

        release = self.channel.dispatch()  # First, since a transfer may block until the peer has read the frame.
        works = [self._group.send([buffer], self._peer, 0) for buffer in buffers if buffer.numel()]
        self._unconfirmed.append((release, works, buffers))
        self._sent += 1

    def _allocate(self, sizes: list[int]) -> list[Tensor]:
        return [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes]

    def _view(self, frame: Any, start: int, layout: serialization.BufferLayout) -> Tensor:
        """Frames and shapes come round again, and making a tensor costs more than copying a small one."""
        if type(frame) is not memoryview:  # Only shared frames last.
            return serialization.host_view(frame, start, layout)
        if (view := self._views.get(key := (id(frame), start, layout))) is None:
            if len(self._views) == _MOST_VIEWS:
                del self._views[next(iter(self._views))]
            with torch.inference_mode(False):
                view = self._views[key] = serialization.host_view(frame, start, layout)
        return view

    def await_key(self, key: MessageKey, ahead: bool) -> None:
        """Read frames until one with `key` has come. Its device tensors may still be on their way."""
        while key not in self._aside:
            self._read(ahead)

    def receive(self, key: MessageKey, ahead: bool) -> Message:
        self.await_key(key, ahead)
        queue = self._aside[key]
        message, layouts, buffers, works = queue.popleft()
        if not queue:
            del self._aside[key]
        for work in works:
            work.wait()
        for index, (layout, _, place) in enumerate(layouts if works else ()):
            if place != _FRAME:  # Each needs a storage and a version counter of its own.
                view = serialization.device_view(buffers[place], layout)
                message.tensors[index] = view.clone() if place == _SHARED else view.data
        return message

    def _read(self, ahead: bool) -> None:
        frame = self.channel.take()
        _, length = _HEADER.unpack_from(frame)
        key, values, layouts, transfers, confirmed = serialization.loads(
            bytes(frame[_HEADER.size : _HEADER.size + length])
        )
        buffers = self._allocate(transfers)
        works = [self._group.recv([buffer], self._peer, 0) for buffer in buffers if buffer.numel()]
        start = serialization.aligned(_HEADER.size + length)
        tensors: list[Any] = [
            self._view(frame, start, layout).to(self._device if on_device else "cpu", copy=True)
            if place == _FRAME
            else None
            for layout, on_device, place in layouts
        ]
        self._aside.setdefault(key, deque()).append(_Arrived(Message(values, tensors), layouts, buffers, works))
        self._received += 1
        self.channel.give_back(ahead)
        self._release(confirmed)

    def _release(self, count: int) -> None:
        """Let go of the first `count` messages ever sent, which the peer is known to have read."""
        while self._sent - len(self._unconfirmed) < count:
            release, works, _ = self._unconfirmed.popleft()
            for work in works:
                work.wait()
            if release is not None:
                release()

    def settle(self) -> None:
        """Called between steps: what was sent before the previous call has been read by now."""
        self._release(self._sent_earlier)
        self._sent_earlier = self._sent


class Transport:
    """The connections of one rank, addressed by pipeline rank. A message to itself is copied, not sent."""

    def __init__(self, rank: int, connections: dict[int, PeerConnection], world_ranks: Sequence[int]) -> None:
        self.rank = rank
        self.size = len(world_ranks)
        self.waiting: tuple[int, MessageKey] | None = None
        self._connections, self._world_ranks = connections, world_ranks
        self._ahead = False
        self.direct = any(connection.direct for connection in connections.values())
        self._own: dict[MessageKey, Message] = {}

    def receive_ahead(self, ahead: bool) -> None:
        self._ahead = ahead
        if ahead:
            for connection in self._connections.values():
                connection.channel.receive_ahead()

    def send(self, peer: int, key: MessageKey, values: Any, tensors: Sequence[Tensor] = ()) -> None:
        """Send a snapshot of `tensors`, which must not require gradients."""
        if peer == self.rank:
            self._own[key] = Message(values, [tensor.clone() for tensor in tensors])
        else:
            self._connections[peer].send(key, values, tensors)

    def receive(self, peer: int, key: MessageKey) -> Message:
        if peer == self.rank:
            return self._own.pop(key)
        self.await_key(peer, key)
        return self._connections[peer].receive(key, self._ahead)

    def await_key(self, peer: int, key: MessageKey) -> None:
        self.waiting = peer, key
        started = time.monotonic()
        try:
            self._connections[peer].await_key(key, self._ahead)
        except PipelineError:
            raise
        except RuntimeError as error:
            rank, seconds = self._world_ranks[self.rank], time.monotonic() - started
            raise PeerError(f"Rank {rank} gave up after {seconds:.0f} s {self.describe_wait()}. ({error})") from error
        self.waiting = None

    def describe_wait(self) -> str | None:
        if (waiting := self.waiting) is None:
            return None
        return f"waiting for rank {self._world_ranks[waiting[0]]} to send {MessageKey(*waiting[1])}"

    def all_gather(self, value: _T) -> list[_T]:
        """Every rank's builtin value. Between neighbours this is quicker than a collective."""
        key, rank, last = MessageKey("vote"), self.rank, self.size - 1
        values = [value, *(self.receive(rank + 1, key).values if rank < last else ())]
        if rank > 0:
            self.send(rank - 1, key, values)
            values = self.receive(rank - 1, key).values
        if rank < last:
            self.send(rank + 1, key, values)
        return values

    def settle(self) -> None:
        for connection in self._connections.values():
            connection.settle()

    def abort(self) -> None:
        """End any wait, from another thread."""
        for connection in self._connections.values():
            connection.channel.abort()


def connect(mesh: Mesh) -> Transport:
    """Connect each rank of a pipeline to the next and the previous one, in a ring. Collective over the pipeline."""
    rank, channels = mesh.pipeline_rank, open_channels(mesh.pipeline_host, mesh.timeout)
    group: Any = mesh.pipeline if is_direct(mesh.device) else None
    # NCCL connects each direction of a pair on first use. Even pairs go first, so that they need not wait in a chain.
    pairs = [pair for peer in channels for pair in ((rank, peer), (peer, rank))] if group is not None else []
    for source, target in sorted(pairs, key=lambda pair: (min(pair) % 2, sorted(pair), pair)):
        operation, peer = (group.send, target) if source == rank else (group.recv, source)
        operation([torch.zeros(1, device=mesh.device)], peer, 0).wait()
    connections = {peer: PeerConnection(channel, group, peer, mesh.device) for peer, channel in channels.items()}
    return Transport(rank, connections, mesh.pipeline_ranks)
