"""The `kvlift` command. Each subcommand is one file, and imports torch only once it runs."""

import sys

import typer

from kvlift.cli import bench, demo
from kvlift.cli.terminal import one_line
from kvlift.errors import KVLiftError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(bench.bench)


@app.callback()
def _root() -> None:
    """Keep an LLM's KV cache in host RAM, and restore it instead of recomputing it."""


def main() -> None:
    try:
        app(prog_name="kvlift")
    except KVLiftError as error:
        sys.exit(f"kvlift: {one_line(str(error))}")
