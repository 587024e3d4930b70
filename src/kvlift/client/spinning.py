"""Socket calls that keep the GIL and don't sleep, for as long as the store's answers usually take.

An answer takes some 50 microseconds. Being woken for it takes longer than that, and getting the GIL
back from a busy thread up to 5 ms. Only when the store is slow do these fall back on ordinary calls.
"""

import ctypes
import socket
import time

SPIN_SECONDS = 0.001
READ_BYTES = 1 << 16

_libc = ctypes.PyDLL(None)
for _call in (_libc.send, _libc.recv):
    _call.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _call.restype = ctypes.c_ssize_t
_WITHOUT_WAITING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def send(sock: socket.socket, data: bytes) -> None:
    if (sent := max(0, _libc.send(sock.fileno(), data, len(data), _WITHOUT_WAITING))) < len(data):
        sock.sendall(memoryview(data)[sent:], socket.MSG_NOSIGNAL)


def receive(sock: socket.socket, buffer: ctypes.Array[ctypes.c_char]) -> bytes:
    """What has arrived, or nothing at the end of the stream. `buffer` is scratch space of `READ_BYTES`."""
    until = time.monotonic() + SPIN_SECONDS
    while (count := _libc.recv(sock.fileno(), buffer, READ_BYTES, _WITHOUT_WAITING)) < 0:
        if time.monotonic() > until:
            return sock.recv(READ_BYTES)
        # The store may have been woken on this very core.
        _libc.sched_yield()
    return ctypes.string_at(buffer, count)
