"""Writes docs/commands.md from the commands themselves: python -m tests.support.commands_page."""

from typer.main import get_command

from kvlift.cli import app
from kvlift.config import SETTINGS, SETTINGS_WITH_CONFIG
from tests.support import ROOT

PAGE = ROOT / "docs/commands.md"
COMMANDS = get_command(app).commands
TEMPLATE = """\
<!-- Written by `make docs`, from tests/support/commands_page.py. -->
# Commands

`kvlift COMMAND --help` explains each flag, and `kvlift --version` prints the release. On bad input, a command prints
one line to stderr and exits with 1. A [setting](settings.md) is a flag with dashes,
as in `--host-size` and `--no-pin-memory`.

| command | job | flags |
|---|---|---|
{rows}

## JSON keys

- `demo` prints `identical`, `prompt_tokens`, `restored_tokens`, `restored_by_tier`, `ttft_cold_s`, `ttft_restored_s`,
  `speedup`, `model`, `device`, `dtype`, `question` and `answer`.
- `stats` prints `tiers`, `models`, `problems` and, if asked, `namespaces`. Several stores are listed under `stores`.
- `top` prints `stores`, each with `store`, `tiers`, `nodes`, `packing_ratio`, `breakers`, `clients`, `miss_causes`,
  `problems`, and its counts under `recent` and `total`.
- `clear` prints `chunks`, and `cluster_chunks` if the store is in a pool.
- `config` prints `ranks`, `engine`, `notices` and `settings`, each with its `value`, `source` and any `per_rank` size.
- `doctor` prints `ok` and `findings`, each with its `check`, `fact`, `advice` and `status`: `ok`, `note`, `warning` or
  `failure`.
- `bench --all-gpus` lists each GPU under `gpus`.
- `plan` prints `rows`, each with `hit_ratios` and `packed_hit_ratios` by policy, and for one capacity `hit_ratio`.
  Those include `gpu_hit_ratio`, and a row's `store_hit_ratios` and `packed_store_hit_ratios` leave it out.
"""


def page():
    return TEMPLATE.format(rows="\n".join(row(name, command) for name, command in COMMANDS.items()))


def row(name, command):
    flags = []
    settings = []
    for parameter in command.params:
        if parameter.hidden or parameter.param_type_name == "argument":
            continue
        if is_plain_setting(parameter):
            settings.append(parameter.name)
        else:
            flags.append(f"`{parameter.opts[0]}`")
    if settings == list(SETTINGS):
        flags.append("every setting")
    elif settings:
        flags.append("the store's settings")
    summary = command.help.splitlines()[0]
    return f"| `{name}` | {summary} | {', '.join(flags)} |"


def is_plain_setting(parameter):
    """A command may give a setting's flag a meaning and a help text of its own."""
    return parameter.name in SETTINGS and parameter.help == SETTINGS_WITH_CONFIG[parameter.name].help


if __name__ == "__main__":
    PAGE.write_text(page())
