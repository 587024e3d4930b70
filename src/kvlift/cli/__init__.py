"""The `kvlift` command. Each subcommand has a module of its name, and imports torch only once it runs."""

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
_ClickUsageError: Any = typer.BadParameter.__base__
# For each flag of Bash's `ulimit`: the resource, and the unit in which Bash counts it.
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
app.command()(serve.serve)
app.command()(stats.stats)
app.command()(top.top)
app.command()(clear.clear)
app.command()(config.config)
app.command()(doctor.doctor)
app.command()(bench.bench)
app.command()(plan.plan)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"kvlift {metadata.version('kvlift')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print kvlift's version.")
    ] = False,
) -> None:
    """Keep an LLM's KV cache in host RAM, on disk and across a cluster, and restore it instead of recomputing it."""


def main() -> None:
    """Run a command, and end with one line in place of a traceback for any error that a user can cause."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # Escape what the locale can't show, as stderr does.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] or ["--help"]
    try:
        exit_code = app(arguments, prog_name="kvlift", standalone_mode=False)
        sys.exit(exit_code or 0)
    except _ClickUsageError as error:
        sys.exit(f"kvlift: {one_line(error.format_message())}")
    except KVLiftError as error:
        sys.exit(f"kvlift: {one_line(str(error))}")
    except (OSError, MemoryError) as error:
        sys.exit(_with_ulimits(str(error) or "out of memory"))
    except RuntimeError as error:
        if "can't start new thread" not in str(error):
            raise
        sys.exit(_with_ulimits(str(error)))


def _with_ulimits(message: str) -> str:
    """Add this process's limits to an error of the system. A low one is the usual cause, which it never says."""
    limits = []
    for flag, (limited_resource, unit) in _ULIMITS.items():
        soft_limit, _ = resource.getrlimit(limited_resource)
        if soft_limit != resource.RLIM_INFINITY:
            limits.append(f"{flag} {soft_limit // unit}")
    return f"kvlift: {one_line(message)}; if a limit is the cause, raise it: this process has ulimit {' '.join(limits)}"
