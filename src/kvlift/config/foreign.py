"""What the readers of other programs' files share. Each key of such a file becomes a setting or gets a notice."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from kvlift.config.entries import TYPO_SIMILARITY, Entries, SettingEntry, closest_name
from kvlift.config.settings import SETTINGS
from kvlift.errors import ConfigError

Engine = Literal["vllm", "sglang"]

KeyValues = dict[str, Any]
"""A JSON object or a YAML mapping, with its keys in lower case."""


def unique_keys(pairs: Iterable[tuple[object, Any]]) -> KeyValues:
    """A hook for the JSON and YAML parsers, which would silently let a repeated key's last value win."""
    table: KeyValues = {}
    for key, value in pairs:
        name = str(key).strip().lower()
        if name in table:
            raise ValueError(f"{name!r:.80} is given twice, so keep one")
        table[name] = value
    return table


@dataclass
class ForeignSettings:
    """Collects kvlift's settings from the keys of one file that was written for another program."""

    source: str
    ranks: int
    """The engine's workers on this host. Other programs give a size for each rank, and kvlift for the host."""
    engine: Engine | None
    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    entries: Entries = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def source_of(self, key: str) -> str:
        return f"{key} in {self.source}"

    def parse(self, key: str, value: object, parser: Callable[[object], object]) -> Any:
        """Parse a value of the file's, with an error that names its key."""
        return SettingEntry(key, value, self.source).parsed(parser).value

    def add_setting(self, name: str, key: str, value: object) -> None:
        """Set kvlift's setting `name` from the file's `key`. Several keys may give one setting if they agree."""
        entry = SettingEntry(name, value, self.source_of(key)).parsed(SETTINGS[name].parse)
        first_entry = self.entries.setdefault(name, entry)
        if first_entry.value != entry.value:
            raise ConfigError(f"{first_entry} disagrees with {key}, which means the same: keep one")

    def add_notice(self, key: str, text: str) -> None:
        self.notices.append(f"{self.source_of(key)} {text}")

    def note_unused(self, key: str, known_keys: Iterable[str] = ()) -> None:
        text = "is unused"
        closest = closest_name(key, known_keys, TYPO_SIMILARITY)
        if closest:
            text += f" (did you mean {closest}?)"
        self.add_notice(f"{key!r:.80}", text)
