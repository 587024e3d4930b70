"""Settings as a command's flags."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import typer

from kvlift.config import SETTINGS_WITH_CONFIG

Command = TypeVar("Command", bound=Callable[..., Any])
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def takes_settings(*names: str, **help_by_name: str) -> Callable[[Command], Command]:
    """A decorator that turns a command's `**settings` into a flag for each of these settings, and --config.

    A setting that is given as a keyword gets that help text in place of its usual one.
    """

    def decorate(command: Command) -> Command:
        *parameters, _settings = inspect.signature(command).parameters.values()
        flags = [_flag_for(name, help_by_name.get(name)) for name in (*help_by_name, *names, "config")]
        # Typer reads both the signature and the annotations.
        command.__signature__ = inspect.Signature([*parameters, *flags])  # type: ignore[attr-defined]
        command.__annotations__ |= {flag.name: flag.annotation for flag in flags}
        return command

    return decorate


def _flag_for(name: str, help: str | None) -> inspect.Parameter:
    """The value stays a string, so that it is parsed as one from any other source is."""
    setting = SETTINGS_WITH_CONFIG[name]
    annotation: Any
    if setting.is_switch:
        annotation = Annotated[bool | None, typer.Option(help=setting.help, show_default=False)]
    else:
        annotation = Annotated[str | None, typer.Option(help=help or setting.help, metavar="VALUE")]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
