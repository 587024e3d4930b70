"""`kvlift top`: running stores, live."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvlift.cli.flags import AsJson, takes_settings
from kvlift.cli.namespaces import divisions
from kvlift.cli.readings import reading
from kvlift.cli.stores import STORE_HELP, Sight, look, none_found, running
from kvlift.cli.terminal import one_line
from kvlift.config import load_settings
from kvlift.errors import KVLiftError, UsageError
from kvlift.units import format_size

BAR = 8
_HINTS = {
    "absent": "never saved here, or evicted",
    "tail": "less than a chunk",
    "incomplete": "a group or rank lacks it",
    "late": "a lower tier was too slow",
    "load_failed": "gone or damaged when loaded",
    "store_down": "the store didn't answer",
    "skipped": "the request can't be cached",
    "no_room": "all was leased or promised",
    "busy": "saves were behind",
    "error": "see the engine's log",
    "reset": "the engine was reset",
}


@takes_settings(store=STORE_HELP)
def top(
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="The time between readings.")] = 1.0,
    as_json: AsJson = False,
    **settings: object,
) -> None:
    """Watch running stores: fill, hits, speed, breakers, clients, and why lookups missed. Ctrl-C ends it."""
    if not 0.1 <= interval <= 3600:
        raise UsageError(f"--interval must be from 0.1 to 3600 seconds, not {interval:g}")
    named, console = load_settings(settings, source="a flag").store, Console()

    def looks() -> dict[Path, Sight | str]:
        return {path: look(path) for path in ([named] if named else running())}

    if not (first := looks()):
        raise none_found("name its socket with --store")
    if len(first) == 1 and isinstance(why := next(iter(first.values())), str):
        raise KVLiftError(f"can't use the store {str(next(iter(first)))!r}: {why}")
    if as_json:
        print(json.dumps({"stores": [reading(path, sight) for path, sight in first.items()]}))
    elif not console.is_interactive:
        console.print(_screen(first))
    else:
        with (
            suppress(KeyboardInterrupt),
            Live(_screen(first), console=console, screen=True, auto_refresh=False) as live,
        ):
            while True:
                time.sleep(interval)
                live.update(_screen(looks()), refresh=True)


def _screen(looks: Mapping[Path, Sight | str]) -> Group:
    readings = [reading(path, sight) for path, sight in looks.items()]
    parts = [part for own in readings for part in _store(own)]
    parts += map(_line, divisions({path: sight for path, sight in looks.items() if isinstance(sight, Sight)}))
    # Last, since a terminal cuts off what doesn't fit, and each rank has a row.
    for own in (own for own in readings if own.get("clients")):
        parts += [_line(own["store"], "bold")] * (len(readings) > 1) + [_clients(own["clients"])]
    return Group(*parts) if looks else Group("No store of yours is running.")


def _store(own: Mapping[str, Any]) -> Iterator[RenderableType]:
    yield _line(own["store"], "bold")
    yield from (_line(problem, "red") for problem in own["problems"])
    if "tiers" not in own:
        return
    recent, total = own["recent"], own["total"]
    packing = f"{own['packing_ratio']:.2f}x" if own["packing_ratio"] else "-"
    up = timedelta(seconds=int(total["seconds"])) if total["seconds"] else "-"
    yield _line(
        f"up {up}, hits {_percent(recent['hit_ratio'])} now and "
        f"{_percent(total['hit_ratio'])} in all, packing {packing}, {total['evicted_chunks']:,} chunks evicted"
    )
    if own["breakers"]:
        states = [
            _line(f"{name} {state}", "" if state == "closed" else "bold red") for name, state in own["breakers"].items()
        ]
        yield Text("breakers: ") + Text(", ").join(states)
    yield _tiers(own)
    if (misses := _misses(recent, total)).row_count:
        yield misses
    yield from (_line(cause, "yellow") for cause in own["miss_causes"])
    yield ""


def _tiers(own: Mapping[str, Any]) -> Table:
    table = _table("tier", "fill", right=("of", "hits", "read/s", "ms", "write/s", "ms"))
    for name, held in own["tiers"].items():
        now, speeds = own["recent"]["tiers"][name], []
        for way in (now["read"], now["write"]):
            speeds += [format_size(int(way["bytes_per_second"] or 0)), _milliseconds(way["mean_seconds"])]
        table.add_row(name, *_fill(held), _percent(now["hit_ratio"]), *speeds)
        for node in own["nodes"] if name == "host" else ():
            table.add_row(f" node {node['node']}", *_fill(node))
    return table


def _misses(recent: Mapping[str, Any], total: Mapping[str, Any]) -> Table:
    table = _table("why", "", right=("now", "in all"))
    for metric, what in (("missed_tokens", "tokens"), ("dropped_chunks", "chunks dropped")):
        for why, count in total[metric].items():
            table.add_row(_line(f"{what}: {why}"), _HINTS.get(why, ""), f"{recent[metric].get(why, 0):,}", f"{count:,}")
    if total["engine_tokens"]:
        counts = (f"{period['engine_tokens']:,}" for period in (recent, total))
        table.add_row("tokens: not asked for", "the engine's own cache had them", *counts)
    return table


def _clients(clients: list[dict[str, Any]]) -> Table:
    table = _table("client", "role", "model", "namespace", right=("pid", "leases", "errors"))
    table.title = None
    for own in clients:
        role = own["role"] + f" node {own['node']}" * (own["node"] is not None)
        texts = (own["engine"], role, own["model"], own["namespace"], own["pid"])
        table.add_row(*(_line(str(text or "-")) for text in texts), str(own["leases"]), str(own["errors"]))
    return table


def _table(*left: str, right: tuple[str, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, title=" ")
    for name in left + right:
        table.add_column(name, justify="right" if name in right else "left", overflow="fold")
    return table


def _fill(held: Mapping[str, int | None]) -> tuple[str, str]:
    """No host knows how full a cluster's pool is."""
    if not (capacity := held["capacity_bytes"]):
        return "-", "-"
    part = (held["stored_bytes"] or 0) / capacity
    return f"{'#' * round(BAR * part):.<{BAR}} {part:4.0%}", format_size(capacity)


def _line(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def _percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}"


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:.1f}"
