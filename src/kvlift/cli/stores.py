"""Finding the stores that a command is about."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kvlift.cli.flags import takes_settings
from kvlift.client import BlockingClient, ProtocolMismatch, StoreDown
from kvlift.client.launch import START_SECONDS, Launcher, NamedStore, PrivateStore
from kvlift.config import load_settings
from kvlift.core.status import StoreActivity, StoreContents
from kvlift.errors import KVLiftError, UsageError
from kvlift.store.runtime import runtime_folder, sockets
from kvlift.tiers.disk.files import DATA, INDEX
from kvlift.units import MIB

UNNAMED = "(unnamed)"
PATIENCE_SECONDS = 1.0
"""For a store that nobody asked for by name, or that is being watched."""
STORE_HELP = "The store's socket. Without it, your running stores are found."

names_a_store = takes_settings(store=STORE_HELP, disk_path="The folders of a store that is not running.")


class Sight(NamedTuple):
    """One look at a store."""

    surveyed: StoreContents
    observed: StoreActivity

    @classmethod
    def of(cls, store: BlockingClient) -> "Sight":
        observed = store.activity()
        return cls(store.contents(), observed)


def look(path: Path) -> Sight | str:
    """At a running store, or else why that failed."""
    try:
        with closing(BlockingClient.connect(path, PATIENCE_SECONDS)) as store:
            store.set_deadline(PATIENCE_SECONDS)
            return Sight.of(store)
    except ProtocolMismatch as mismatch:
        return str(mismatch)
    except StoreDown as down:
        return f"it doesn't answer: {down}"


def chosen(flags: Mapping[str, object]) -> list[Launcher]:
    """The store that the settings name, or else all that are running."""
    settings = load_settings(flags, source="a flag")
    if settings.store and (flags["store"] or not flags["disk_path"]):
        return [NamedStore(settings.store)]
    # Settings that name a folder are about that folder, whatever else is running.
    if not settings.disk_path:
        if not (found := running()):
            raise none_found("name its socket with --store, or its folder with --disk-path")
        return [*map(NamedStore, found)]
    if missing := [folder for folder in settings.disk_path if not any((folder / n).exists() for n in (INDEX, DATA))]:
        raise UsageError(f"disk_path: {str(missing[0])!r} is not a kvlift folder")
    # Without a quota or an age, so that merely looking drops nothing, and about that folder alone.
    return [PrivateStore(replace(settings, host_size=MIB, disk_size=None, max_age=None, cluster_master=None))]


@contextmanager
def connected(launcher: Launcher) -> Iterator[BlockingClient]:
    try:
        with ExitStack() as stack:
            stack.callback(launcher.reap)
            store = stack.enter_context(closing(launcher.start()))
            if isinstance(launcher, PrivateStore) and store.problems:
                others = "".join(f" {path}" for path in running() if path != launcher.path)
                raise UsageError(f"{store.problems[0]}. If a store runs there, name it: --store{others}")
            # Clearing millions of chunks takes seconds.
            store.set_deadline(START_SECONDS)
            yield store
    except StoreDown as down:
        raise KVLiftError(f"can't use the store {str(launcher.path)!r}: {down}") from None


def running() -> list[Path]:
    """This user's stores, frozen ones included: those are what an operator is looking for."""
    return sorted(filter(_listens, sockets(runtime_folder())))


def none_found(advice: str) -> UsageError:
    return UsageError(f"found no store of yours in {str(runtime_folder())!r}: {advice}")


def _listens(path: Path) -> bool:
    try:
        BlockingClient.connect(path, PATIENCE_SECONDS).close()
    except ProtocolMismatch:
        return True
    except StoreDown as down:
        return isinstance(down.__cause__, TimeoutError | BlockingIOError)
    return True
