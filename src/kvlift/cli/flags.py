"""Settings as a command's flags."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from kvlift.config import SETTINGS_WITH_CONFIG

Command = TypeVar("Command", bound=Callable[..., Any])
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def takes_settings(*names: str, **helps: str) -> Callable[[Command], Command]:
    """Turn a command's `**settings` into flags for these, and --config. A keyword gives one its own help."""

    def decorate(command: Command) -> Command:
        *fixed, _ = inspect.signature(command).parameters.values()
        flags = [_flag(name, helps.get(name)) for name in (*helps, *names, "config")]
        # Typer reads both.
        command.__signature__ = inspect.Signature([*fixed, *flags])  # type: ignore[attr-defined]
        command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
        return command

    return decorate


def _flag(name: str, help: str | None) -> inspect.Parameter:
    setting = SETTINGS_WITH_CONFIG[name]
    annotation: Any = Annotated[str | None, typer.Option(help=help or setting.help, metavar="VALUE")]
    if setting.is_switch:
        annotation = Annotated[bool | None, typer.Option(help=setting.help, show_default=False)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
