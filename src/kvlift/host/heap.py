"""Giving free heap memory back to the system.

glibc has several heaps for a process's threads, and by itself shrinks each only from its end. So each would stay as
large as its worst burst of buffers has made it.
"""

import ctypes
import time
from math import inf

TRIM_SECONDS = 5.0

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_trimmed_at = -inf


def trim_heap_if_due() -> None:
    """It can take milliseconds, during which it doesn't hold the GIL. Without glibc it does nothing."""
    global _trimmed_at
    now = time.monotonic()
    if _malloc_trim and now >= _trimmed_at + TRIM_SECONDS:
        _trimmed_at = now
        _malloc_trim(ctypes.c_size_t(0))
