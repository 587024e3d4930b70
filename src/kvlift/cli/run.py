"""`kvlift run`: start an engine with kvlift attached."""

import os
import signal
import sys
from typing import Annotated

import typer

from kvlift.cli.engine_command import EXAMPLE, find_engine
from kvlift.cli.flags import takes_settings
from kvlift.cli.terminal import shell_line
from kvlift.config import SETTINGS, load_settings
from kvlift.engines.releases import SGLANG, VLLM
from kvlift.engines.sglang import launch as sglang
from kvlift.engines.vllm import launch as vllm
from kvlift.errors import UsageError
from kvlift.urls import MASK, without_secrets

# Each engine's releases, how to attach to it, and the variable that limits which plugins it loads.
_ENGINES = {"vllm": (VLLM, vllm.attach, "VLLM_PLUGINS"), "sglang": (SGLANG, sglang.attach, "SGLANG_PLUGINS")}
_PLUGIN = "kvlift"


@takes_settings(*SETTINGS)
def run(
    command: Annotated[list[str] | None, typer.Argument(help=f"The engine's usual command: {EXAMPLE}")] = None,
    show: Annotated[bool, typer.Option("--print", help="Print the command with its plain flags, and stop.")] = False,
    **settings: object,
) -> None:
    """Start vLLM or SGLang with kvlift attached."""
    engine, launcher, arguments = find_engine(command or [])
    releases, attach, allow_list = _ENGINES[engine]
    load_settings(settings, source="a flag")
    releases.check()

    variables = {}
    if (plugins := os.environ.get(allow_list)) is not None and _with_our_plugin(allow_list, plugins) != plugins:
        variables[allow_list] = _with_our_plugin(allow_list, plugins)
    # A wrapper may set the list too, as in `env VLLM_PLUGINS=...`.
    for position, word in enumerate(launcher):
        name, equals, plugins = word.partition("=")
        if equals and name == allow_list:
            launcher[position] = f"{name}={_with_our_plugin(name, plugins)}"

    command = [*launcher, *attach(arguments, settings)]
    if show:
        _print(command, variables)
    else:
        _become(command, variables)


def _with_our_plugin(allow_list: str, plugins: str) -> str:
    # An empty list means every plugin to SGLang, and none to vLLM.
    if _PLUGIN in plugins.split(",") or (not plugins and allow_list == "SGLANG_PLUGINS"):
        return plugins
    return f"{plugins},{_PLUGIN}" if plugins else _PLUGIN


def _print(command: list[str], variables: dict[str, str]) -> None:
    assignments = [f"{name}={value}" for name, value in variables.items()]
    words = ["env", *assignments, *command] if assignments else command
    if (shown := [*map(without_secrets, words)]) != words:
        print(f"kvlift: put the URL's password or token in place of {MASK} before you run this", file=sys.stderr)
    print(shell_line(shown))


def _become(command: list[str], variables: dict[str, str]) -> None:
    """The engine takes this process's place, so that its signals and its exit code are ours."""
    # Python ignores these, which a new program would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        raise UsageError(f"can't run {command[0]!r}: {error.strerror}") from None
