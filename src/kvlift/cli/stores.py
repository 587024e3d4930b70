"""Finding the stores that a command is about, and connecting to them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from kvlift.cli.flags import takes_settings
from kvlift.client import BlockingClient, ProtocolMismatch, StoreDown
from kvlift.client.launch import START_SECONDS, NamedStore, PrivateStore, StoreLauncher
from kvlift.config import load_settings
from kvlift.errors import KVLiftError, UsageError
from kvlift.store.runtime import runtime_folder, store_sockets
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE
from kvlift.tiers.object_store.bucket import ROOT
from kvlift.units import MIB

UNNAMED_MODEL = "(unnamed)"
"""What the commands call the model of chunks for which the store has no name."""
PROBE_SECONDS = 1.0
"""The deadline for a store that nobody asked for by name, or that is being watched."""
STORE_HELP = "The store's socket. Without it, your running stores are found."

takes_store_flags = takes_settings(
    store=STORE_HELP,
    disk_path="The folders of a store that is not running.",
    object_url="An object tier, without a running store.",
    encryption_key_file="With --object-url: the key of its hosts, by which their tenants are told apart.",
)


def select_stores(flags: Mapping[str, object], with_shared_tiers: bool = False) -> list[StoreLauncher]:
    """The store that the settings name by its socket or its tiers, or else all that are running.

    A store that is started for this command reaches only the shared tiers that flags name. `with_shared_tiers` adds
    those from variables and files.
    """
    settings = load_settings(flags, source="a flag")
    has_object_flag = bool(flags["object_url"] and settings.object_url)
    # The flags that name tiers win over a `store` from a variable or a file.
    if settings.store and (flags["store"] or not (flags["disk_path"] or has_object_flag)):
        return [NamedStore(settings.store)]

    # Settings that name a folder are about that folder, whatever else is running.
    if settings.disk_path or has_object_flag:
        if has_object_flag and not flags["disk_path"]:
            settings = replace(settings, disk_path=None)
        for folder in settings.disk_path or ():
            if not (folder / INDEX_FILE).exists() and not (folder / DATA_FILE).exists():
                raise UsageError(f"disk_path: {str(folder)!r} is not a kvlift folder")
        if has_object_flag:
            _refuse_unused_folder(str(settings.object_url))
        # Without a quota or an age, merely looking drops nothing. It gives a pool no memory.
        settings = replace(settings, host_size=MIB, disk_size=None, max_age=None, cluster_segment_size=0)
        if not with_shared_tiers:
            object_url = settings.object_url if has_object_flag else None
            settings = replace(settings, cluster_master=None, object_url=object_url)
        return [PrivateStore(settings)]

    paths = running_stores()
    if not paths:
        raise no_store_error("name its socket with --store, or its folder with --disk-path")
    return [NamedStore(path) for path in paths]


@contextmanager
def connect(launcher: StoreLauncher) -> Iterator[BlockingClient]:
    """A client for the length of a `with` block, in which losing the store raises a KVLiftError."""
    try:
        with closing(launcher.start()) as client:
            # A folder needs no key to be counted or cleared.
            problems = [problem for problem in client.problems if problem not in client.key_problems]
            if isinstance(launcher, PrivateStore) and problems:
                other_stores = "".join(f" {path}" for path in running_stores() if path != launcher.path)
                raise UsageError(f"{problems[0]}. If a store runs there, name it: --store{other_stores}")
            # Clearing millions of chunks takes seconds.
            client.set_deadline(START_SECONDS)
            yield client
    except StoreDown as down:
        raise KVLiftError(f"can't use the store {str(launcher.path)!r}: {down}") from None
    finally:
        launcher.reap()


def running_stores() -> list[Path]:
    """The sockets of this user's stores, frozen ones included: those are what an operator is looking for."""
    return sorted(path for path in store_sockets(runtime_folder()) if _has_listener(path))


def no_store_error(advice: str) -> UsageError:
    return UsageError(f"found no store of yours in {str(runtime_folder())!r}: {advice}")


def _refuse_unused_folder(object_url: str) -> None:
    """A store would create it, and a clear of a mistyped or unmounted folder would seem to have worked."""
    scheme, _, folder = object_url.partition("://")
    if scheme == "file" and not os.path.lexists(Path(folder) / ROOT):
        raise UsageError(f"object_url: {folder!r} is not a kvlift folder")


def _has_listener(path: Path) -> bool:
    try:
        BlockingClient.connect(path, PROBE_SECONDS).close()
    except ProtocolMismatch:
        return True
    except StoreDown as down:
        # A frozen store misses the deadline, or has a full backlog.
        return isinstance(down.__cause__, TimeoutError | BlockingIOError)
    return True
