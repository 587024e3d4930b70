"""Reading an engine's options from its command line and from its YAML file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvlift.config import parse_yaml, read_small_file
from kvlift.errors import ConfigError


def read_option_file(flag: str, path: str) -> bytes:
    """Read the file that was given as the value of `flag`. Raises `ConfigError` if that fails."""
    try:
        return read_small_file(Path(path))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"{flag}: can't read {path!r}: {reason}") from None


def as_options(table: object, source: str) -> dict[str, Any]:
    """Turn a file's keys into the flags that the engine makes of them. It drops those that are null or false."""
    if not isinstance(table, dict):
        raise ConfigError(f"{source} must map the engine's options to their values")
    options = {}
    for key, value in table.items():
        if value is not None and value is not False:
            flag = f"--{key}".replace("_", "-")
            options[flag] = value
    return options


def config_file_options(arguments: Sequence[str]) -> dict[str, Any]:
    """The options in the file of `--config`. vLLM and SGLang read it only in the form `--config FILE`."""
    if "--config" not in arguments:
        return {}
    following = arguments[arguments.index("--config") + 1 :]
    if not following or following[0].startswith("--"):
        raise ConfigError("--config needs a value")
    path = following[0]
    source = f"--config: {path!r}"
    table = parse_yaml(read_option_file("--config", path), source)
    return as_options(table or {}, source)


def last_value(arguments: Sequence[str], flag: str) -> str | None:
    """The value of the last `flag VALUE` or `flag=VALUE`."""
    found = None
    next_words = [*arguments[1:], ""]
    for word, next_word in zip(arguments, next_words, strict=False):
        name, equals, value = word.partition("=")
        if name == flag:
            found = value if equals else next_word
    return found


def with_options(arguments: Sequence[str], options: Sequence[str]) -> list[str]:
    """Put `options` last, where they win, but before a `--`, after which they would not be read as options."""
    if "--" not in arguments:
        return [*arguments, *options]
    end = arguments.index("--")
    return [*arguments[:end], *options, *arguments[end:]]
