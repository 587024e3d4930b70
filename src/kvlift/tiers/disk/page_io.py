"""Reading, writing and destroying runs of pages in an open file. Every call here may wait for the disk."""

import ctypes
import errno
import fcntl
import mmap
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from kvlift.core.places import PAGE
from kvlift.tiers.allocator import Run
from kvlift.tiers.tier import Views
from kvlift.units import MIB

DESTROY_SECONDS = 2.0
"""After this long, `destroy_runs` leaves the rest for another call."""
ZEROED_PAGES = 4 * MIB // PAGE
"""The most that one write overwrites."""

# Modes of fallocate(2). A hole can only be punched together with keeping the size.
KEEP_SIZE = 1
_PUNCH_HOLE = KEEP_SIZE | 2

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]

VectorCall = Callable[[int, list[memoryview], int], int]
"""`os.preadv` or `os.pwritev`."""


def fallocate(descriptor: int, mode: int, offset: int, size: int) -> bool:
    """Return whether it worked."""
    return not _libc.fallocate(descriptor, mode, offset, size)


def is_drive_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def drive_full_error() -> OSError:
    """What a short write stands for."""
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def transfer(call: VectorCall, descriptor: int, runs: Sequence[Run], views: Views) -> bool:
    """Read or write a chunk, and return whether all of it was. Its runs and its views are cut in different places."""
    views_left = deque(views)
    for start, num_pages in runs:
        buffers = []
        missing_bytes = PAGE * num_pages
        while missing_bytes:
            view = views_left.popleft()
            if len(view) > missing_bytes:
                views_left.appendleft(view[missing_bytes:])
                view = view[:missing_bytes]
            buffers.append(view)
            missing_bytes -= len(view)
        if _call_with_fallback(call, descriptor, buffers, PAGE * start) < PAGE * num_pages:
            return False
    return True


def destroy_runs(descriptor: int, runs: Iterable[Run]) -> tuple[list[Run], list[Run]]:
    """Punch these out, or else overwrite them. Return those that are done, and those that time ran out for."""
    runs_left = deque(_join_adjacent(runs))
    destroyed = []
    deadline = time.monotonic() + DESTROY_SECONDS
    file_size = os.fstat(descriptor).st_size
    while runs_left:
        start, num_pages = runs_left.popleft()
        if PAGE * start < file_size and not fallocate(descriptor, _PUNCH_HOLE, PAGE * start, PAGE * num_pages):
            if num_pages > ZEROED_PAGES:
                runs_left.appendleft((start + ZEROED_PAGES, num_pages - ZEROED_PAGES))
                num_pages = ZEROED_PAGES
            _overwrite(descriptor, start, num_pages)
        destroyed.append((start, num_pages))
        if time.monotonic() > deadline:
            break
    return destroyed, list(runs_left)


def _overwrite(descriptor: int, start: int, num_pages: int) -> None:
    """Write zeros, but only over pages that hold something: writing to a hole would take room."""
    buffer = memoryview(mmap.mmap(-1, PAGE * num_pages))
    num_bytes_read = _call_with_fallback(os.preadv, descriptor, [buffer], PAGE * start)
    num_pages_read = (num_bytes_read + PAGE - 1) // PAGE
    content = buffer[: PAGE * num_pages_read]
    zeros = bytes(len(content))
    if bytes(content) == zeros:
        return
    content[:] = zeros
    if _call_with_fallback(os.pwritev, descriptor, [content], PAGE * start) < len(content):
        raise drive_full_error()


def _call_with_fallback(call: VectorCall, descriptor: int, buffers: list[memoryview], offset: int) -> int:
    try:
        return call(descriptor, buffers, offset)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    # A file system may open a file for direct I/O and then refuse it, as where its blocks exceed a page.
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags & ~os.O_DIRECT)
    return call(descriptor, buffers, offset)


def _join_adjacent(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    previous_end = None
    for start, num_pages in sorted(runs):
        end = start + num_pages
        if start == previous_end:
            start, _ = joined.pop()
        joined.append((start, end - start))
        previous_end = end
    return joined
