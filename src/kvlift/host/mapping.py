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
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_WRITE = 23


def map_shared(descriptor: int, size: int) -> memoryview:
    """The file's bytes, which stay mapped for as long as any view of them lives."""
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        errno = ctypes.get_errno()
        raise OSError(errno, os.strerror(errno))
    _libc.madvise(address, size, mmap.MADV_DONTFORK)
    # A core dump should not hold gigabytes of users' KV.
    _libc.madvise(address, size, mmap.MADV_DONTDUMP)
    memory = (ctypes.c_uint8 * size).from_address(address)
    finalizer = weakref.finalize(memory, _unmap, os.getpid(), address, size)
    finalizer.atexit = False
    return memoryview(memory).cast("B")


def populate(address: int, size: int) -> None:
    """Fault pages in without changing them, and without the GIL. Linux before 5.14 ignores this."""
    _libc.madvise(address, size, _MADV_POPULATE_WRITE)


def zero(memory: memoryview) -> None:
    if memory:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        ctypes.memset(address, 0, len(memory))


def _unmap(mapping_pid: int, address: int, size: int) -> None:
    # In a forked child the range is free, and may hold something else by now.
    if os.getpid() == mapping_pid:
        _libc.munmap(address, size)
