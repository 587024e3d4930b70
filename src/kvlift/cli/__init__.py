"""The `kvlift` command. Each subcommand is one file, and imports torch only once it runs."""

import io
import sys
from typing import Any

import typer

from kvlift.cli import bench, clear, config, demo, doctor, plan, run, serve, stats, top
from kvlift.cli.terminal import one_line
from kvlift.errors import KVLiftError

# Click's UsageError, from whichever copy of Click this Typer uses.
_BadArguments: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
for _command in (serve.serve, stats.stats, top.top, clear.clear, config.config, doctor.doctor, bench.bench, plan.plan):
    app.command()(_command)


@app.callback()
def _root() -> None:
    """Keep an LLM's KV cache in host RAM, on disk and across a cluster, and restore it instead of recomputing it."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does with what the locale can't show
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="kvlift", standalone_mode=False) or 0)
    except _BadArguments as error:
        sys.exit(f"kvlift: {one_line(error.format_message())}")
    except KVLiftError as error:
        sys.exit(f"kvlift: {one_line(str(error))}")
