"""`kvlift bench`: this machine's link, and kvlift's load and save beside it."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from kvlift.cli.flags import AsJson
from kvlift.cli.terminal import one_line
from kvlift.errors import UsageError
from kvlift.units import GIB, MIB, format_size, parse_size

LEAST, MOST = 8 * MIB, 16 * GIB


def bench(
    size: Annotated[str | None, typer.Option(help="KV to move: by default 1GB on a GPU, else 64MB.")] = None,
    disk_path: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Measure this folder's drive, with files that are then removed.")
    ] = Path(),
    as_json: AsJson = False,
    all_gpus: Annotated[
        bool, typer.Option("--all-gpus", help="Load every visible GPU at once, each with --size, through one store.")
    ] = False,
) -> None:
    """Time loads and saves of Gaussian KV in Llama-3-8B's shape, beside a plain copy and the plain disk."""
    wanted = None if size is None else _checked(size)

    import torch

    from kvlift.tools.bench.disk import survey_disk
    from kvlift.tools.bench.several import survey_all
    from kvlift.tools.bench.single import survey

    if all_gpus and not torch.cuda.is_available():
        raise UsageError("--all-gpus found no GPU: leave it out to measure the CPU, or see `kvlift doctor`")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    logging.getLogger("kvlift").setLevel(logging.WARNING)
    with Console(stderr=True).status("Measuring"):
        if all_gpus:
            report = survey_all(wanted or GIB, [f"cuda:{index}" for index in range(torch.cuda.device_count())])
        else:
            report = survey(wanted or (GIB if device.type == "cuda" else 64 * MIB), device)
        size_used = wanted or GIB // 2
        try:
            report["disk"] = survey_disk(size_used, device, disk_path.expanduser())
        except OSError as error:
            report["disk"] = {"problem": f"can't measure {str(disk_path)!r}: {error.strerror}"}
    if as_json:
        print(json.dumps(report))
        return
    _show(report, on_gpu=device.type == "cuda")


def _show(report: dict[str, Any], on_gpu: bool) -> None:
    table = Table(title=f"{format_size(report['bytes'])} of KV on {report['device']}")
    table.add_column("path")
    for heading in ("load GB/s", "save GB/s", "load / link", "save / link"):
        table.add_column(heading, justify="right")
    names = {
        "link": "the link" if on_gpu else "memcpy (the link)",
        "raw": "kvlift, raw",
        "packed": "kvlift, packed",
    }
    for key, name in names.items():
        table.add_row(name, *(f"{figure:.2f}" for figure in report[key].values()))
    for index, own in enumerate(report.get("gpus", ())):
        table.add_section()
        for key, name in names.items():
            table.add_row(f"GPU {index}: {name}", *(f"{figure:.2f}" for figure in own[key].values()))
    Console().print(table)
    print(_disk_line(report["disk"]))


def _disk_line(disk: dict[str, Any]) -> str:
    if "problem" in disk:
        return f"Disk: {one_line(disk['problem'])}"
    ways = (
        f"{way}s {disk[f'{way}_gbps']:.2f} GB/s, {disk[f'{way}_to_disk']:.2f}x plain direct I/O"
        for way in ("read", "write")
    )
    return f"Disk: kvlift {'; '.join(ways)}."


def _checked(size: str) -> int:
    try:
        wanted = parse_size(size)
    except ValueError as problem:
        raise UsageError(f"--size: {problem}") from None
    if not LEAST <= wanted <= MOST:
        raise UsageError(f"--size must be from {format_size(LEAST)} to {format_size(MOST)}, not {size!r}")
    return wanted
