"""`kvlift top`: running stores, live."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.live import Live

from kvlift.cli.flags import AsJson, takes_settings
from kvlift.cli.snapshots import FailedSnapshot, Snapshots, try_snapshot
from kvlift.cli.stores import STORE_HELP, no_store_error, running_stores
from kvlift.cli.top_report import make_report
from kvlift.cli.top_screen import render_screen
from kvlift.config import load_settings
from kvlift.errors import KVLiftError, UsageError


@takes_settings(store=STORE_HELP)
def top(
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="The time between readings.")] = 1.0,
    as_json: AsJson = False,
    **settings: object,
) -> None:
    """Watch running stores: fill, hits, speed, breakers, clients, and why lookups missed. Ctrl-C ends it."""
    if not 0.1 <= interval <= 3600:
        raise UsageError(f"--interval must be from 0.1 to 3600 seconds, not {interval:g}")
    named_store = load_settings(settings, source="a flag").store
    snapshots = _take_snapshots(named_store)
    _check_any_store(snapshots)
    if as_json:
        reports = [make_report(path, snapshot) for path, snapshot in snapshots.items()]
        print(json.dumps({"stores": msgspec.to_builtins(reports)}))
        return

    console = Console()
    screen = render_screen(snapshots)
    if not console.is_interactive:
        console.print(screen)
        return
    with suppress(KeyboardInterrupt), Live(screen, console=console, screen=True, auto_refresh=False) as live:
        while True:
            time.sleep(interval)
            live.update(render_screen(_take_snapshots(named_store)), refresh=True)


def _take_snapshots(named_store: Path | None) -> Snapshots:
    if named_store:
        return {named_store: try_snapshot(named_store)}
    return {path: try_snapshot(path) for path in running_stores()}


def _check_any_store(snapshots: Snapshots) -> None:
    """Raise if there is no store, or only one and that doesn't answer."""
    if not snapshots:
        raise no_store_error("name its socket with --store")
    path, snapshot = next(iter(snapshots.items()))
    if len(snapshots) == 1 and isinstance(snapshot, FailedSnapshot):
        raise KVLiftError(f"can't use the store {str(path)!r}: {snapshot.reason}")
