"""A setting's value together with its source, so that an error can name both."""

from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from kvlift.config.settings import Setting
from kvlift.errors import ConfigError
from kvlift.urls import address_without_secrets

TYPO_SIMILARITY = 0.8
"""A ratio of difflib's. HOST_SZIE is this close to a setting's name, and Kubernetes' STORE_PORT is not."""


class SettingEntry(NamedTuple):
    key: str
    value: Any
    source: str
    """Where the value was given, in words: "a flag", "KVLIFT_HOST_SIZE"."""

    def __str__(self) -> str:
        return f"{self.key} from {self.source}"

    def parsed(self, parse: Callable[[object], object]) -> "SettingEntry":
        """This entry with its value parsed. Raises a ConfigError if the parser refuses the value."""
        try:
            return self._replace(value=parse(self.value))
        except ValueError as error:
            raise ConfigError(f"{self} can't be {_repr_without_secrets(self.value):.80}: {error}") from None


Entries = dict[str, SettingEntry]
"""Parsed entries, by the setting's name."""


def parse_entries(entries: Iterable[SettingEntry], known: Mapping[str, Setting]) -> Entries:
    """Parse what one source gives. Letter case is ignored, and a value of None counts as not given."""
    parsed: Entries = {}
    for entry in entries:
        name = entry.key.lower()
        if name not in known:
            raise ConfigError(f"unknown setting {entry.key!r} from {entry.source}: {_suggestion(name, known)}")
        if entry.value is None:
            continue
        if name in parsed:
            raise ConfigError(f"{name} from {entry.source} is given twice, in different letter case: keep one")
        parsed[name] = entry._replace(key=name).parsed(known[name].parse)
    return parsed


def closest_name(name: str, known: Iterable[str], min_similarity: float = 0.6) -> str | None:
    matches = get_close_matches(name, known, n=1, cutoff=min_similarity)
    return matches[0] if matches else None


def _suggestion(unknown_name: str, known: Mapping[str, Setting]) -> str:
    closest = closest_name(unknown_name, known)
    if closest:
        return f"did you mean {closest}?"
    return f"the settings are {', '.join(known)}"


def _repr_without_secrets(value: object) -> str:
    """A value that was refused may be an address with a password, whatever setting it was given for."""
    if isinstance(value, str):
        return repr(address_without_secrets(value))
    return address_without_secrets(repr(value))
