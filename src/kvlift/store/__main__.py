"""A store as `kvlift.client.launch` starts it: python -m kvlift.store DETACHED LISTENER_FD OWNER_FD."""

import logging
import os
import signal
import socket
import sys

import msgspec

from kvlift import protocol
from kvlift.errors import ConfigError
from kvlift.host.heap import use_one_heap
from kvlift.store.config import CONFIG_VARIABLE, StoreConfig
from kvlift.store.listener import StoreListener
from kvlift.store.server import StoreServer


def main(config: StoreConfig, detached: bool, listener_fd: int, owner_fd: int) -> None:
    """The owner is the client that has started the store. A `detached` store leaves its process tree."""
    if detached and os.fork():
        return
    use_one_heap()
    # Ctrl-C reaches the whole process group, and the owner may well survive it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    listener = StoreListener(socket.socket(fileno=listener_fd))
    owner = socket.socket(fileno=owner_fd)
    try:
        server = StoreServer(config, config.open_tiers())
    except ConfigError as error:
        listener.close()
        refusal = protocol.Welcome(protocol.VERSION, refusal=str(error))
        owner.sendall(protocol.frame(refusal))
        return
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    server.serve(listener, owner, outlive_owner=detached)


if __name__ == "__main__":
    config = msgspec.json.decode(os.environ[CONFIG_VARIABLE], type=StoreConfig)
    detached, listener_fd, owner_fd = map(int, sys.argv[1:])
    main(config, bool(detached), listener_fd, owner_fd)
