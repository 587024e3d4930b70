"""A store as `launch` starts it: python -m kvlift.store DETACHED LISTENER_FD OWNER_FD."""

import logging
import os
import signal
import socket
import sys

import msgspec

from kvlift import protocol
from kvlift.errors import ConfigError
from kvlift.store.config import CONFIG_VARIABLE, StoreConfig
from kvlift.store.listener import Listener
from kvlift.store.server import Server


def main(blueprint: StoreConfig, detached: int, listener_fd: int, owner_fd: int) -> None:
    if detached and os.fork():
        return
    # Ctrl-C reaches the whole process group, and the owner may well survive it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    listener, owner = Listener(socket.socket(fileno=listener_fd)), socket.socket(fileno=owner_fd)
    try:
        server = Server(blueprint, blueprint.open_tiers())
    except ConfigError as error:
        listener.close()
        owner.sendall(protocol.frame(protocol.Welcome(protocol.VERSION, refusal=str(error))))
        return
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    server.serve(listener, owner, outlive_owner=bool(detached))


if __name__ == "__main__":
    main(msgspec.json.decode(os.environ[CONFIG_VARIABLE], type=StoreConfig), *map(int, sys.argv[1:]))
