"""`kvlift config`: the effective settings, and where each came from."""

import json
import logging
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from kvlift.cli.flags import AsJson, takes_settings
from kvlift.cli.terminal import one_line
from kvlift.config import SETTINGS, Engine, Settings, load_settings, to_toml
from kvlift.errors import UsageError
from kvlift.tiers.cluster.options import NO_RDMA, rdma_devices
from kvlift.units import format_size
from kvlift.urls import MASK, setting_without_secrets

# Other programs give these sizes for each rank, so they are also shown divided by the ranks.
_PER_RANK_SIZES = ("host_size", "disk_size", "cluster_segment_size")

log = logging.getLogger("kvlift")


class EngineChoice(StrEnum):
    """Typer takes a Literal only from 0.19 on."""

    vllm = "vllm"
    sglang = "sglang"


@takes_settings(*SETTINGS)
def config(
    file: Annotated[str | None, typer.Argument(help="kvlift's TOML, Mooncake's JSON or LMCache's YAML.")] = None,
    ranks: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="The engine's workers on this host.")] = 1,
    engine: Annotated[
        EngineChoice | None, typer.Option(help="The engine, which decides what a Mooncake size is for.")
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
    engine_name: Engine | None = engine.value if engine else None
    settings = load_settings(flags, source="the command line", ranks=ranks, engine=engine_name)
    notices = list(settings.notices)
    if settings.cluster_protocol == "rdma" and not rdma_devices():
        notices.append(NO_RDMA)
        log.warning(NO_RDMA)

    if as_toml:
        _print_toml(settings)
    elif as_json:
        reports = {name: _setting_report(settings, name, ranks) for name in SETTINGS}
        print(json.dumps({"settings": reports, "ranks": ranks, "engine": engine, "notices": notices}, default=str))
    else:
        _print_table(settings, ranks)


def _masked_value(settings: Settings, name: str) -> Any:
    value = getattr(settings, name)
    if isinstance(value, str):
        return setting_without_secrets(name, value)
    return value


def _setting_report(settings: Settings, name: str, ranks: int) -> dict[str, Any]:
    value = _masked_value(settings, name)
    report = {"value": value, "source": settings.sources.get(name, "default")}
    if name in _PER_RANK_SIZES and value is not None:
        report["per_rank"] = value // ranks
    return report


def _print_toml(settings: Settings) -> None:
    for name in SETTINGS:
        if _masked_value(settings, name) != getattr(settings, name):
            log.warning("%s holds a password or token: put it in place of %s in the new file", name, MASK)
    # TOML is UTF-8 in any locale.
    sys.stdout.buffer.write(to_toml(settings).encode())


def _print_table(settings: Settings, ranks: int) -> None:
    """Print plain lines, since a path that was wrapped or cut can't be copied."""
    rows = [("setting", "value", "source")]
    for name in SETTINGS:
        needs_cluster = name.startswith("cluster_") and name != "cluster_master"
        if needs_cluster and not settings.cluster_master:
            continue
        report = _setting_report(settings, name, ranks)
        rows.append((name, one_line(_format_value(name, report)), one_line(report["source"])))
    name_width = max(len(name) for name, _, _ in rows)
    value_width = max(len(value) for _, value, _ in rows)
    for name, value, source in rows:
        print(f"{name:{name_width}}  {value:{value_width}}  {source}")


def _format_value(name: str, report: dict[str, Any]) -> str:
    value = report["value"]
    if "per_rank" in report:
        return f"{format_size(value)} a host, {format_size(report['per_rank'])} a rank"
    if SETTINGS[name].is_size:
        return "auto" if value is None else format_size(value)
    match value:
        case None | ():
            return "none"
        case bool():
            return str(value).lower()
        case tuple():
            return ", ".join(str(item) for item in value)
    if name == "max_age":
        return f"{value:.12g}s"
    return str(value)
