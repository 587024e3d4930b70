"""Keeping glibc's malloc from holding more memory than a store uses."""

import ctypes
import time
from math import inf

TRIM_SECONDS = 5.0

# This is from malloc.h.
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)
_mallopt = getattr(_libc, "mallopt", None)
_malloc_trim = getattr(_libc, "malloc_trim", None)
_trimmed_at = -inf


def use_one_heap() -> None:
    """Have all threads share one heap. Call it before any has started. Without glibc it does nothing.

    By default there are up to eight for each core. A store's hundreds of threads slowly fragment every one of them,
    and gain little from them, since they mostly allocate while they hold the GIL.
    """
    if _mallopt:
        _mallopt(_M_ARENA_MAX, 1)


def trim_heap_if_due() -> None:
    """Give free memory back to the system. Without glibc it does nothing.

    By itself, malloc shrinks a heap only from its end, so it would stay as large as its worst burst of buffers.
    Trimming can take milliseconds, during which it doesn't hold the GIL.
    """
    global _trimmed_at
    now = time.monotonic()
    if _malloc_trim and now >= _trimmed_at + TRIM_SECONDS:
        _trimmed_at = now
        _malloc_trim(ctypes.c_size_t(0))
