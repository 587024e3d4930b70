"""`kvlift bench`: kvlift's loads and saves, beside a plain copy over this machine's link to the device."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from kvlift.cli.flags import AsJson, takes_settings
from kvlift.cli.terminal import one_line
from kvlift.config import Settings, load_settings
from kvlift.errors import KVLiftError, UsageError
from kvlift.units import GIB, MIB, format_size, parse_size

MIN_SIZE = 8 * MIB
MAX_SIZE = 16 * GIB
DEFAULT_GPU_SIZE = GIB
DEFAULT_CPU_SIZE = 64 * MIB
DEFAULT_DISK_SIZE = 512 * MIB
"""Also for the object tier."""
_MEASURED_SETTINGS = ("packing", "pin_memory", "encryption_key_file")
_TIER_LINES = {
    "disk": (
        "Disk",
        "kvlift reads {read_gbps:.2f} GB/s, {read_to_disk:.2f}x plain direct I/O; "
        "writes {write_gbps:.2f} GB/s, {write_to_disk:.2f}x plain direct I/O.",
    ),
    "object": (
        "Object tier",
        "kvlift loads {read_gbps:.2f} GB/s, {read_to_plain:.2f}x plain parallel GETs; "
        "writes {write_gbps:.2f} GB/s, {write_to_plain:.2f}x plain parallel PUTs. "
        "Each stored byte holds {packing:.2f} of KV.",
    ),
}
"""By a tier's key in the report: its title, and the sentence that its figures go into."""


@takes_settings(
    object_url="Also measure this bucket or shared folder, with objects that are then removed.",
    encryption_key_file="Measure the disk and the object tier with this key.",
)
def bench(
    size: Annotated[str | None, typer.Option(help="KV to move: by default 1GB on a GPU, else 64MB.")] = None,
    disk_path: Annotated[
        Path, typer.Option(metavar="FOLDER", help="Measure this folder's drive, with files that are then removed.")
    ] = Path(),
    as_json: AsJson = False,
    all_gpus: Annotated[
        bool, typer.Option("--all-gpus", help="Load every visible GPU at once, each with --size, through one store.")
    ] = False,
    **flags: object,
) -> None:
    """Time loads and saves of Gaussian KV in Llama-3-8B's shape, beside a plain copy and the plain disk."""
    num_bytes = None
    if size is not None:
        num_bytes = _parse_size_flag(size)
    settings = load_settings(flags, source="a flag")

    import torch

    from kvlift.tools.bench.disk import measure_disk
    from kvlift.tools.bench.multi_device import measure_devices
    from kvlift.tools.bench.objects import measure_objects
    from kvlift.tools.bench.single_device import measure_device

    on_gpu = torch.cuda.is_available()
    if all_gpus and not on_gpu:
        raise UsageError("--all-gpus found no GPU: leave it out to measure the CPU, or see `kvlift doctor`")
    device = torch.device("cuda" if on_gpu else "cpu")
    default_size = DEFAULT_GPU_SIZE if on_gpu else DEFAULT_CPU_SIZE
    logging.getLogger("kvlift").setLevel(logging.WARNING)
    with _only_measured_settings(settings), Console(stderr=True).status("Measuring"):
        if all_gpus:
            gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
            report = measure_devices(num_bytes or default_size, gpus)
        else:
            report = measure_device(num_bytes or default_size, device)
        try:
            report["disk"] = measure_disk(num_bytes or DEFAULT_DISK_SIZE, device, disk_path.expanduser())
        except OSError as error:
            report["disk"] = {"problem": f"can't measure {str(disk_path)!r}: {error.strerror}"}
        if settings.object_url:
            try:
                report["object"] = measure_objects(num_bytes or DEFAULT_DISK_SIZE, device, settings.object_url)
            except (OSError, KVLiftError) as error:
                reason = getattr(error, "strerror", None) or error
                report["object"] = {"problem": f"can't measure {settings.object_url!r}: {reason}"}
    if as_json:
        print(json.dumps(report))
    else:
        _print_report(report, on_gpu)


@contextmanager
def _only_measured_settings(settings: Settings) -> Iterator[None]:
    """Hide the other `KVLIFT_*` variables. With a real store or tier, the random KV would evict what that holds."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.upper().startswith("KVLIFT_")}
    kept = {
        f"KVLIFT_{name.upper()}": str(getattr(settings, name))
        for name in _MEASURED_SETTINGS
        if name in settings.sources
    }
    os.environ.update(kept)
    try:
        yield
    finally:
        for name in kept:
            del os.environ[name]
        os.environ.update(hidden)


def _parse_size_flag(size: str) -> int:
    try:
        num_bytes = parse_size(size)
    except ValueError as problem:
        raise UsageError(f"--size: {problem}") from None
    if not MIN_SIZE <= num_bytes <= MAX_SIZE:
        raise UsageError(f"--size must be from {format_size(MIN_SIZE)} to {format_size(MAX_SIZE)}, not {size!r}")
    return num_bytes


def _print_report(report: dict[str, Any], on_gpu: bool) -> None:
    table = Table(title=f"{format_size(report['bytes'])} of KV on {report['device']}")
    table.add_column("path")
    for heading in ("load GB/s", "save GB/s", "load / link", "save / link"):
        table.add_column(heading, justify="right")
    _add_rows(table, report, on_gpu)
    for index, gpu_report in enumerate(report.get("gpus", [])):
        table.add_section()
        _add_rows(table, gpu_report, on_gpu, prefix=f"GPU {index}: ")
    Console().print(table)
    for tier in _TIER_LINES:
        if tier in report:
            print(_tier_line(tier, report[tier]))


def _add_rows(table: Table, report: dict[str, Any], on_gpu: bool, prefix: str = "") -> None:
    labels = {
        "link": "the link" if on_gpu else "memcpy (the link)",
        "raw": "kvlift, raw",
        "packed": "kvlift, packed",
    }
    for key, label in labels.items():
        cells = [f"{figure:.2f}" for figure in report[key].values()]
        table.add_row(prefix + label, *cells)


def _tier_line(tier: str, figures: dict[str, Any]) -> str:
    title, sentence = _TIER_LINES[tier]
    if "problem" in figures:
        return f"{title}: {one_line(figures['problem'])}"
    return f"{title}: {sentence.format_map(figures)}"
