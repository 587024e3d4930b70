"""The `kvlift` command. Each subcommand is one file, and imports torch only once it runs."""

import io
import resource
import sys
from importlib import metadata
from typing import Annotated, Any

import typer

from kvlift.cli import bench, clear, config, demo, doctor, plan, run, serve, stats, top
from kvlift.cli.terminal import one_line
from kvlift.errors import KVLiftError
from kvlift.units import KIB

# Click's UsageError, from whichever copy of Click this Typer uses.
_BadArguments: Any = typer.BadParameter.__base__
# Each with the unit in which Bash counts it.
_ULIMITS = {
    "-d": (resource.RLIMIT_DATA, KIB),
    "-f": (resource.RLIMIT_FSIZE, KIB),
    "-n": (resource.RLIMIT_NOFILE, 1),
    "-u": (resource.RLIMIT_NPROC, 1),
    "-v": (resource.RLIMIT_AS, KIB),
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
for _command in (serve.serve, stats.stats, top.top, clear.clear, config.config, doctor.doctor, bench.bench, plan.plan):
    app.command()(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvlift {metadata.version('kvlift')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print kvlift's version.")
    ] = False,
) -> None:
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
    except (OSError, MemoryError) as error:
        sys.exit(_system_refusal(str(error) or "out of memory"))
    except RuntimeError as error:
        if "can't start new thread" not in str(error):
            raise
        sys.exit(_system_refusal(str(error)))


def _system_refusal(what: str) -> str:
    """The limits are named because a low one is the usual cause, and the system's message never says so."""
    limits = [
        f"{flag} {soft // unit}"
        for flag, (kind, unit) in _ULIMITS.items()
        if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    return f"kvlift: {one_line(what)}; if a limit is the cause, raise it: this process has ulimit {' '.join(limits)}"
