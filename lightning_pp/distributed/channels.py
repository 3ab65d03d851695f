"""Channels carry frames: runs of host bytes from one rank to a neighbour, in order. The sender never waits.

A frame begins with its size as an unsigned 64-bit number.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import select
import socket
import struct
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from lightning_pp.distributed.collectives import all_gather_values
from lightning_pp.errors import PeerError

DEPTH = 3
_SIZE = struct.Struct("<Q")
_SMALLEST, _LARGEST = 1 << 16, 1 << 26
_FRAME, _OVERFLOW = 1, 2  # Tags. Others send over the same group with tag 0.


class Channel(Protocol):
    def allocate(self, size: int) -> Any:
        """A buffer to fill."""

    def dispatch(self) -> Callable[[], None] | None:
        """Send that buffer. Call the result once the peer is known to have read it."""

    def take(self) -> Any:
        """Wait for the next frame."""

    def give_back(self, ahead: bool) -> None:
        """That frame has been read."""

    def receive_ahead(self) -> None: ...
    def abort(self) -> None: ...


class _Buffer:
    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = mmap.mmap(-1, size)  # Pages that are never written cost nothing.
        self.tensor = torch.frombuffer(self.memory, dtype=torch.uint8)


class _Capacities:
    """The sizes of the next `DEPTH` receive buffers, as both ends work them out."""

    def __init__(self) -> None:
        self.upcoming = deque([_SMALLEST] * DEPTH)

    def advance(self, size: int) -> int:
        """Account for a frame of `size` bytes, and return the capacity that it meets."""
        capacity = self.upcoming[-1]
        while capacity < size <= _LARGEST:
            capacity *= 2
        self.upcoming.append(capacity)
        return self.upcoming.popleft()


class GlooChannel:
    """Over a gloo group, to its rank `peer`.

    gloo moves nothing until the receive is posted, but accepts a message shorter than the posted buffer. So the
    receiver keeps `DEPTH` buffers posted, and both sides derive their sizes from the frames that came `DEPTH` or more
    earlier. What does not fit follows under a second tag.
    """

    def __init__(self, group: Any, peer: int) -> None:
        self._group, self._peer = group, peer
        self._out_sizes, self._in_sizes = _Capacities(), _Capacities()
        self._spare: list[_Buffer] = []
        self._posted: deque[tuple[Any, _Buffer]] = deque()

    def allocate(self, size: int) -> Any:
        self._filling = self._spare.pop() if self._spare and self._spare[-1].size >= size else _Buffer(size)
        return self._filling.memory

    def dispatch(self) -> Callable[[], None]:
        buffer = self._filling
        (size,) = _SIZE.unpack_from(buffer.memory)
        capacity = self._out_sizes.advance(size)
        works = [self._group.send([buffer.tensor[: min(size, capacity)]], self._peer, _FRAME)]
        if size > capacity:
            works.append(self._group.send([buffer.tensor[capacity:size]], self._peer, _OVERFLOW))

        def release() -> None:
            for work in works:
                work.wait()
            if buffer.size <= _LARGEST:
                self._spare = sorted([*self._spare, buffer], key=lambda spare: spare.size)[-DEPTH:]

        return release

    def take(self) -> Any:
        if not self._posted:
            self._post(None)
        work, self._reading = self._posted.popleft()
        work.wait()
        first = self._reading
        (size,) = _SIZE.unpack_from(first.memory)
        self._in_sizes.advance(size)
        if size <= first.size:
            return first.memory
        whole = _Buffer(size)
        whole.tensor[: first.size] = first.tensor
        self._group.recv([whole.tensor[first.size :]], self._peer, _OVERFLOW).wait()
        return whole.memory

    def give_back(self, ahead: bool) -> None:
        if ahead:
            self._post(self._reading)

    def receive_ahead(self) -> None:
        while len(self._posted) < DEPTH:
            self._post(None)

    def _post(self, buffer: _Buffer | None) -> None:
        capacity = self._in_sizes.upcoming[len(self._posted)]
        if buffer is None or buffer.size != capacity:
            buffer = _Buffer(capacity)
        self._posted.append((self._group.recv([buffer.tensor], self._peer, _FRAME), buffer))

    def abort(self) -> None:
        """The group is closed with all the others."""


_NOTICE = struct.Struct("<QQ")  # The arena's number, and the frame's offset in it.
_ARENA = 1 << 24


class SharedMemoryChannel:
    """Between two processes of one machine: frames lie in shared memory, and a Unix socket says where.

    No other thread takes part, and nothing has to be posted. The reader frees a frame by zeroing its size.
    """

    def __init__(self, connection: socket.socket, timeout: timedelta) -> None:
        self._socket, self._timeout = connection, timeout.total_seconds()
        connection.settimeout(None)
        limit = struct.pack("ll", int(self._timeout), timeout.microseconds)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        self._ours: list[memoryview] = []
        self._theirs: list[memoryview] = []
        self._used = 0
        self._unsent: list[int] = []  # The descriptor of a new arena.
        self._frames: dict[int, list[tuple[memoryview, bytes]]] = {}  # By capacity.
        self._notices: deque[bytes] = deque()
        self._known: dict[bytes, memoryview] = {}

    def allocate(self, size: int) -> Any:
        capacity = max(1 << (size - 1).bit_length(), mmap.PAGESIZE)
        frames = self._frames.setdefault(capacity, [])
        for frame, notice in frames:
            if not _SIZE.unpack_from(frame)[0]:
                self._notice = notice
                return frame
        if not self._ours or self._used + capacity > len(self._ours[-1]):
            self._unsent.append(descriptor := os.memfd_create("lightning_pp"))
            os.ftruncate(descriptor, max(capacity, _ARENA))
            self._ours.append(memoryview(mmap.mmap(descriptor, 0)))
            self._used = 0
        self._notice = _NOTICE.pack(len(self._ours) - 1, self._used)
        frames.append((self._ours[-1][self._used : self._used + capacity], self._notice))
        self._used += capacity
        return frames[-1][0]

    def dispatch(self) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd)) for fd in self._unsent]
        while True:
            try:
                self._socket.sendmsg([self._notice], rights, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                break
            except BlockingIOError:
                self._make_room()
            except OSError as error:
                raise PeerError(f"The connection to a neighbouring pipeline rank is closed. ({error})") from error
        while self._unsent:
            os.close(self._unsent.pop())

    def _make_room(self) -> None:
        """The peer is hundreds of frames behind. Take its notices meanwhile, in case it is in the same position."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN | select.POLLOUT)
        events = poll.poll(min(self._timeout * 1000, 2**31 - 1))
        if not events:
            raise PeerError("Timed out waiting for a neighbouring pipeline rank to read its messages.")
        if events[0][1] & select.POLLIN:
            self._notices.append(self._listen())

    def _listen(self) -> bytes:
        try:
            notice, rights, _, _ = self._socket.recvmsg(_NOTICE.size, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            raise RuntimeError("Timed out.") from None
        except OSError:
            notice, rights = b"", []
        if not notice:
            raise RuntimeError("The connection is closed.")
        for _, _, data in rights:
            (descriptor,) = struct.unpack("i", data)
            self._theirs.append(memoryview(mmap.mmap(descriptor, 0)))
            os.close(descriptor)
        return notice

    def take(self) -> Any:
        notice = self._notices.popleft() if self._notices else self._listen()
        if notice not in self._known:
            arena, offset = _NOTICE.unpack(notice)
            self._known[notice] = self._theirs[arena][offset:]
        self._reading = self._known[notice]
        return self._reading

    def give_back(self, ahead: bool) -> None:
        _SIZE.pack_into(self._reading, 0, 0)

    def receive_ahead(self) -> None:
        """A frame is here as soon as it is sent."""

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def open_channels(group: dist.ProcessGroup, timeout: timedelta) -> dict[int, Channel]:
    """Connect each rank of a gloo group to its neighbours in a ring, through shared memory where that is possible."""
    rank, size = group.rank(), group.size()
    local = _meet_locally(group) if size > 1 else {}
    return {
        peer: SharedMemoryChannel(local[peer], timeout) if peer in local else GlooChannel(group, peer)
        for peer in {(rank - 1) % size, (rank + 1) % size} - {rank}
    }


def _meet_locally(group: dist.ProcessGroup) -> dict[int, socket.socket]:
    """The connections to those neighbours whose Unix sockets can be reached. Each rank calls the one before it."""
    rank, size = group.rank(), group.size()
    previous, following = (rank - 1) % size, (rank + 1) % size
    sockets: dict[str, socket.socket] = {}
    with contextlib.suppress(OSError, AttributeError):  # Linux only.
        os.close(os.memfd_create("lightning_pp"))
        made = {
            f"\0lightning_pp-{secrets.token_hex(16)}": socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            for _ in range(2)
        }
        for address, own in made.items():
            own.settimeout(10)
            own.bind(address)
        next(iter(made.values())).listen()
        sockets = made
    addresses = all_gather_values(list(sockets), group)  # Each rank's listener and caller.
    connections = {}
    if sockets and addresses[previous] and (rank or size > 2):  # Two ranks need only one connection.
        with contextlib.suppress(OSError):
            sockets[addresses[rank][1]].connect(addresses[previous][0])
            connections[previous] = sockets.pop(addresses[rank][1])
    if all_gather_values(bool(connections), group)[following]:
        # Anyone on the machine can connect to such a socket, but only the peer from the address that it has bound.
        while (accepted := sockets[addresses[rank][0]].accept())[1] != addresses[following][1].encode():
            accepted[0].close()
        connections[following] = accepted[0]
    for unused in sockets.values():
        unused.close()
    return connections
