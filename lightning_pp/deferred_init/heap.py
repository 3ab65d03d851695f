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

    def bypass(self) -> None:
        """Map each large block on its own, so that freeing it returns it to the system."""
        if not self._bypassed:
            self._bypassed = True
            _set_threshold(LARGE)

    def restore(self) -> None:
        """glibc cannot be told to learn again, so leave it where learning ends."""
        if self._bypassed:
            self._bypassed = False
            _set_threshold(_LEARNED_AT_MOST)


def _set_threshold(nbytes: int) -> None:
    tuned = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, nbytes)
        mallopt(_M_TRIM_THRESHOLD, 2 * nbytes)
