"""Mapping the arena so that only this process keeps it alive.

A forked child must hold neither the mapping nor a descriptor, or a killed client's memory would outlive
it. `mmap.mmap` won't do before Python 3.13, since it keeps a descriptor of its own.
"""

import ctypes
import mmap
import os
import weakref

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_WRITE = 23


def map_shared(descriptor: int, size: int) -> memoryview:
    """The file's bytes, which stay mapped for as long as any view of them lives."""
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # Nor should a core dump hold gigabytes of users' KV.
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
        _libc.madvise(address, size, advice)
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _unmap, os.getpid(), address, size).atexit = False
    return memoryview(memory).cast("B")


def populate(address: int, size: int) -> None:
    """Fault pages in without changing them, and without the GIL. Linux before 5.14 ignores this."""
    _libc.madvise(address, size, _MADV_POPULATE_WRITE)


def zero(memory: memoryview) -> None:
    if memory:
        ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(memory)), 0, len(memory))


def _unmap(owner: int, address: int, size: int) -> None:
    # In a forked child the range is free, and may hold something else by now.
    if os.getpid() == owner:
        _libc.munmap(address, size)
