"""`kvlift demo`: a real model's answer, computed cold and then from restored KV."""

import json
import os
import sys
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvlift.cli.terminal import one_line
from kvlift.errors import KVLiftError, UsageError
from kvlift.units import format_size

if TYPE_CHECKING:
    from kvlift.engines.transformers.demo import DemoReport
    from kvlift.engines.transformers.sparse_demo import SparseReport

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def demo(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A causal language model: a Hugging Face name, or a folder.")
    ] = DEFAULT_MODEL,
    disk: Annotated[bool, typer.Option("--disk", help="Restore from a temporary folder, in a new process.")] = False,
    sparse: Annotated[
        bool, typer.Option("--sparse", help="Instead, decode from host memory with a small random sparse model.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, not a table.")] = False,
) -> None:
    """Answer a question about a long text cold, and then again from restored KV."""
    if find_spec("transformers") is None:
        raise UsageError("the demo needs Transformers: pip install transformers")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read when huggingface_hub is imported.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if sparse and (disk or model != DEFAULT_MODEL):
        raise UsageError("--sparse makes its own model and uses no disk: leave --model and --disk out")
    if sparse:
        _run_sparse_demo(as_json)
    else:
        _run_restore_demo(model, disk, as_json)


def _run_sparse_demo(as_json: bool) -> None:
    from kvlift.engines.transformers.sparse_demo import run

    report = run(progress=_print_progress)
    _print_report(asdict(report), _sparse_rows(report), as_json)
    if not report.identical:
        raise KVLiftError("the tokens differ from those of the run with all KV on the device")


def _run_restore_demo(model: str, disk: bool, as_json: bool) -> None:
    from kvlift.engines.transformers.demo import run

    report = run(model, progress=_print_progress, disk=disk)
    _print_report(asdict(report), _restore_rows(report), as_json)
    if not report.restored_tokens:
        raise KVLiftError("nothing was restored: the second answer was computed cold too")
    if not report.identical:
        raise KVLiftError("the answer from restored KV differs from the run that kept its KV in place")


def _print_progress(step: str) -> None:
    print(f"{one_line(step)} ...", file=sys.stderr)


def _restore_rows(report: "DemoReport") -> dict[str, str]:
    tiers = ", ".join(report.restored_by_tier) or "no tier"
    return {
        "Model": f"{report.model} ({report.dtype}, {report.device})",
        "Question": report.question,
        "Answer": report.answer,
        "Restored": f"{report.restored_tokens:,} of {report.prompt_tokens:,} tokens, from {tiers}",
        "First token, cold": f"{report.ttft_cold_s * 1000:,.0f} ms",
        "First token, restored": f"{report.ttft_restored_s * 1000:,.0f} ms ({report.speedup:.1f}x sooner)",
        "Identical": "yes: the same tokens and logits as with the KV in place" if report.identical else "NO",
    }


def _sparse_rows(report: "SparseReport") -> dict[str, str]:
    size = format_size(report.device_bytes)
    full_size = format_size(report.full_device_bytes)
    fraction = report.device_bytes / report.full_device_bytes
    return {
        "Model": f"{report.model} ({report.device}). Its tokens mean nothing, nor does its hit ratio.",
        "Generated": f"{len(report.tokens)} tokens after {report.prompt_tokens:,}",
        "Latent KV on the device": f"{size} in place of {full_size} ({fraction:.0%})",
        "Hot buffer hits": f"{report.hot_hit_ratio:.0%}",
        "Identical": "yes: the same tokens as with all KV on the device" if report.identical else "NO",
    }


def _print_report(report: dict[str, object], rows: dict[str, str], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    table = Table(show_header=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        table.add_row(label, Text(one_line(value)))
    Console().print(table)
