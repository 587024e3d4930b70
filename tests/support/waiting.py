"""Waiting for what another thread or process does."""

import socket
import time
from contextlib import suppress


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def until_store_answers(path):
    """The socket's file is not enough: `kvlift serve` makes it once on trial, before it opens its tiers."""

    def answers():
        with suppress(OSError), socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(5)
            sock.connect(str(path))
            return sock.recv(1)
        return False

    eventually(answers)
