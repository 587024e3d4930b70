"""kvlift's TOML: reading a file, and writing one that gives the same settings."""

import tomllib
from pathlib import Path

from kvlift.config.entries import SettingEntry
from kvlift.config.settings import SETTINGS, Settings
from kvlift.errors import ConfigError
from kvlift.units import GIB, KIB, MIB, TIB
from kvlift.urls import setting_without_secrets

_UNITS = {"TB": TIB, "GB": GIB, "MB": MIB, "KB": KIB}


def read_toml(data: bytes, source: str) -> list[SettingEntry]:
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
    return [SettingEntry(key, value, source) for key, value in table.items()]


def to_toml(settings: Settings) -> str:
    """The settings that some source gave. Defaults are left out, so that they stay defaults. Secrets are masked."""
    lines = []
    for name in SETTINGS:
        if name in settings.sources:
            lines.append(f"{name} = {_toml_value(name, getattr(settings, name))}\n")
    return "".join(lines)


def _toml_value(name: str, value: object) -> str:
    is_size = SETTINGS[name].is_size
    match value:
        case None:
            return '"auto"' if is_size else '"off"'
        case int() if is_size and value:
            return _toml_size(value)
        case tuple():
            items = ", ".join(_toml_value(name, item) for item in value)
            return f"[{items}]"
        case str() | Path():
            text = setting_without_secrets(name, str(value))
            escaped = "".join(_escape(name, char) for char in text)
            return f'"{escaped}"'
    return str(value).lower()


def _toml_size(size: int) -> str:
    """A size in the largest unit that gives it exactly."""
    for unit, unit_bytes in _UNITS.items():
        if size % unit_bytes == 0:
            return f'"{size // unit_bytes}{unit}"'
    return str(size)


def _escape(name: str, char: str) -> str:
    is_surrogate = "\ud800" <= char <= "\udfff"
    if is_surrogate:
        raise ConfigError(f"{name} is not UTF-8 text, so TOML can't hold it")
    if char.isprintable() and char not in '"\\':
        return char
    return f"\\U{ord(char):08x}"
