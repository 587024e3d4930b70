"""Socket calls that keep the GIL and don't sleep, for as long as the store's answers usually take.

An answer takes some 50 microseconds. Being woken for it takes longer than that, and getting the GIL
back from a busy thread up to 5 ms. Only when the store is slow do these fall back on ordinary calls.
"""

import ctypes
import socket
import time

SPIN_SECONDS = 0.001
READ_BYTES = 1 << 16

# Calls through `PyDLL` keep the GIL.
_libc = ctypes.PyDLL(None)
for _function in (_libc.send, _libc.recv):
    _function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    _function.restype = ctypes.c_ssize_t
_WITHOUT_WAITING = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def send(sock: socket.socket, data: bytes) -> None:
    # An error counts as nothing sent. If it lasts, the ordinary call raises it.
    num_sent = max(0, _libc.send(sock.fileno(), data, len(data), _WITHOUT_WAITING))
    if num_sent < len(data):
        sock.sendall(memoryview(data)[num_sent:], socket.MSG_NOSIGNAL)


def receive(sock: socket.socket, buffer: ctypes.Array[ctypes.c_char]) -> bytes:
    """Return what has arrived, or nothing at the end of the stream. `buffer` is scratch space of `READ_BYTES`."""
    spin_until = time.monotonic() + SPIN_SECONDS
    while True:
        num_received = _libc.recv(sock.fileno(), buffer, READ_BYTES, _WITHOUT_WAITING)
        if num_received >= 0:
            return ctypes.string_at(buffer, num_received)
        if time.monotonic() > spin_until:
            return sock.recv(READ_BYTES)
        # The store may have been woken on this very core.
        _libc.sched_yield()
