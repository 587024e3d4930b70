"""`kvlift stats`: what stores hold, by tier, model and namespace."""

import json
import textwrap
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvlift.cli.flags import AsJson
from kvlift.cli.namespaces import field_texts, namespace_heading, namespace_report, reasons_not_shared
from kvlift.cli.snapshots import FailedSnapshot, Snapshots, StoreSnapshot, successful, take_snapshot, try_snapshot
from kvlift.cli.stores import UNNAMED_MODEL, connect, select_stores, takes_store_flags
from kvlift.cli.tenants import fill_tenant_table, has_salts
from kvlift.cli.terminal import one_line
from kvlift.client.launch import StoreLauncher
from kvlift.core.status import NamespaceStatus
from kvlift.tiers.cluster.messages import OUTCOMES
from kvlift.units import format_size

_MIN_WRAP_WIDTH = 40

_GaugesByTier = Mapping[str, Mapping[str, int]]


@takes_store_flags
def stats(
    every_field: Annotated[
        bool, typer.Option("--namespaces", help="List every field of each namespace, also with --json.")
    ] = False,
    as_json: AsJson = False,
    **settings: object,
) -> None:
    """Show what stores hold, by tier and model, and what keeps engines from sharing it."""
    snapshots = _take_snapshots(select_stores(settings))
    if as_json:
        print(json.dumps(_report(snapshots, with_namespaces=every_field)))
        return
    for path, snapshot in snapshots.items():
        if len(snapshots) > 1:
            print(one_line(f"store {path}"))
        if isinstance(snapshot, FailedSnapshot):
            print(one_line(snapshot.reason))
        else:
            _print_store(snapshot, every_field)
    for reason in reasons_not_shared(successful(snapshots)):
        print(one_line(reason))


def _take_snapshots(launchers: list[StoreLauncher]) -> Snapshots:
    """A single store that doesn't answer is an error. Among several, it is only reported."""
    if len(launchers) > 1:
        return {launcher.path: try_snapshot(launcher.path) for launcher in launchers}
    (launcher,) = launchers
    with connect(launcher) as client:
        return {launcher.path: take_snapshot(client)}


def _report(snapshots: Snapshots, with_namespaces: bool) -> dict[str, Any]:
    all_namespaces: list[NamespaceStatus] = []
    for answered in successful(snapshots).values():
        all_namespaces += answered.activity.namespaces

    reports: dict[str, dict[str, Any]] = {}
    for path, snapshot in snapshots.items():
        if isinstance(snapshot, FailedSnapshot):
            reports[str(path)] = {"problems": [snapshot.reason]}
            continue
        reports[str(path)] = {
            "tiers": snapshot.gauges_by_tier(),
            "models": _usage_by_model(snapshot),
            "tenants": msgspec.to_builtins(snapshot.activity.tenants),
            "problems": snapshot.contents.problems,
        }
        if with_namespaces:
            reports[str(path)]["namespaces"] = [
                namespace_report(namespace, snapshot, all_namespaces) for namespace in snapshot.activity.namespaces
            ]

    if len(reports) == 1:
        (only_report,) = reports.values()
        return only_report
    return {"stores": [{"store": store, **report} for store, report in reports.items()]}


def _usage_by_model(snapshot: StoreSnapshot) -> dict[str, _GaugesByTier]:
    usage: dict[str, _GaugesByTier] = {}
    for model, by_tier in sorted(snapshot.contents.models.items()):
        usage[model or UNNAMED_MODEL] = {
            tier: {"chunks": num_chunks, "stored_bytes": num_bytes} for tier, (num_chunks, num_bytes) in by_tier.items()
        }
    return usage


def _print_store(snapshot: StoreSnapshot, every_field: bool) -> None:
    console = Console()
    local_tiers = snapshot.gauges_by_tier()
    # The shared tiers get no columns, since no one host knows whose chunks they hold.
    cluster = local_tiers.pop("cluster", None)
    objects = local_tiers.pop("object", None)
    console.print(_usage_table(_usage_by_model(snapshot), local_tiers))
    if has_salts(snapshot.activity.tenants):
        tenants = Table()
        fill_tenant_table(tenants, snapshot.activity.tenants)
        console.print(tenants)
    if "disk" in local_tiers:
        print(_traffic_line("disk", local_tiers["disk"]))
    if cluster:
        print(_traffic_line("cluster", cluster))
        print(_cluster_reads_line(cluster))
    if objects:
        print(_traffic_line("object", objects))
        print(_object_usage_line(objects))
    for problem in snapshot.contents.problems:
        print(one_line(problem))
    for namespace in snapshot.activity.namespaces:
        print(one_line(namespace_heading(namespace, snapshot)))
        fields = field_texts(namespace, every_field)
        paragraphs = fields if every_field else [", ".join(fields)]
        for paragraph in paragraphs:
            _print_indented(paragraph, console.width)


def _usage_table(usage_by_model: Mapping[str, _GaugesByTier], tiers: _GaugesByTier) -> Table:
    table = Table()
    table.add_column("model", overflow="fold")
    for tier in tiers:
        table.add_column(f"{tier} chunks", justify="right")
        table.add_column(f"{tier} size", justify="right")

    for model, by_tier in [*usage_by_model.items(), ("all", tiers)]:
        cells = []
        for tier in tiers:
            usage = by_tier.get(tier, {"chunks": 0, "stored_bytes": 0})
            cells += [f"{usage['chunks']:,}", format_size(usage["stored_bytes"])]
        table.add_row(Text(one_line(model)), *cells)

    capacities = []
    for gauges in tiers.values():
        capacities += ["", format_size(gauges["capacity_bytes"])]
    table.add_section()
    table.add_row("capacity", *capacities)
    return table


def _traffic_line(tier: str, gauges: Mapping[str, int]) -> str:
    return (
        f"{tier}: {format_size(gauges['read_bytes'])} read, {format_size(gauges['written_bytes'])} written, "
        f"{gauges['skipped_chunks']} skipped, {gauges['damaged_chunks']} damaged, {gauges['errors']} errors"
    )


def _cluster_reads_line(gauges: Mapping[str, int]) -> str:
    parts = []
    for outcome in OUTCOMES:
        num_chunks = gauges[f"{outcome}_chunks"]
        size = format_size(gauges[f"{outcome}_bytes"])
        parts.append(f"{outcome} {num_chunks:,} ({size})")
    return f"cluster chunks: {', '.join(parts)}"


def _object_usage_line(gauges: Mapping[str, int]) -> str:
    line = (
        f"object tier: about {format_size(gauges['stored_bytes'])} of {format_size(gauges['capacity_bytes'])} "
        f"used by all hosts, {gauges['skipped_lookups']:,} lookups skipped as slower than computing"
    )
    if gauges["keeps_versions"]:
        line += "; the bucket keeps versions, so neither its quota nor a clear holds"
    return line


def _print_indented(paragraph: str, console_width: int) -> None:
    wrapped = textwrap.fill(
        one_line(paragraph),
        max(_MIN_WRAP_WIDTH, console_width),
        initial_indent="  ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    print(wrapped)
