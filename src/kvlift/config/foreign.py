"""What the readers of other programs' files share: each key is either taken or named in a notice."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from kvlift.config.entries import NEAR_MISS, Entry, closest
from kvlift.config.settings import SETTINGS
from kvlift.errors import ConfigError

Engine = Literal["vllm", "sglang"]


def unique_keys(pairs: Iterable[tuple[object, Any]]) -> dict[str, Any]:
    """For JSON's and YAML's parsers, which would let a repeated key's last value win in silence."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if (name := str(key).strip().lower()) in table:
            raise ValueError(f"{name!r:.80} is given twice, so keep one")
        table[name] = value
    return table


@dataclass
class Reading:
    """The settings found so far in one file, for a host with this many ranks of this engine."""

    source: str
    ranks: int
    engine: Engine | None
    given: dict[str, Entry] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def where(self, key: str) -> str:
        return f"{key} in {self.source}"

    def parse(self, key: str, value: object, parse: Callable[[object], object]) -> Any:
        return Entry(key, value, self.source).parsed(parse).value

    def take(self, name: str, key: str, value: object) -> None:
        entry = Entry(name, value, self.where(key)).parsed(SETTINGS[name].parse)
        if (first := self.given.setdefault(name, entry)).value != entry.value:
            raise ConfigError(f"{first} disagrees with {key}, which means the same: keep one")

    def note(self, key: str, text: str) -> None:
        self.notices.append(f"{self.where(key)} {text}")

    def unused(self, key: str, known: Iterable[str] = ()) -> None:
        close = closest(key, known, NEAR_MISS)
        self.note(f"{key!r:.80}", f"is unused (did you mean {close}?)" if close else "is unused")
