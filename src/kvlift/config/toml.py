"""kvlift's own file: reading it, and writing one that gives the same settings."""

import tomllib
from pathlib import Path

from kvlift.config.entries import Entry
from kvlift.config.settings import SETTINGS, Settings
from kvlift.errors import ConfigError
from kvlift.units import GIB, KIB, MIB, TIB
from kvlift.urls import setting_without_secrets


def read_toml(data: bytes, source: str) -> list[Entry]:
    try:
        # Without a final newline, tomllib gives no line number for an error on the last line.
        table = tomllib.loads(data.decode("utf-8-sig") + "\n")
    except UnicodeDecodeError:
        raise ConfigError(f"{source} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"{source} is not valid TOML: {error}; "
            'write each setting once, as in host_size = "8GB" or pin_memory = false'
        ) from None
    for key, value in table.items():
        if isinstance(value, dict):
            raise ConfigError(f"{source} has a table {key!r}: put every setting at the top level")
    return [Entry(key, value, source) for key, value in table.items()]


def to_toml(settings: Settings) -> str:
    """The settings that some source gave. Defaults are left out, so that they stay defaults, and secrets too."""
    return "".join(
        f"{name} = {_spell(name, getattr(settings, name))}\n" for name in SETTINGS if name in settings.sources
    )


def _spell(name: str, value: object) -> str:
    match value:
        case None:
            return '"auto"' if SETTINGS[name].is_size else '"off"'
        case int() if value and SETTINGS[name].is_size:
            units = {"TB": TIB, "GB": GIB, "MB": MIB, "KB": KIB}
            return next((f'"{value // size}{unit}"' for unit, size in units.items() if value % size == 0), str(value))
        case tuple():
            return f"[{', '.join(_spell(name, own) for own in value)}]"
        case str() | Path():
            return f'"{"".join(_escape(name, char) for char in setting_without_secrets(name, str(value)))}"'
    return str(value).lower()


def _escape(name: str, char: str) -> str:
    if "\ud800" <= char <= "\udfff":
        raise ConfigError(f"{name} is not UTF-8 text, so TOML can't hold it")
    return char if char.isprintable() and char not in '"\\' else f"\\U{ord(char):08x}"
