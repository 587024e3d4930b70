"""Reading a file of settings, which may be kvlift's TOML, Mooncake's JSON or LMCache's YAML."""

import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from kvlift.config.entries import Entries, SettingEntry, parse_entries
from kvlift.config.foreign import Engine, ForeignSettings
from kvlift.config.lmcache import read_lmcache
from kvlift.config.mooncake import read_mooncake
from kvlift.config.settings import SETTINGS
from kvlift.config.toml import read_toml
from kvlift.errors import ConfigError
from kvlift.units import KIB, format_size

MAX_FILE_SIZE = 64 * KIB

FileFormat = Literal["toml", "json", "yaml"]
_FORMAT_BY_SUFFIX: dict[str, FileFormat] = {".toml": "toml", ".json": "json", ".yaml": "yaml", ".yml": "yaml"}
# Either may follow a byte order mark.
_JSON_LINE = re.compile(rb"^(\xef\xbb\xbf)?[ \t]*\{", re.MULTILINE)
_YAML_LINE = re.compile(rb"^(\xef\xbb\xbf)?\w+:\s", re.MULTILINE)


class SettingsFile(NamedTuple):
    format: FileFormat
    entries: Entries
    notices: list[str]


def read_settings_file(
    path: Path, named_by: str, ranks: int, engine: Engine | None, environ: Mapping[str, str]
) -> SettingsFile:
    """A file that is valid TOML counts as kvlift's, whatever its name. `named_by` is the source that gave the path."""
    source = f"the file {str(path)!r}"
    try:
        data = read_small_file(path)
    except OSError as error:
        raise ConfigError(f"config from {named_by}: can't read {source}: {error.strerror or error}") from None
    try:
        entries = read_toml(data, source)
    except ConfigError:
        file_format = _guess_format(path, data)
        if file_format == "toml":
            raise
    else:
        return _parse_toml_entries(entries, source)

    foreign = ForeignSettings(source, ranks, engine, environ)
    if file_format == "json":
        read_mooncake(data, foreign)
    else:
        read_lmcache(data, foreign)
    return SettingsFile(file_format, foreign.entries, foreign.notices)


def read_small_file(path: Path) -> bytes:
    """Raises OSError for anything but a regular file of at most `MAX_FILE_SIZE`."""
    if not stat.S_ISREG(path.stat().st_mode):  # Opening a FIFO would block.
        raise OSError("it is not a regular file")
    with path.open("rb") as file:
        data = file.read(MAX_FILE_SIZE + 1)
    if len(data) > MAX_FILE_SIZE:
        raise OSError(f"it is over the limit of {format_size(MAX_FILE_SIZE)} for a settings file")
    return data


def _parse_toml_entries(entries: list[SettingEntry], source: str) -> SettingsFile:
    if not entries:
        return SettingsFile("toml", {}, [f"{source} holds no settings"])
    return SettingsFile("toml", parse_entries(entries, SETTINGS), [])


def _guess_format(path: Path, data: bytes) -> FileFormat:
    suffix = path.suffix.lower()
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    if _JSON_LINE.search(data):
        return "json"
    if _YAML_LINE.search(data):
        return "yaml"
    return "toml"
