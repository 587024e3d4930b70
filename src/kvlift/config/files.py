"""Opening a file of settings, and telling whose it is."""

import re
import stat
from pathlib import Path
from typing import Literal, NamedTuple

from kvlift.config.entries import Entry, parse_entries
from kvlift.config.foreign import Engine, Reading
from kvlift.config.lmcache import read_lmcache
from kvlift.config.mooncake import read_mooncake
from kvlift.config.settings import SETTINGS
from kvlift.config.toml import read_toml
from kvlift.errors import ConfigError
from kvlift.units import KIB, format_size

MAX_FILE_SIZE = 64 * KIB

Format = Literal["toml", "json", "yaml"]
_SUFFIXES: dict[str, Format] = {".toml": "toml", ".json": "json", ".yaml": "yaml", ".yml": "yaml"}


class File(NamedTuple):
    format: Format
    given: dict[str, Entry]
    notices: list[str]


def read_file(path: Path, named_by: str, ranks: int, engine: Engine | None) -> File:
    """Valid TOML is kvlift's own, whatever the file's name."""
    source = f"the file {str(path)!r}"
    try:
        data = read_small_file(path)
    except OSError as error:
        raise ConfigError(f"config from {named_by}: can't read {source}: {error.strerror or error}") from None
    try:
        entries = read_toml(data, source)
    except ConfigError:
        if (format := _SUFFIXES.get(path.suffix.lower()) or _looks_like(data)) == "toml":
            raise
    else:
        return File("toml", parse_entries(entries, SETTINGS), [] if entries else [f"{source} holds no settings"])
    reading = Reading(source, ranks, engine)
    (read_mooncake if format == "json" else read_lmcache)(data, reading)
    return File(format, reading.given, reading.notices)


def _looks_like(data: bytes) -> Format:
    if re.search(rb"^(\xef\xbb\xbf)?[ \t]*\{", data, re.MULTILINE):
        return "json"
    return "yaml" if re.search(rb"^(\xef\xbb\xbf)?\w+:\s", data, re.MULTILINE) else "toml"


def read_small_file(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would block
        raise OSError("it is not a regular file")
    with path.open("rb") as file:
        data = file.read(MAX_FILE_SIZE + 1)
    if len(data) > MAX_FILE_SIZE:
        raise OSError(f"it is over the limit of {format_size(MAX_FILE_SIZE)} for a settings file")
    return data
