"""`kvlift config`: the effective settings, and where each came from."""

import json
import logging
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from kvlift.cli.flags import AsJson, takes_settings
from kvlift.cli.terminal import one_line
from kvlift.config import SETTINGS, Settings, load_settings, to_toml
from kvlift.errors import UsageError
from kvlift.tiers.cluster.options import NO_RDMA, rdma_devices
from kvlift.units import format_size
from kvlift.urls import MASK, setting_without_secrets

# The sizes that other programs give for a rank.
SHARED_BY_RANKS = ("host_size", "disk_size", "cluster_segment_size")

log = logging.getLogger("kvlift")


# Typer takes a Literal only from 0.19 on.
class Engine(StrEnum):
    vllm = "vllm"
    sglang = "sglang"


@takes_settings(*SETTINGS)
def config(
    file: Annotated[str | None, typer.Argument(help="kvlift's TOML, Mooncake's JSON or LMCache's YAML.")] = None,
    ranks: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="The engine's workers on this host.")] = 1,
    engine: Annotated[
        Engine | None, typer.Option(help="The engine, which decides what a Mooncake size is for.")
    ] = None,
    as_json: AsJson = False,
    as_toml: Annotated[bool, typer.Option("--toml", help="Print a TOML file that gives the same settings.")] = False,
    **flags: object,
) -> None:
    """Show the effective settings, and where each came from."""
    if as_json and as_toml:
        raise UsageError("give --json or --toml, not both")
    if file is not None:
        if flags["config"]:
            raise UsageError("give FILE or --config, not both")
        flags["config"] = file
    logging.basicConfig(format="warning: %(message)s")
    settings = load_settings(flags, source="the command line", ranks=ranks, engine=engine.value if engine else None)
    notices = list(settings.notices)
    if settings.cluster_protocol == "rdma" and not rdma_devices():
        notices.append(NO_RDMA)
        log.warning(notices[-1])

    rows = {name: _row(settings, name, ranks) for name in SETTINGS}
    if as_toml:
        for name in (name for name, row in rows.items() if row["value"] != getattr(settings, name)):
            log.warning("%s holds a password or token: put it in place of %s in the new file", name, MASK)
        sys.stdout.buffer.write(to_toml(settings).encode())  # TOML is UTF-8 in any locale
    elif as_json:
        print(json.dumps({"settings": rows, "ranks": ranks, "engine": engine, "notices": notices}, default=str))
    else:
        hidden = (
            () if settings.cluster_master else [n for n in rows if n.startswith("cluster_") and n != "cluster_master"]
        )
        _print_table({name: row for name, row in rows.items() if name not in hidden})


def _row(settings: Settings, name: str, ranks: int) -> dict[str, Any]:
    value = getattr(settings, name)
    shown = setting_without_secrets(name, value) if isinstance(value, str) else value
    row: dict[str, Any] = {"value": shown, "source": settings.sources.get(name, "default")}
    if name in SHARED_BY_RANKS and value is not None:
        row["per_rank"] = value // ranks
    return row


def _print_table(rows: dict[str, dict[str, Any]]) -> None:
    """Plain lines, since a path that was wrapped or cut can't be copied."""
    lines = [(name, one_line(_show(name, row)), one_line(row["source"])) for name, row in rows.items()]
    lines.insert(0, ("setting", "value", "source"))
    names, values = (max(len(line[column]) for line in lines) for column in (0, 1))
    for name, value, source in lines:
        print(f"{name:{names}}  {value:{values}}  {source}")


def _show(name: str, row: dict[str, Any]) -> str:
    value = row["value"]
    if "per_rank" in row:
        return f"{format_size(value)} a host, {format_size(row['per_rank'])} a rank"
    if SETTINGS[name].is_size:
        return "auto" if value is None else format_size(value)
    match value:
        case None | ():
            return "none"
        case bool():
            return str(value).lower()
        case tuple():
            return ", ".join(map(str, value))
    return f"{value:.12g}s" if name == "max_age" else str(value)
