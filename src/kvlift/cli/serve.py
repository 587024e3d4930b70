"""`kvlift serve`: a store that engines share, and that outlives them."""

import grp
import logging
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from kvlift.cli.flags import takes_settings
from kvlift.cli.monitor import monitor
from kvlift.client.launch import arena_size
from kvlift.config import SETTINGS, load_settings
from kvlift.errors import ConfigError, KVLiftError
from kvlift.host.heap import use_one_heap
from kvlift.store.config import StoreConfig
from kvlift.store.listener import StoreListener, listen
from kvlift.store.runtime import runtime_folder
from kvlift.store.server import StoreServer
from kvlift.units import format_size

_CLUSTER_SETTINGS = [name for name in SETTINGS if name.startswith("cluster_")]

log = logging.getLogger("kvlift")


@takes_settings(
    "host_size",
    "disk_path",
    "disk_size",
    "disk_writes",
    "max_age",
    "eviction",
    "tenant_share",
    "trace_path",
    "trace_size",
    "object_url",
    "object_size",
    "object_loads",
    "encryption_key_file",
    *_CLUSTER_SETTINGS,
    store="The socket to listen on, which engines name.",
)
def serve(
    group: Annotated[str | None, typer.Option(metavar="NAME", help="A group whose members may use the store.")] = None,
    http: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Serve /metrics and /health, on loopback by default.")
    ] = None,
    **flags: object,
) -> None:
    """Run a store that several engines share, and that outlives them."""
    use_one_heap()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    settings = load_settings(flags, source="a flag")
    if group and not settings.store:
        raise ConfigError("--group needs a --store in a folder that the group can enter")
    path = (settings.store or runtime_folder() / "serve.sock").absolute()
    gid = _group_id(group) if group else None
    # Try the socket first, so that a start which can't succeed touches no folder.
    # It is closed again, since engines would wait on it while the tiers open.
    _listen(path, gid).close()
    store_config = StoreConfig.of(settings, arena_size(settings.host_size))
    with ExitStack() as stack:
        if http:
            stack.enter_context(monitor(http, path))
        tiers = store_config.open_tiers()
        server = StoreServer(store_config, tiers)
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop_signal, lambda *_: server.stop())
        listener = _listen(path, gid)
        for tier in tiers:
            if not tier.problem:
                log.info("kvlift: the %s has %s chunks", tier.name, f"{len(tier.keys):,}")
        if settings.object_url:
            log.info("kvlift: the object tier is %r", settings.object_url)
        for problem in server.problems:
            log.warning("kvlift: %s", problem)
        if settings.encryption_key_file:
            log.info("kvlift: chunks below RAM are encrypted")
        log.info("kvlift: serving %s of host memory at %r", format_size(store_config.capacity), str(path))
        is_flushed = server.serve(listener)
        if not is_flushed:
            raise KVLiftError("the disk could not be flushed, so what was only in RAM is lost")


def _listen(path: Path, gid: int | None) -> StoreListener:
    try:
        return StoreListener(listen(path, gid), gid, keeps_link=True)
    except OSError as error:
        raise ConfigError(f"store: can't listen at {str(path)!r}: {error.strerror or error}") from None


def _group_id(group: str) -> int:
    # A longer number may not fit in a group id.
    if group.isdecimal() and len(group) < 10:
        return int(group)
    try:
        return grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(f"--group: there is no group {group!r}") from None
