"""`kvlift serve`: a store that engines share, and that outlives them."""

import grp
import logging
import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from kvlift.cli.flags import takes_settings
from kvlift.cli.stores import signposted
from kvlift.config import SETTINGS, load_settings
from kvlift.errors import ConfigError, KVLiftError
from kvlift.store.blueprint import Blueprint
from kvlift.store.launch import arena_size, runtime_folder
from kvlift.store.monitor import monitor
from kvlift.store.server import Server
from kvlift.units import format_size

log = logging.getLogger("kvlift")


@takes_settings(
    "host_size",
    "disk_path",
    "disk_size",
    "disk_writes",
    "max_age",
    "eviction",
    "trace_path",
    "trace_size",
    *(name for name in SETTINGS if name.startswith("cluster_")),
    store="The socket to listen on, which engines name.",
)
def serve(
    group: Annotated[str | None, typer.Option(metavar="NAME", help="A group whose members may use the store.")] = None,
    http: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve /metrics and /health, on loopback by default.")
    ] = None,
    **settings: object,
) -> None:
    """Run a store that several engines share, and that outlives them."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    config = load_settings(settings, source="a flag")
    if group and not config.store:
        raise ConfigError("--group needs a --store in a folder that the group can enter")
    path = (config.store or runtime_folder() / "serve.sock").absolute()
    _vacate(path)
    blueprint = Blueprint.of(config, arena_size(config.host_size))
    with ExitStack() as stack:
        if http:
            stack.enter_context(monitor(http, path))
        gid = _gid(group) if group else None
        tiers = blueprint.open_tiers()
        server = Server(blueprint, tiers)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: server.stop())
        listener = stack.enter_context(_listen(path, gid))
        stack.enter_context(signposted(path))
        for tier in tiers:
            log.info("kvlift: %s", tier.problem or f"the {tier.name} has {len(tier.keys):,} chunks")
        log.info("kvlift: serving %s of host memory at %r", format_size(blueprint.capacity), str(path))
        if not server.serve(listener):
            raise KVLiftError("the disk could not be flushed, so what was only in RAM is lost")


def _vacate(path: Path) -> None:
    """Remove the socket of a store that was killed, and nothing else."""
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
                probe.connect(os.fspath(path))
            raise ConfigError(f"store: another store is listening at {str(path)!r}")
        if path.exists():
            raise ConfigError(f"store: can't listen at {str(path)!r}, which is not a socket")
    except ConnectionRefusedError:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise _unusable(path, error) from None


def _listen(path: Path, gid: int | None) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(mode=0o700 if gid is None else 0o711, parents=True, exist_ok=True)
        # Nobody can connect before `listen`, so there is no moment with the wrong mode.
        listener.bind(os.fspath(path))
        path.chmod(0o600 if gid is None else 0o660)
        os.chown(path, -1, -1 if gid is None else gid)
        listener.listen(256)
    except OSError as error:
        listener.close()
        raise _unusable(path, error) from None
    return listener


def _gid(group: str) -> int:
    try:
        return int(group) if group.isdecimal() and len(group) < 10 else grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(f"--group: there is no group {group!r}") from None


def _unusable(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"store: can't listen at {str(path)!r}: {error.strerror or error}")
