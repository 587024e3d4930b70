"""Values with their sources, and the errors that name both."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from kvlift.config.settings import Setting
from kvlift.errors import ConfigError
from kvlift.urls import address_without_secrets

NEAR_MISS = 0.8  # difflib's ratio: HOST_SZIE is above it, and Kubernetes' STORE_PORT below


class Entry(NamedTuple):
    key: str
    value: Any
    source: str

    def __str__(self) -> str:
        return f"{self.key} from {self.source}"

    def parsed(self, parse: Callable[[object], object]) -> "Entry":
        try:
            return self._replace(value=parse(self.value))
        except ValueError as error:
            raise ConfigError(f"{self} can't be {_shown(self.value):.80}: {error}") from None


def _shown(value: object) -> str:
    """A value that was refused may be an address, whatever it was given for."""
    if isinstance(value, str):
        return repr(address_without_secrets(value))
    return address_without_secrets(repr(value))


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
        parsed[name] = Entry(name, value, source).parsed(known[name].parse)
    return parsed


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(name, known, n=1, cutoff=cutoff)), None)
