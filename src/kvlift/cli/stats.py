"""`kvlift stats`: what stores hold, by tier, model and namespace."""

import json
from collections.abc import Mapping
from pathlib import Path
from textwrap import fill
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvlift.cli import namespaces
from kvlift.cli.flags import AsJson
from kvlift.cli.stores import UNNAMED, Sight, chosen, connected, look, names_a_store
from kvlift.cli.terminal import one_line
from kvlift.core.status import StoreContents
from kvlift.tiers.cluster.messages import OUTCOMES
from kvlift.units import format_size


@names_a_store
def stats(
    every_field: Annotated[
        bool, typer.Option("--namespaces", help="List every field of each namespace, also with --json.")
    ] = False,
    as_json: AsJson = False,
    **settings: object,
) -> None:
    """Show what stores hold, by tier and model, and what keeps engines from sharing it."""
    looks: dict[Path, Sight | str]
    if len(launchers := chosen(settings)) == 1:
        with connected(launchers[0]) as store:
            looks = {launchers[0].path: Sight.of(store)}
    else:
        looks = {launcher.path: look(launcher.path) for launcher in launchers}
    sights = {path: sight for path, sight in looks.items() if isinstance(sight, Sight)}
    if as_json:
        reports = {path: _report(sight, sights, every_field) for path, sight in looks.items()}
        several = {"stores": [{"store": str(path), **report} for path, report in reports.items()]}
        print(json.dumps(several if len(looks) > 1 else reports[launchers[0].path]))
        return
    for path, sight in looks.items():
        if len(looks) > 1:
            print(one_line(f"store {path}"))
        if isinstance(sight, Sight):
            _show(sight, every_field)
        else:
            print(one_line(sight))
    for line in namespaces.divisions(sights):
        print(one_line(line))


def tiers_of(found: StoreContents) -> dict[str, dict[str, int]]:
    tiers: dict[str, dict[str, int]] = {"host": {}}
    for name, value in found.gauges.items():
        tier, _, metric = name.partition("_") if name.startswith(("disk_", "cluster_")) else ("host", "", name)
        tiers.setdefault(tier, {})[metric] = value
    return tiers


def _models_of(found: StoreContents) -> dict[str, dict[str, dict[str, int]]]:
    return {
        model or UNNAMED: {tier: {"chunks": chunks, "stored_bytes": size} for tier, (chunks, size) in own.items()}
        for model, own in sorted(found.models.items())
    }


def _report(sight: Sight | str, sights: Mapping[Path, Sight], with_namespaces: bool) -> dict[str, Any]:
    if isinstance(sight, str):
        return {"problems": [sight]}
    found = sight.surveyed
    report: dict[str, Any] = {"tiers": tiers_of(found), "models": _models_of(found), "problems": found.problems}
    if with_namespaces:
        others = [namespace for other in sights.values() for namespace in other.observed.namespaces]
        report["namespaces"] = namespaces.as_json(sight, others)
    return report


def _show(sight: Sight, every_field: bool) -> None:
    tiers, console = tiers_of(sight.surveyed), Console()
    # What the pool holds is not known to any one host.
    cluster = tiers.pop("cluster", None)
    table = Table()
    table.add_column("model", overflow="fold")
    for tier in tiers:
        table.add_column(f"{tier} chunks", justify="right")
        table.add_column(f"{tier} size", justify="right")
    for model, held in [*_models_of(sight.surveyed).items(), ("all", tiers)]:
        cells = [held.get(tier, {"chunks": 0, "stored_bytes": 0}) for tier in tiers]
        table.add_row(
            Text(one_line(model)), *(t for c in cells for t in (f"{c['chunks']:,}", format_size(c["stored_bytes"])))
        )
    table.add_section()
    table.add_row("capacity", *(text for own in tiers.values() for text in ("", format_size(own["capacity_bytes"]))))
    console.print(table)
    for tier, own in (("disk", tiers.get("disk")), ("cluster", cluster)):
        if own:
            print(
                f"{tier}: {format_size(own['read_bytes'])} read, {format_size(own['written_bytes'])} written, "
                f"{own['skipped_chunks']} skipped, {own['damaged_chunks']} damaged, {own['errors']} errors"
            )
    if cluster:
        served = [f"{n} {cluster[f'{n}_chunks']:,} ({format_size(cluster[f'{n}_bytes'])})" for n in OUTCOMES]
        print(f"cluster chunks: {', '.join(served)}")
    for problem in sight.surveyed.problems:
        print(one_line(problem))
    for heading, fields in namespaces.described(sight, every_field):
        print(one_line(heading))
        for line in fields if every_field else [", ".join(fields)]:
            print(
                fill(
                    one_line(line),
                    max(40, console.width),
                    initial_indent="  ",
                    subsequent_indent="  ",
                    break_long_words=False,
                    break_on_hyphens=False,
                )
            )
