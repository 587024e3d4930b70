"""Reading a file of settings."""

import stat
import tomllib
from collections.abc import Iterator
from pathlib import Path

from kvlift.config.entries import Entry
from kvlift.errors import ConfigError
from kvlift.units import KIB, format_size

MAX_FILE_SIZE = 64 * KIB


def read_file(path: Path, named_by: str) -> Iterator[Entry]:
    source = f"the file {str(path)!r}"
    try:
        data = read_small_file(path)
    except OSError as error:
        reason = error.strerror or error
        raise ConfigError(f"config from {named_by}: can't read {source}: {reason}") from None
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
        yield Entry(key, value, source)


def read_small_file(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would block
        raise OSError("it is not a regular file")
    with path.open("rb") as file:
        data = file.read(MAX_FILE_SIZE + 1)
    if len(data) > MAX_FILE_SIZE:
        raise OSError(f"it is over the limit of {format_size(MAX_FILE_SIZE)} for a settings file")
    return data
