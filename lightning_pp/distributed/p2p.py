"""Messages between neighbouring ranks of a pipeline.

A message is a key, plain values and tensors. Sending never waits, and a message that comes before it is wanted is put
aside, so a schedule cannot deadlock on the order of its messages.

The values and the host tensors travel as one frame. Device tensors follow as one NCCL transfer. Each direction has a
group of its own for that and is read strictly in order, which is all that NCCL allows. The receive is posted only after
the frame has been read, so device work never waits for a send that has not been issued.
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
from lightning_pp.distributed.channels import Channel, open_channel
from lightning_pp.distributed.mesh import Mesh
from lightning_pp.errors import PeerError, PipelineError

_HEADER = struct.Struct("<QQ")  # bytes in the frame, bytes of plain values
_MOST_VIEWS = 256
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
    """A message whose frame has been read. Its device tensors may still be on their way into `payload`."""

    message: Message
    layouts: list[tuple[serialization.BufferLayout, bool, bool]]  # With: on the device? In `payload`?
    payload: Tensor | None
    work: dist.Work | None


class DeviceGroups(NamedTuple):
    """The device groups for sending to a neighbour and for receiving from it, and its index in them."""

    outgoing: Any
    incoming: Any
    peer: int


class PeerConnection:
    """Both directions between this rank and one neighbour."""

    def __init__(self, channel: Channel, groups: DeviceGroups | None, device: torch.device) -> None:
        self.channel, self._groups, self._device = channel, groups, device
        self.direct = groups is not None
        self._unconfirmed: deque[tuple[Callable[[], None] | None, Any, Tensor | None]] = deque()
        self._aside: dict[MessageKey, deque[_Arrived]] = {}
        self._views: dict[Any, Tensor] = {}
        self._sent = self._received = self._sent_earlier = 0

    def send(self, key: MessageKey, values: Any, tensors: Sequence[Tensor]) -> None:
        layouts, sizes = [], [0, 0]
        for tensor in tensors:
            on_device = tensor.device == self._device
            direct = on_device and self.direct
            layout, sizes[direct] = serialization.lay_out(tensor, sizes[direct])
            layouts.append((layout, on_device, direct))
        text = serialization.dumps((tuple(key), values, layouts, sizes[True], self._received))
        start = serialization.aligned(_HEADER.size + len(text))
        size = start + sizes[False]

        frame = self.channel.allocate(size)
        _HEADER.pack_into(frame, 0, size, len(text))
        frame[_HEADER.size : _HEADER.size + len(text)] = text
        payload = torch.empty(sizes[True], dtype=torch.uint8, device=self._device) if sizes[True] else None
        for tensor, (layout, _, direct) in zip(tensors, layouts, strict=True):
            if not direct:
                self._view(frame, start, layout).copy_(tensor)
            elif payload is not None:
                serialization.device_view(payload, layout).copy_(tensor)

        groups = self._groups
        work = groups.outgoing.send([payload], groups.peer, 0) if groups and payload is not None else None
        self._unconfirmed.append((self.channel.dispatch(), work, payload))
        self._sent += 1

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
        message, layouts, payload, work = queue.popleft()
        if not queue:
            del self._aside[key]
        if work is not None:
            work.wait()
        for index, (layout, _, direct) in enumerate(layouts):
            if direct and payload is not None:  # A copy, so that it has a storage and a version counter of its own.
                message.tensors[index] = serialization.device_view(payload, layout).clone()
        return message

    def _read(self, ahead: bool) -> None:
        frame = self.channel.take()
        _, length = _HEADER.unpack_from(frame)
        key, values, layouts, payload_size, confirmed = serialization.loads(
            bytes(frame[_HEADER.size : _HEADER.size + length])
        )
        payload = work = None
        if groups := self._groups:
            payload = torch.empty(payload_size, dtype=torch.uint8, device=self._device)
            work = groups.incoming.recv([payload], groups.peer, 0) if payload_size else None
        start = serialization.aligned(_HEADER.size + length)
        tensors: list[Any] = [
            None if direct else self._view(frame, start, layout).to(self._device if on_device else "cpu", copy=True)
            for layout, on_device, direct in layouts
        ]
        self._aside.setdefault(key, deque()).append(_Arrived(Message(values, tensors), layouts, payload, work))
        self._received += 1
        self.channel.give_back(ahead)
        self._release(confirmed)

    def _release(self, count: int) -> None:
        """Let go of the first `count` messages ever sent, which the peer is known to have read."""
        while self._sent - len(self._unconfirmed) < count:
            release, work, _ = self._unconfirmed.popleft()
            if work is not None:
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
    """Connect each rank of each pipeline to the next and the previous one, in a ring. Collective over the world."""
    direct = mesh.device.type != "cpu" and dist.get_backend() != "gloo"
    return connect_ranks(mesh, mesh.new_group if direct else lambda _: None)


def connect_ranks(mesh: Mesh, device_group: Callable[[list[list[int]]], Any]) -> Transport:
    """`device_group` makes a group for each pair of ranks and returns this rank's. Without one, all goes in frames."""
    size, rank = mesh.pipeline_size, mesh.pipeline_rank
    connections = {}
    for low, high in sorted({tuple(sorted((a, (a + 1) % size))) for a in range(size)} - {(0, 0)}):
        members = [[ranks[low], ranks[high]] for ranks in mesh.pipelines]
        host, upward, downward = mesh.new_group(members, host=True), device_group(members), device_group(members)
        if rank not in (low, high):
            continue
        groups = None
        if upward is not None:
            groups = DeviceGroups(upward, downward, 1) if rank == low else DeviceGroups(downward, upward, 0)
            for group in (upward, downward):  # NCCL connects on first use and blocks the host meanwhile.
                operation = group.send if group is groups.outgoing else group.recv
                operation([torch.zeros(1, device=mesh.device)], groups.peer, 0).wait()
        connections[low + high - rank] = PeerConnection(open_channel(host, mesh.timeout), groups, mesh.device)
    return Transport(rank, connections, mesh.pipeline_ranks)
