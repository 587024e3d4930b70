"""A store as `launch` starts it: python -m kvlift.store CAPACITY DETACHED LISTENER_FD OWNER_FD."""

import os
import signal
import socket
import sys
from pathlib import Path

from kvlift.store.server import Server


def main(capacity: int, detached: int, listener_fd: int, owner_fd: int) -> None:
    if detached and os.fork():
        return
    # Ctrl-C reaches the whole process group, and the owner may well survive it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    listener = socket.socket(fileno=listener_fd)
    try:
        Server(capacity).serve(listener, socket.socket(fileno=owner_fd), outlive_owner=bool(detached))
    finally:
        Path(listener.getsockname()).unlink(missing_ok=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
