"""An engine's options, as its command line and its YAML file give them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvlift.config import parse_yaml, read_small_file
from kvlift.errors import ConfigError


def read_option_file(flag: str, path: str) -> bytes:
    try:
        return read_small_file(Path(path))
    except (OSError, ValueError) as error:
        raise ConfigError(f"{flag}: can't read {path!r}: {getattr(error, 'strerror', None) or error}") from None


def as_options(table: object, source: str) -> dict[str, Any]:
    """A file's keys as the flags that the engine makes of them, without those that are null or false."""
    if not isinstance(table, dict):
        raise ConfigError(f"{source} must map the engine's options to their values")
    return {
        f"--{key}".replace("_", "-"): value for key, value in table.items() if value is not None and value is not False
    }


def config_file_options(arguments: Sequence[str]) -> dict[str, Any]:
    """The options in the file of `--config`. Both engines read it only in the form `--config FILE`."""
    if "--config" not in arguments:
        return {}
    paths = arguments[arguments.index("--config") + 1 :]
    if not paths or paths[0].startswith("--"):
        raise ConfigError("--config needs a value")
    source = f"--config: {paths[0]!r}"
    return as_options(parse_yaml(read_option_file("--config", paths[0]), source) or {}, source)


def last_value(arguments: Sequence[str], flag: str) -> str | None:
    """The value of the last `flag VALUE` or `flag=VALUE`."""
    found = None
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name == flag:
            found = value if equals else following
    return found


def with_options(arguments: Sequence[str], options: Sequence[str]) -> list[str]:
    """Put `options` last, where they win, but before a `--`, after which they would be no options."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:end], *options, *arguments[end:]]
