"""Messages between neighbouring ranks of a pipeline.

A message is a key, plain values and tensors. Sending never waits, and a message that comes before it is wanted is put
aside, so a schedule cannot deadlock on the order of its messages.

Each direction between two ranks has groups of its own and is read strictly in order, which is all that NCCL allows.
The values and the host tensors travel as one *frame* over gloo. Device tensors follow as one NCCL transfer, whose
receive is posted only after the frame has been read: device work never waits for a send that has not been issued.

gloo moves nothing until the receive is posted, but accepts a message shorter than the posted buffer. So the receiver
keeps `DEPTH` buffers posted, and both sides derive their sizes from the frames that came `DEPTH` or more earlier.
What does not fit follows under a second tag.
"""

from __future__ import annotations

import mmap
import struct
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp import wire
from lightning_pp.errors import PeerError, PipelineError
from lightning_pp.mesh import Mesh

DEPTH = 3
_SMALLEST_FRAME = 1 << 16
_LARGEST_FRAME = 1 << 26
_HEADER = struct.Struct("<QQ")  # bytes in the frame, bytes of plain values
_FRAME, _OVERFLOW = 0, 1

Message = tuple[Any, list[Tensor]]


class Channel(NamedTuple):
    """One direction between two ranks. `peer` is the other rank's index in the groups."""

    host: Any
    device: Any | None
    peer: int


class _Frame:
    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = mmap.mmap(-1, size)  # Pages that are never written cost nothing.
        self.tensor = torch.frombuffer(self.memory, dtype=torch.uint8)


class _Capacities:
    """The sizes of the next `DEPTH` receive buffers, as both ends of a channel work them out."""

    def __init__(self) -> None:
        self.upcoming = deque([_SMALLEST_FRAME] * DEPTH)

    def advance(self, size: int) -> int:
        """Account for a frame of `size` bytes, and return the capacity that it meets."""
        capacity = self.upcoming[-1]
        while capacity < size <= _LARGEST_FRAME:
            capacity *= 2
        self.upcoming.append(capacity)
        return self.upcoming.popleft()


class Link:
    """Both directions between this rank and one neighbour."""

    def __init__(self, outgoing: Channel, incoming: Channel, device: torch.device) -> None:
        self._out, self._in, self._device = outgoing, incoming, device
        self.direct = outgoing.device is not None
        self._out_sizes, self._in_sizes = _Capacities(), _Capacities()
        self._unconfirmed: deque[tuple[list[Any], _Frame, Tensor | None]] = deque()
        self._spare: list[_Frame] = []
        self._posted: deque[tuple[Any, _Frame]] = deque()
        self._aside: dict[Hashable, deque[Any]] = {}
        self._sent = self._received = self._sent_earlier = 0

    def send(self, key: Hashable, values: Any, tensors: Sequence[Tensor]) -> None:
        layouts, sizes = [], [0, 0]
        for tensor in tensors:
            on_device = tensor.device == self._device
            direct = on_device and self._out.device is not None
            layout, sizes[direct] = wire.lay_out(tensor, sizes[direct])
            layouts.append((layout, on_device, direct))
        text = wire.dumps((key, values, layouts, sizes[True], self._received))
        start = wire.aligned(_HEADER.size + len(text))
        size = start + sizes[False]

        frame = self._spare.pop() if self._spare and self._spare[-1].size >= size else _Frame(size)
        _HEADER.pack_into(frame.memory, 0, size, len(text))
        frame.memory[_HEADER.size : _HEADER.size + len(text)] = text
        payload = torch.empty(sizes[True], dtype=torch.uint8, device=self._device) if sizes[True] else None
        for tensor, (layout, _, direct) in zip(tensors, layouts, strict=True):
            if not direct:
                wire.host_view(frame.memory, start, layout).copy_(tensor)
            elif payload is not None:
                wire.device_view(payload, layout).copy_(tensor)

        host, device, peer = self._out
        works = [device.send([payload], peer, 0)] if device is not None and payload is not None else []
        capacity = self._out_sizes.advance(size)
        works.append(host.send([frame.tensor[: min(size, capacity)]], peer, _FRAME))
        if size > capacity:
            works.append(host.send([frame.tensor[capacity:size]], peer, _OVERFLOW))
        self._unconfirmed.append((works, frame, payload))
        self._sent += 1

    def post(self, count: int) -> None:
        """Have at least `count` receive buffers posted."""
        while len(self._posted) < count:
            self._post(None)

    def _post(self, frame: _Frame | None) -> None:
        capacity = self._in_sizes.upcoming[len(self._posted)]
        if frame is None or frame.size != capacity:
            frame = _Frame(capacity)
        self._posted.append((self._in.host.recv([frame.tensor], self._in.peer, _FRAME), frame))

    def await_key(self, key: Hashable, ahead: bool) -> None:
        """Read frames until one with `key` has come. Its device tensors may still be on their way."""
        while key not in self._aside:
            self._read(ahead)

    def receive(self, key: Hashable, ahead: bool) -> Message:
        self.await_key(key, ahead)
        queue = self._aside[key]
        values, tensors, layouts, payload, work = queue.popleft()
        if not queue:
            del self._aside[key]
        if work is not None:
            work.wait()
        for index, (layout, _, direct) in enumerate(layouts):
            if direct:  # A copy, so that it has a storage and a version counter of its own.
                tensors[index] = wire.device_view(payload, layout).clone()
        return values, tensors

    def _read(self, ahead: bool) -> None:
        host, device, peer = self._in
        self.post(1)
        work, first = self._posted.popleft()
        work.wait()
        size, length = _HEADER.unpack_from(first.memory)
        self._in_sizes.advance(size)
        frame = first
        if size > first.size:
            frame = _Frame(size)
            frame.tensor[: first.size] = first.tensor
            host.recv([frame.tensor[first.size :]], peer, _OVERFLOW).wait()
        key, values, layouts, payload_size, confirmed = wire.loads(frame.memory[_HEADER.size : _HEADER.size + length])
        payload = work = None
        if device is not None:
            payload = torch.empty(payload_size, dtype=torch.uint8, device=self._device)
            work = device.recv([payload], peer, 0) if payload_size else None
        start = wire.aligned(_HEADER.size + length)
        tensors = [
            None
            if direct
            else wire.host_view(frame.memory, start, layout).to(self._device if on_device else "cpu", copy=True)
            for layout, on_device, direct in layouts
        ]
        self._aside.setdefault(key, deque()).append((values, tensors, layouts, payload, work))
        self._received += 1
        if ahead:
            self._post(first)
        self._release(confirmed)

    def _release(self, count: int) -> None:
        """Let go of the first `count` messages ever sent, which the peer is known to have read."""
        while self._sent - len(self._unconfirmed) < count:
            works, frame, _ = self._unconfirmed.popleft()
            for work in works:
                work.wait()
            if frame.size <= _LARGEST_FRAME:
                self._spare.append(frame)
        if len(self._spare) > 1:
            self._spare.sort(key=lambda frame: frame.size)
            del self._spare[:-DEPTH]

    def settle(self) -> None:
        """Called between steps: what was sent before the previous call has been read by now."""
        self._release(self._sent_earlier)
        self._sent_earlier = self._sent


class Transport:
    """The links of one rank, addressed by pipeline rank. A message to itself is copied, not sent."""

    def __init__(self, rank: int, links: dict[int, Link], world_ranks: Sequence[int]) -> None:
        self.rank = rank
        self.size = len(world_ranks)
        self.waiting: tuple[int, Any] | None = None
        self._links, self._world_ranks = links, world_ranks
        self._ahead = False
        self.direct = any(link.direct for link in links.values())
        self._own: dict[Hashable, Message] = {}

    def receive_ahead(self, ahead: bool) -> None:
        self._ahead = ahead
        if ahead:
            for link in self._links.values():
                link.post(DEPTH)

    def send(self, peer: int, key: Hashable, values: Any, tensors: Sequence[Tensor] = ()) -> None:
        """Send a snapshot of `tensors`, which must not require gradients."""
        if peer == self.rank:
            self._own[key] = values, [tensor.clone() for tensor in tensors]
        else:
            self._links[peer].send(key, values, tensors)

    def receive(self, peer: int, key: Any) -> Message:
        if peer == self.rank:
            return self._own.pop(key)
        self.await_key(peer, key)
        return self._links[peer].receive(key, self._ahead)

    def await_key(self, peer: int, key: Any) -> None:
        self.waiting = peer, key
        started = time.monotonic()
        try:
            self._links[peer].await_key(key, self._ahead)
        except PipelineError:
            raise
        except RuntimeError as error:
            rank, seconds = self._world_ranks[self.rank], time.monotonic() - started
            raise PeerError(f"Rank {rank} gave up after {seconds:.0f} s {self.describe_wait()}. ({error})") from error
        self.waiting = None

    def describe_wait(self) -> str | None:
        if (waiting := self.waiting) is None:
            return None
        peer, (what, stage, microbatch) = waiting
        stage_text = "" if stage is None else f" for stage {stage}"
        microbatch_text = "" if microbatch is None else f" of micro-batch {microbatch}"
        return f"waiting for rank {self._world_ranks[peer]} to send the {what}{microbatch_text}{stage_text}"

    def settle(self) -> None:
        for link in self._links.values():
            link.settle()


def connect(mesh: Mesh) -> Transport:
    """Link each rank of each pipeline to the next and the previous one, in a ring. Collective over the world."""
    direct = mesh.device.type != "cpu" and dist.get_backend() != "gloo"
    return link_ranks(mesh, mesh.new_group if direct else lambda _: None)


def link_ranks(mesh: Mesh, device_group: Callable[[list[list[int]]], Any]) -> Transport:
    """`device_group` makes a group for each pair of ranks and returns this rank's. Without one, all goes over gloo."""
    size, rank = mesh.pipeline_size, mesh.pipeline_rank
    pairs = sorted({(a, (a + step) % size) for a in range(size) for step in (1, -1)} - {(0, 0)})
    channels = {}
    for source, target in pairs:
        members = [sorted((ranks[source], ranks[target])) for ranks in mesh.pipelines]
        host = mesh.new_group(members, host=True)
        device = device_group(members)
        if rank not in (source, target):
            continue
        peer = int(rank == min(source, target))
        channels[source, target] = Channel(host, device, peer)
        if device is not None:  # NCCL connects on first use and blocks the host meanwhile, so do it in a fixed order.
            operation = device.send if rank == source else device.recv
            operation([torch.zeros(1, device=mesh.device)], peer, 0).wait()
    links = {b: Link(channels[a, b], channels[b, a], mesh.device) for a, b in channels if a == rank}
    return Transport(rank, links, mesh.pipeline_ranks)
