"""Keep glibc from holding on to the memory of weights that were freed.

glibc learns to serve blocks of up to 32 MiB from its heap. Small lasting objects then split each freed block, the next
weight does not fit, and building a model one weight at a time takes nearly as much memory as building it whole.
"""

import ctypes
import os
import platform

LARGE = 128 << 10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LEARNED_AT_MOST = 32 << 20


class Heap:
    def __init__(self) -> None:
        self._bypassed = False

    def bypass(self, on: bool) -> None:
        """Map each large block on its own, so that freeing it returns it to the system.

        glibc cannot be told to adapt its threshold again, so switching this off leaves it at the most that glibc would.
        """
        if on == self._bypassed:
            return
        self._bypassed = on
        tuned = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
        if platform.libc_ver()[0] == "glibc" and not tuned:
            mallopt, threshold = ctypes.CDLL(None).mallopt, LARGE if on else _LEARNED_AT_MOST
            mallopt(_M_MMAP_THRESHOLD, threshold)
            mallopt(_M_TRIM_THRESHOLD, 2 * threshold)


def trim_heap() -> None:
    """Give the free pages in the midst of the heap back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
