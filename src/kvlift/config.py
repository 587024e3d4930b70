"""Settings, from keywords, `KVLIFT_*` variables and a TOML file, in that order of precedence.

A setting is one entry of `Settings`. Its parser reads the value's text, whatever type the source gave it,
so no two sources can disagree about what "false" means.
"""

import logging
import os
import re
import stat
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_type_hints

from kvlift.errors import ConfigError
from kvlift.units import KIB, MIB, format_size, parse_size

MAX_FILE_SIZE = 64 * KIB
MAX_FOLDERS, LEAST_DISK = 16, 8 * MIB

_PREFIX = "KVLIFT_"
_NEAR_MISS = 0.8  # difflib's ratio: HOST_SZIE is above it, and Kubernetes' STORE_PORT below
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}

Writes = Literal["all", "hit", "evicted"]

_log = logging.getLogger("kvlift")


def _word(value: object) -> str:
    return str(value).strip().lower()


def _host_size(value: object) -> int | None:
    if _word(value) == "auto":
        return None
    size = parse_size(value)
    if size >= MIB:
        return size
    if size == 0:
        raise ValueError('kvlift always needs host memory; write "auto", or at least "1MB"')
    if _word(value) == str(size):
        raise ValueError(f'a bare number counts bytes, and the least is 1 MiB; did you mean "{size}GB"?')
    raise ValueError('write at least "1MB"')


def _integer(low: int, high: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        word = _word(value)
        if not (word.isdecimal() and low <= int(word) <= high):
            raise ValueError(f"write a whole number from {low} to {high}")
        return int(word)

    return parse


def _boolean(value: object) -> bool:
    if _word(value) not in _BOOLEANS:
        raise ValueError("write true or false")
    return _BOOLEANS[_word(value)]


def _switch(value: object) -> str:
    if _word(value) == "auto":
        return "auto"
    if _word(value) not in _BOOLEANS:
        raise ValueError('write "auto", "on" or "off"')
    return "on" if _boolean(value) else "off"


def _path(value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("write a path, or leave the setting out")
    return Path(os.path.expanduser(text.strip()))


def _folders(value: object) -> tuple[Path, ...]:
    given = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    folders = tuple(_path(own).absolute() for own in given)
    if not 0 < len({os.path.realpath(folder) for folder in folders}) == len(folders) <= MAX_FOLDERS:
        raise ValueError(f"write 1 to {MAX_FOLDERS} different folders")
    return folders


def _disk_size(value: object) -> int | None:
    if _word(value) == "auto":
        return None
    if (size := parse_size(value)) < LEAST_DISK:
        raise ValueError('write at least "8MB", with its unit; for no disk, leave disk_path out')
    return size


def _writes(value: object) -> str:
    if _word(value) not in get_args(Writes):
        raise ValueError('write "all", "hit" or "evicted"')
    return _word(value)


def _duration(value: object) -> float:
    match = re.fullmatch(r"(\d{1,10}(?:\.\d+)?)\s*([smhd]?)", _word(value))
    if not match or (seconds := float(match[1]) * _SECONDS[match[2]]) < 1:
        raise ValueError('write a second or more, as in "90s", "30m", "12h" or "7d"')
    return seconds


class Setting(NamedTuple):
    parse: Callable[[object], object]  # raises a ValueError that says what to write instead
    help: str

    @property
    def is_switch(self) -> bool:
        return self.parse is _boolean


@dataclass(frozen=True)
class Settings:
    """The effective settings. `load_settings` checks values; the constructor trusts them."""

    host_size: Annotated[
        int | None,
        Setting(_host_size, "RAM for cached KV, at least 1MB; auto is a quarter of what is available."),
    ] = None
    chunk_tokens: Annotated[
        int,
        Setting(_integer(1, 65536), "Tokens in a stored chunk, 1 to 65536, rounded up to whole blocks."),
    ] = 64
    packing: Annotated[
        Literal["auto", "on", "off"],
        Setting(_switch, "Lossless packing: on, off or auto, which is on for GPU KV and off for CPU KV."),
    ] = "auto"
    pin_memory: Annotated[
        bool,
        Setting(_boolean, "Page-lock the arena for GPU KV. Without it, copies are several times slower."),
    ] = True
    store: Annotated[
        Path | None,
        Setting(_path, "Socket of a running store to share. Without it, a cache starts a private store."),
    ] = None
    disk_path: Annotated[
        tuple[Path, ...] | None,
        Setting(_folders, "A folder for the disk tier. For several drives, a list, or paths joined with commas."),
    ] = None
    disk_size: Annotated[
        int | None,
        Setting(_disk_size, "The quota of all those folders together; auto is half of each drive's free space."),
    ] = None
    disk_writes: Annotated[
        Writes,
        Setting(_writes, "What goes to disk: all; only what has been hit; or evicted, which adds what is about to be."),
    ] = "all"
    max_age: Annotated[
        float | None,
        Setting(_duration, "How long KV may stay in any tier after it was saved, such as 90s, 30m, 12h or 7d."),
    ] = None
    offload_prompt_only: Annotated[
        bool,
        Setting(_boolean, "In an engine, save no generated tokens. A chat's next turn then computes them again."),
    ] = False

    # Where each setting that is not a default came from.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)


SETTINGS: Mapping[str, Setting] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Settings, include_extras=True).items()
    if name != "sources"
}
# Keywords and variables can also name the file. The file can't name another.
SETTINGS_WITH_CONFIG = {**SETTINGS, "config": Setting(_path, "A TOML file of settings.")}


class _Entry(NamedTuple):
    key: str
    value: Any
    source: str


def load_settings(
    keywords: Mapping[str, object], environ: Mapping[str, str] = os.environ, source: str = "a keyword"
) -> Settings:
    """Merge the three sources. A keyword of None is not given; a bad value fails even if overridden."""
    named = (_Entry(key, value, source) for key, value in keywords.items())
    given = _parse(_variables(environ), SETTINGS_WITH_CONFIG) | _parse(named, SETTINGS_WITH_CONFIG)
    if config := given.pop("config", None):
        given = _parse(_file(config.value, config.source), SETTINGS) | given
    settings = Settings(
        **{name: entry.value for name, entry in given.items()},
        sources={name: entry.source for name, entry in given.items()},
    )
    if settings.disk_size and not settings.disk_path:
        raise ConfigError(f"disk_size from {settings.sources['disk_size']} needs a disk_path: name a folder")
    if settings.disk_size and settings.disk_size < LEAST_DISK * len(settings.disk_path or ()):
        raise ConfigError(f"disk_size from {settings.sources['disk_size']} must be at least 8MB for each folder")
    return settings


def _parse(entries: Iterable[_Entry], known: Mapping[str, Setting]) -> dict[str, _Entry]:
    parsed: dict[str, _Entry] = {}
    for key, value, source in entries:
        name = key.lower()
        if name not in known:
            close = _closest(name, known)
            fix = f"did you mean {close}?" if close else f"the settings are {', '.join(known)}"
            raise ConfigError(f"unknown setting {key!r} from {source}: {fix}")
        if value is None:
            continue
        if name in parsed:
            raise ConfigError(f"{name} from {source} is given twice, in different letter case: keep one")
        try:
            parsed[name] = _Entry(name, known[name].parse(value), source)
        except ValueError as error:
            raise ConfigError(f"{name} from {source} can't be {value!r:.80}: {error}") from None
    return parsed


def _variables(environ: Mapping[str, str]) -> Iterator[_Entry]:
    """Kubernetes sets KVLIFT_PORT and more beside a service of that name, so only near misses may fail."""
    ignored = []
    for variable, value in sorted(environ.items()):
        if not variable.upper().startswith(_PREFIX):
            continue
        name = variable[len(_PREFIX) :].lower()
        close = _closest(name, SETTINGS_WITH_CONFIG)
        hint = f" (did you mean {_PREFIX}{close.upper()}?)" if close else ""
        if name in SETTINGS_WITH_CONFIG:
            yield _Entry(name, value, variable)
        elif _closest(name, SETTINGS_WITH_CONFIG, _NEAR_MISS):
            raise ConfigError(f"unknown variable {variable!r}{hint}")
        else:
            ignored.append(f"{variable!r}{hint}")
    if ignored:
        _log.warning("ignoring variables that are not kvlift settings: %s", ", ".join(ignored))


def _file(path: Path, named_by: str) -> Iterator[_Entry]:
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
        yield _Entry(key, value, source)


def read_small_file(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a FIFO would block
        raise OSError("it is not a regular file")
    with path.open("rb") as file:
        data = file.read(MAX_FILE_SIZE + 1)
    if len(data) > MAX_FILE_SIZE:
        raise OSError(f"it is over the limit of {format_size(MAX_FILE_SIZE)} for a settings file")
    return data


def _closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(name, known, n=1, cutoff=cutoff)), None)
