"""How `kvlift top` lays out its figures."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvlift.cli.namespaces import reasons_not_shared
from kvlift.cli.snapshots import Snapshots, successful
from kvlift.cli.tenants import fill_tenant_table, has_salts
from kvlift.cli.terminal import one_line
from kvlift.cli.top_report import FailedStoreReport, PeriodFigures, StoreReport, TransferFigures, make_report
from kvlift.units import format_size

BAR_WIDTH = 8
HINTS = {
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
"""For each reason for which tokens miss or chunks are dropped."""


def render_screen(snapshots: Snapshots) -> Group:
    if not snapshots:
        return Group("No store of yours is running.")
    reports = [make_report(path, snapshot) for path, snapshot in snapshots.items()]
    parts: list[RenderableType] = []
    for report in reports:
        parts += _store_section(report)
    for reason in reasons_not_shared(successful(snapshots)):
        parts.append(_line(reason))
    # Clients come last, since a terminal cuts off what doesn't fit, and each rank has a row.
    for report in reports:
        if isinstance(report, StoreReport) and report.clients:
            if len(reports) > 1:
                parts.append(_line(report.store, "bold"))
            parts.append(_clients_table(report.clients))
    return Group(*parts)


def _store_section(report: StoreReport | FailedStoreReport) -> Iterator[RenderableType]:
    yield _line(report.store, "bold")
    for problem in report.problems:
        yield _line(problem, "red")
    if isinstance(report, FailedStoreReport):
        return
    yield _summary_line(report)
    if report.breakers:
        yield _breakers_line(report.breakers)
    yield _tiers_table(report)
    misses = _misses_table(report.recent, report.total)
    if misses.row_count:
        yield misses
    if has_salts(report.tenants):
        tenants = _new_table(left=[], right=[])
        fill_tenant_table(tenants, report.tenants)
        yield tenants
    for cause in report.miss_causes:
        yield _line(cause, "yellow")
    yield ""


def _summary_line(report: StoreReport) -> Text:
    uptime = timedelta(seconds=int(report.total.seconds))
    packing = f"{report.packing_ratio:.2f}x" if report.packing_ratio else "-"
    return _line(
        f"up {uptime}, hits {_percent(report.recent.hit_ratio)} now and {_percent(report.total.hit_ratio)} in all, "
        f"packing {packing}, {report.total.evicted_chunks:,} chunks evicted"
    )


def _breakers_line(breakers: dict[str, str]) -> Text:
    states = []
    for name, state in breakers.items():
        style = "" if state == "closed" else "bold red"
        states.append(_line(f"{name} {state}", style))
    return Text("breakers: ") + Text(", ").join(states)


def _tiers_table(report: StoreReport) -> Table:
    table = _new_table(left=["tier", "fill"], right=["of", "hits", "read/s", "ms", "write/s", "ms"])
    for tier, fill in report.tiers.items():
        recent = report.recent.tiers[tier]
        table.add_row(
            tier,
            *_fill_cells(fill.stored_bytes, fill.capacity_bytes),
            _percent(recent.hit_ratio),
            *_speed_cells(recent.read),
            *_speed_cells(recent.write),
        )
        if tier == "host":
            for node in report.nodes:
                table.add_row(f" node {node.node}", *_fill_cells(node.stored_bytes, node.capacity_bytes))
    return table


def _misses_table(recent: PeriodFigures, total: PeriodFigures) -> Table:
    table = _new_table(left=["why", ""], right=["now", "in all"])

    def add_rows(what: str, recent_counts: dict[str, int], total_counts: dict[str, int]) -> None:
        for reason, total_count in total_counts.items():
            recent_count = recent_counts.get(reason, 0)
            table.add_row(_line(f"{what}: {reason}"), HINTS.get(reason, ""), f"{recent_count:,}", f"{total_count:,}")

    add_rows("tokens", recent.missed_tokens, total.missed_tokens)
    add_rows("chunks dropped", recent.dropped_chunks, total.dropped_chunks)
    if total.engine_tokens:
        hint = "the engine's own cache had them"
        table.add_row("tokens: not asked for", hint, f"{recent.engine_tokens:,}", f"{total.engine_tokens:,}")
    return table


def _clients_table(clients: list[dict[str, Any]]) -> Table:
    table = _new_table(left=["client", "role", "model", "namespace"], right=["pid", "leases", "errors"])
    table.title = None
    for client in clients:
        role = client["role"]
        if client["node"] is not None:
            role += f" node {client['node']}"
        names = [client["engine"], role, client["model"], client["namespace"], client["pid"]]
        name_cells = [_line(str(name or "-")) for name in names]
        table.add_row(*name_cells, str(client["leases"]), str(client["errors"]))
    return table


def _new_table(left: Sequence[str], right: Sequence[str]) -> Table:
    """A table with columns aligned to the left, then to the right. Its blank title leaves an empty line above it."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, title=" ")
    for heading in left:
        table.add_column(heading, justify="left", overflow="fold")
    for heading in right:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _fill_cells(stored_bytes: int | None, capacity_bytes: int | None) -> tuple[str, str]:
    if not capacity_bytes:
        return "-", "-"
    fraction = (stored_bytes or 0) / capacity_bytes
    bar = "#" * round(BAR_WIDTH * fraction)
    return f"{bar.ljust(BAR_WIDTH, '.')} {fraction:4.0%}", format_size(capacity_bytes)


def _speed_cells(transfers: TransferFigures) -> tuple[str, str]:
    speed = format_size(int(transfers.bytes_per_second))
    if transfers.mean_seconds is None:
        return speed, "-"
    return speed, f"{1000 * transfers.mean_seconds:.1f}"


def _line(text: str, style: str = "") -> Text:
    """As `Text`, so that Rich reads no markup in a name that a client has chosen."""
    return Text(one_line(text), style)


def _percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}"
