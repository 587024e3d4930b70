"""`kvlift run`: start an engine with kvlift attached."""

import os
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from kvlift.cli.engine_command import EXAMPLE, find_engine
from kvlift.cli.flags import takes_settings
from kvlift.cli.terminal import shell_line
from kvlift.config import SETTINGS, load_settings
from kvlift.engines.releases import SGLANG, VLLM
from kvlift.engines.sglang import launch as sglang
from kvlift.engines.vllm import launch as vllm
from kvlift.errors import UsageError
from kvlift.tools.doctor.objects import refuse_wrong_settings
from kvlift.urls import MASK, without_secrets

_PLUGIN_NAME = "kvlift"


class _EngineSupport(NamedTuple):
    check_release: Callable[[], object]
    attach: Callable[[list[str], Mapping[str, object]], list[str]]
    """Returns the engine's arguments with those added that attach kvlift with these settings."""
    plugins_variable: str
    """The environment variable that limits which plugins the engine loads."""


_SUPPORT_BY_ENGINE = {
    "vllm": _EngineSupport(VLLM.check, vllm.attach, "VLLM_PLUGINS"),
    "sglang": _EngineSupport(SGLANG.check, sglang.attach, "SGLANG_PLUGINS"),
}


@takes_settings(*SETTINGS)
def run(
    command: Annotated[list[str] | None, typer.Argument(help=f"The engine's usual command: {EXAMPLE}")] = None,
    print_only: Annotated[
        bool, typer.Option("--print", help="Print the command with its plain flags, and stop.")
    ] = False,
    **settings: object,
) -> None:
    """Start vLLM or SGLang with kvlift attached."""
    engine_command = find_engine(command or [])
    support = _SUPPORT_BY_ENGINE[engine_command.engine]
    # Bad settings fail here, before the engine's slow start.
    checked_settings = load_settings(settings, source="a flag")
    support.check_release()

    changed_variables = _allow_plugin_in_environment(support.plugins_variable)
    launcher = _allow_plugin_in_launcher(support.plugins_variable, engine_command.launcher)
    new_command = [*launcher, *support.attach(engine_command.arguments, settings)]
    if print_only:
        _print_command(new_command, changed_variables)
        return
    # Opening a bucket tidies the AWS variables, which the engine must get as they were.
    environment = os.environ | changed_variables
    if not checked_settings.store and not _has_wrapper(launcher):
        refuse_wrong_settings(checked_settings)
    _exec_command(new_command, environment)


def _has_wrapper(launcher: list[str]) -> bool:
    """A wrapper may give the engine other keys, another user or another host. Its store then does the checking."""
    is_program = len(launcher) == 1 and Path(launcher[0]).name in _SUPPORT_BY_ENGINE
    is_module = len(launcher) == 3 and launcher[1] == "-m"
    return not (is_program or is_module)


def _allow_plugin_in_environment(variable: str) -> dict[str, str]:
    """The variables that must change for the engine to load kvlift's plugin."""
    plugins = os.environ.get(variable)
    if plugins is None:
        return {}
    allowed_plugins = _with_kvlift_plugin(variable, plugins)
    if allowed_plugins == plugins:
        return {}
    return {variable: allowed_plugins}


def _allow_plugin_in_launcher(variable: str, launcher: list[str]) -> list[str]:
    """A wrapper may limit the plugins too, as in `env VLLM_PLUGINS=... vllm serve`."""
    assignment = f"{variable}="
    words = []
    for word in launcher:
        if word.startswith(assignment):
            words.append(assignment + _with_kvlift_plugin(variable, word.removeprefix(assignment)))
        else:
            words.append(word)
    return words


def _with_kvlift_plugin(variable: str, plugins: str) -> str:
    if not plugins:
        # An empty list means every plugin to SGLang, and none to vLLM.
        return "" if variable == "SGLANG_PLUGINS" else _PLUGIN_NAME
    if _PLUGIN_NAME in plugins.split(","):
        return plugins
    return f"{plugins},{_PLUGIN_NAME}"


def _print_command(command: list[str], variables: dict[str, str]) -> None:
    if variables:
        assignments = [f"{name}={value}" for name, value in variables.items()]
        command = ["env", *assignments, *command]
    masked_command = [without_secrets(word) for word in command]
    if masked_command != command:
        print(f"kvlift: put the URL's password or token in place of {MASK} before you run this", file=sys.stderr)
    print(shell_line(masked_command))


def _exec_command(command: list[str], environment: dict[str, str]) -> None:
    """Replace this process with the engine, so that it gets the signals and gives the exit code."""
    # Python ignores these signals, which a new program would inherit.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise UsageError(f"can't run {command[0]!r}: {error.strerror}") from None
