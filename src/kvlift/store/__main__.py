"""A store as `launch` starts it: python -m kvlift.store DETACHED LISTENER_FD OWNER_FD."""

import logging
import os
import signal
import socket
import sys

import msgspec

from kvlift.errors import ConfigError
from kvlift.store import protocol
from kvlift.store.blueprint import BLUEPRINT_VARIABLE, Blueprint
from kvlift.store.listener import Listener
from kvlift.store.server import Server


def main(blueprint: Blueprint, detached: int, listener_fd: int, owner_fd: int) -> None:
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
    main(msgspec.json.decode(os.environ[BLUEPRINT_VARIABLE], type=Blueprint), *map(int, sys.argv[1:]))
