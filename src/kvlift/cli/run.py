"""`kvlift run`: start an engine with kvlift attached."""

import os
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer

from kvlift.cli.flags import takes_settings
from kvlift.config import SETTINGS, load_settings
from kvlift.engines.releases import SGLANG, VLLM
from kvlift.engines.sglang import launch as sglang
from kvlift.engines.vllm import launch as vllm
from kvlift.errors import UsageError

EXAMPLE = "kvlift run --host-size 8GB -- vllm serve MODEL"


@takes_settings(*SETTINGS)
def run(
    command: Annotated[list[str] | None, typer.Argument(help=f"The engine's usual command: {EXAMPLE}")] = None,
    show: Annotated[bool, typer.Option("--print", help="Print the command with its plain flags, and stop.")] = False,
    **settings: object,
) -> None:
    """Start vLLM or SGLang with kvlift attached."""
    if command and sglang.is_command(command):
        releases, attach = SGLANG, sglang.attach
    elif command and any(Path(word).name.partition(".")[0] == "vllm" for word in command):
        releases, attach = VLLM, vllm.attach
    else:
        raise UsageError(f"give vLLM's command, or SGLang's, after --, as in: {EXAMPLE}")
    load_settings(settings, source="a flag")
    releases.check()
    command = attach(command, settings)
    if show:
        print(shlex.join(command))
        return
    # Python ignores these, which a new program would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # The engine takes our place, so its signals and its exit code are ours.
        os.execvp(command[0], command)
    except OSError as error:
        raise UsageError(f"can't run {command[0]!r}: {error.strerror}") from None
