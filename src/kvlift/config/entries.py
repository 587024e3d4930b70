"""Values with their sources, and the errors that name both."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from kvlift.config.settings import Setting
from kvlift.errors import ConfigError


class Entry(NamedTuple):
    key: str
    value: Any
    source: str

    def __str__(self) -> str:
        return f"{self.key} from {self.source}"


def parse_entries(entries: Iterable[Entry], known: Mapping[str, Setting]) -> dict[str, Entry]:
    parsed: dict[str, Entry] = {}
    for key, value, source in entries:
        name = key.lower()
        if name not in known:
            close = closest(name, known)
            fix = f"did you mean {close}?" if close else f"the settings are {', '.join(known)}"
            raise ConfigError(f"unknown setting {key!r} from {source}: {fix}")
        if value is None:
            continue
        if name in parsed:
            raise ConfigError(f"{name} from {source} is given twice, in different letter case: keep one")
        try:
            parsed[name] = Entry(name, known[name].parse(value), source)
        except ValueError as error:
            raise ConfigError(f"{name} from {source} can't be {value!r:.80}: {error}") from None
    return parsed


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(name, known, n=1, cutoff=cutoff)), None)
