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
from kvlift.units import MIB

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
                raise UsageError(f"{store.welcome.problems[0]}. If a store runs there, name it with --store")
            # Clearing millions of chunks takes seconds.
            store.set_deadline(START_SECONDS)
            yield store
    except StoreDown as down:
        raise KVLiftError(f"can't use the store {str(launcher.path)!r}: {down}") from None


def _choose(settings: Settings, flags: Mapping[str, object]) -> Launcher:
    if settings.store and (flags["store"] or not flags["disk_path"]):
        return NamedStore(settings.store)
    running = [] if flags["disk_path"] else [*filter(_answers, sorted(runtime_folder().glob("*.sock")))]
    if len(running) > 1:
        raise UsageError(f"choose one of your stores with --store: {', '.join(map(str, running))}")
    if running:
        return NamedStore(running[0])
    if not settings.disk_path:
        raise UsageError("you have no store running: name one with --store, or its folder with --disk-path")
    if missing := [folder for folder in settings.disk_path if not folder.is_dir()]:
        raise UsageError(f"disk_path: there is no folder {str(missing[0])!r}")
    # Without a quota or an age, so that merely looking drops nothing.
    return PrivateStore(replace(settings, host_size=MIB, disk_size=None, max_age=None))


def _answers(path: Path) -> bool:
    with suppress(StoreDown), closing(Connection.to(path, within=1.0)):
        return True
    return False
