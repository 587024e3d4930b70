"""`kvlift demo`: a real model, cold against restored."""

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

if TYPE_CHECKING:
    from kvlift.engines.transformers.demo import Report


def demo(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A causal language model: a Hugging Face name, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    disk: Annotated[bool, typer.Option("--disk", help="Restore from a temporary folder, in a new process.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, not a table.")] = False,
) -> None:
    """Answer a question about a long text cold, and then again from restored KV."""
    if find_spec("transformers") is None:
        raise UsageError("the demo needs Transformers: pip install transformers")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Read when huggingface_hub is imported.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from kvlift.engines.transformers.demo import run

    report = run(model, progress=_say, disk=disk)
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        Console().print(_table(report))
    if not report.restored_tokens:
        raise KVLiftError("nothing was restored: the second answer was computed cold too")
    if not report.identical:
        raise KVLiftError("the answer from restored KV differs from the run that kept its KV in place")


def _say(step: str) -> None:
    print(f"{one_line(step)} ...", file=sys.stderr)


def _table(report: "Report") -> Table:
    tiers = ", ".join(report.restored_by_tier) or "no tier"
    rows = {
        "Model": f"{report.model} ({report.dtype}, {report.device})",
        "Question": report.question,
        "Answer": report.answer,
        "Restored": f"{report.restored_tokens:,} of {report.prompt_tokens:,} tokens, from {tiers}",
        "First token, cold": f"{report.ttft_cold_s * 1000:,.0f} ms",
        "First token, restored": f"{report.ttft_restored_s * 1000:,.0f} ms ({report.speedup:.1f}x sooner)",
        "Identical": "yes: the same tokens and logits as with the KV in place" if report.identical else "NO",
    }
    table = Table(show_header=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in rows.items():
        table.add_row(label, Text(one_line(value)))
    return table
