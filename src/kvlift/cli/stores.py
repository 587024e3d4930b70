"""Finding the store that a command is about."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kvlift.cli.flags import takes_settings
from kvlift.config import Settings, load_settings
from kvlift.errors import KVLiftError, UsageError
from kvlift.store.client import Connection, StoreDown
from kvlift.store.launch import START_SECONDS, Launcher, NamedStore, PrivateStore, runtime_folder
from kvlift.tiers.disk.files import DATA, INDEX
from kvlift.units import MIB

UNNAMED = "(unnamed)"

names_a_store = takes_settings(
    store="The store's socket. It can be left out if you run only one.",
    disk_path="The folders of a store that is not running.",
)


@contextmanager
def connected(flags: Mapping[str, object]) -> Iterator[Connection]:
    launcher = _choose(load_settings(flags, source="a flag"), flags)
    try:
        with ExitStack() as stack:
            stack.callback(launcher.reap)
            store = stack.enter_context(closing(launcher.start()))
            if isinstance(launcher, PrivateStore) and store.welcome.problems:
                others = "".join(f" {path}" for path in _running() if path != launcher.path)
                raise UsageError(f"{store.welcome.problems[0]}. If a store runs there, name it: --store{others}")
            # Clearing millions of chunks takes seconds.
            store.set_deadline(START_SECONDS)
            yield store
    except StoreDown as down:
        raise KVLiftError(f"can't use the store {str(launcher.path)!r}: {down}") from None


def _choose(settings: Settings, flags: Mapping[str, object]) -> Launcher:
    if settings.store and (flags["store"] or not flags["disk_path"]):
        return NamedStore(settings.store)
    # Settings that name a folder are about that folder, whatever else is running.
    if not settings.disk_path:
        if len(running := _running()) == 1:
            return NamedStore(running[0])
        if running:
            raise UsageError(f"choose one of your stores with --store: {', '.join(map(str, running))}")
        raise UsageError("found no store of yours: name its socket with --store, or its folder with --disk-path")
    if missing := [folder for folder in settings.disk_path if not any((folder / n).exists() for n in (INDEX, DATA))]:
        raise UsageError(f"disk_path: {str(missing[0])!r} is not a kvlift folder")
    # Without a quota or an age, so that merely looking drops nothing, and about that folder alone.
    return PrivateStore(replace(settings, host_size=MIB, disk_size=None, max_age=None, cluster_master=None))


def _running() -> list[Path]:
    return [*filter(_answers, sorted(runtime_folder().glob("*.sock")))]


def _answers(path: Path) -> bool:
    with suppress(StoreDown), closing(Connection.to(path, within=1.0)):
        return True
    return False
