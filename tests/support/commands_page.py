"""Writes docs/commands.md from the commands themselves: python -m tests.support.commands_page."""

from enum import EnumType
from typing import get_args, get_type_hints

from typer.main import get_command

from kvlift.cli import app
from kvlift.config import SETTINGS, SETTINGS_WITH_CONFIG
from tests.support import ROOT

PAGE = ROOT / "docs/commands.md"
COMMANDS = get_command(app).commands
HEAD = """\
<!-- Written by `make docs`, from the help texts in src/kvlift/cli. -->
# Commands

`kvlift COMMAND --help` says the same. On bad input, a command prints one line to stderr and exits with 1.

A [setting](settings.md) is a flag with dashes for its underscores, as in `--host-size 8GB`. One that is true or false
is a pair, as in `--pin-memory` and `--no-pin-memory`.
"""


def page():
    index = [f"| [`{name}`](#kvlift-{name}) | {cell(own.help.splitlines()[0])} |" for name, own in COMMANDS.items()]
    parts = [HEAD, table("command | job", index), *(section(name, own) for name, own in COMMANDS.items())]
    return "\n".join(parts)


def section(name, command):
    given = [own for own in command.params if not own.hidden]
    settings = [own.name for own in given if own.name in SETTINGS and own.help == SETTINGS_WITH_CONFIG[own.name].help]
    arguments = [spelling(command, own) for own in given if own.param_type_name == "argument"]
    parts = [f"## kvlift {name}\n", f"`{' '.join(['kvlift', name, '[FLAGS]', *arguments])}`\n", f"{command.help}\n"]
    rows = [row(command, own) for own in given if own.name not in settings]
    parts.append(table("flag | default | meaning", rows))
    if settings == [*SETTINGS]:
        parts.append("Every [setting](settings.md) is a flag too.\n")
    elif settings:
        flags = ", ".join(f"`--{own.replace('_', '-')}`" for own in settings)
        parts.append(f"These [settings](settings.md) are flags too: {flags}.\n")
    return "\n".join(parts)


def spelling(command, parameter):
    if parameter.param_type_name == "argument":
        word = (parameter.metavar or parameter.name).upper() + "..." * (parameter.nargs < 0)
        return word if parameter.required else f"[{word}]"
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    # Typer's releases differ in where they keep a flag's choices, so these come from its annotation.
    hint = get_type_hints(command.callback)[parameter.name]
    choices = [own.value for kind in (hint, *get_args(hint)) if isinstance(kind, EnumType) for own in kind]
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or '|'.join(choices) or 'VALUE'}"


def row(command, parameter):
    default = "" if parameter.default is None or parameter.default is False else f"`{parameter.default}`"
    return f"| `{cell(spelling(command, parameter))}` | {default} | {cell(parameter.help or '')} |"


def table(heading, rows):
    return "\n".join([f"| {heading} |", "|---" * len(heading.split("|")) + "|", *rows, ""])


def cell(text):
    return " ".join(text.split()).replace("|", r"\|")


if __name__ == "__main__":
    PAGE.write_text(page())
