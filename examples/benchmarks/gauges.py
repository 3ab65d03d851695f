"""What Linux says about a process's memory and traffic."""

from __future__ import annotations

import ctypes
import gc
import os
import resource
import socket
import stat
import struct
from pathlib import Path

_M_MMAP_THRESHOLD = -3
_TCP_BYTES_ACKED = 120  # The offset of `tcpi_bytes_acked` in `struct tcp_info`.


def return_freed_memory() -> None:
    """Make glibc give every freed tensor back to the system, so that resident memory is memory in use."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)
    # With this set, the strategy leaves the threshold alone after `configure_model`.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 << 10)


def use_huge_pages() -> None:
    """Fresh memory for every tensor costs page faults, and huge pages make them few. Call before any rank starts."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def record_no_collectives() -> None:
    """torch keeps a log of the last 2,000, which takes some megabytes. Call before any rank starts."""
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")


def _status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{key}:"))


def mapped_files() -> int:
    """The resident bytes that are files' pages, such as libraries' code."""
    return _status("RssFile")


class Resident:
    """Resident bytes, above those at construction."""

    def __init__(self) -> None:
        gc.collect()
        self.start = _status("VmRSS")
        self.take_peak()

    def now(self) -> int:
        return _status("VmRSS") - self.start

    def take_peak(self) -> int:
        """The kernel's high-water mark since the last call."""
        peak = _status("VmHWM") - self.start
        Path("/proc/self/clear_refs").write_text("5")
        return peak


def cap_memory(extra: int) -> None:
    """Make allocations fail once this process has `extra` more bytes of writable private memory than it has now."""
    limit = _status("VmData") + extra
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def bytes_sent() -> int:
    """The bytes that peers have acknowledged on all of this process's TCP connections."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES_ACKED + 8)
                    total += struct.unpack_from("Q", info, _TCP_BYTES_ACKED)[0]
        except OSError:  # Not TCP, or closed since the listing.
            continue
    return total
