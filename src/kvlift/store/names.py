"""What the spaces in a store's keys stand for: each one's model, and the namespaces that they belong to.

The disk keeps both, so that an engine which hits nothing after a restart can be compared with its earlier self.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

import msgspec

from kvlift.core import namespaces
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.namespaces import MAX_ALIASES
from kvlift.protocol import Fields, Spaces
from kvlift.tiers.tier import LocalTier
from kvlift.units import KIB
from kvlift.urls import without_secrets

MAX_MODELS, MAX_NAME_BYTES = 1024, 200
"""Of the spaces that are known by name, once those without chunks are forgotten."""
MAX_NAMESPACES, MAX_NAMESPACE_BYTES = 64, 128 * KIB
KEPT_BYTES = 32 * KIB
"""Of aliases and namespaces, on disk. Beside the models' names, twice that fits in what a folder's quota sets aside."""
_NAMESPACES, _ALIASES = b"", b"other names of the model "
"""Their entries among the models' names; a model's name follows the second. No key is in such a space."""


class Namespace(msgspec.Struct):
    spaces: Spaces
    fields: Fields


class Names:
    def __init__(self, tiers: Sequence[LocalTier], stored: Callable[[], set[bytes]]) -> None:
        """`stored` gives the spaces that have chunks."""
        self._tiers, self._stored = tiers, stored
        self._models: dict[bytes, str] = {}
        self._by_run: dict[str, Namespace] = {}
        self._aliases: dict[str, list[str]] = {}
        """By model, the latest last."""
        for tier in tiers:
            with suppress(msgspec.DecodeError, RecursionError):
                self._by_run |= msgspec.json.decode(tier.models.get(_NAMESPACES, ""), type=dict[str, Namespace])
        self.users = Counter[str]()
        """The clients of each run that is connected."""

    @property
    def models(self) -> dict[bytes, str]:
        kept = {space: short(name) for tier in self._tiers for space, name in tier.models.items()}
        return {space: name for space, name in kept.items() if len(space) == SPACE_BYTES} | self._models

    def meant_by(self, names: Sequence[str]) -> set[str]:
        """These names, and the models that have one of them as an alias."""
        wanted = {*map(short, names)}
        self._recall_aliases()
        return wanted | {model for model, aliases in self._aliases.items() if not wanted.isdisjoint(aliases)}

    def name(self, spaces: Sequence[bytes], model: str, aliases: Sequence[str] = ()) -> None:
        """Copies of a checkpoint share their spaces, so a space's former name and its aliases become aliases."""
        before = self.models
        former_names = dict.fromkeys(
            before[space] for space in spaces if before.get(space, "") not in ("", short(model))
        )
        models = before | dict.fromkeys(spaces, short(model))
        if len(models) > MAX_MODELS:
            used = {*spaces, *self._stored()}
            models = dict(islice(((space, name) for space, name in models.items() if space in used), MAX_MODELS))
        self._models = models
        self._recall_aliases()
        inherited = [name for former in former_names for name in (*self._aliases.get(former, ()), former)]
        if aliases or inherited:
            known = [*self._aliases.pop(short(model), ()), *inherited, *map(short, aliases)]
            self._aliases[short(model)] = [*dict.fromkeys(reversed(known))][:MAX_ALIASES][::-1]
        named = {*models.values()}
        self._aliases = {own: known for own, known in self._aliases.items() if own in named}
        self._keep()

    def describe(self, run: str, spaces: Sequence[bytes], fields: namespaces.Fields) -> None:
        """Add what one of a run's processes knows of its namespace."""
        known = self._by_run.get(run, Namespace([], {}))
        merged = Namespace([*dict.fromkeys([*known.spaces, *spaces])][:MAX_MODELS], dict(known.fields))
        namespaces.merge(merged.fields, fields)
        if len(msgspec.msgpack.encode(merged)) <= MAX_NAMESPACE_BYTES:
            self._by_run.pop(run, None)
            self._by_run[run] = merged
            self._by_run = self.namespaces()
            self._keep()

    def namespaces(self) -> dict[str, Namespace]:
        """By run, oldest first: those in use, and one of each other that has chunks."""
        stored, live = self._stored(), {run: own for run, own in self._by_run.items() if self.users[run]}
        kept = [*live.values()][-MAX_NAMESPACES:]
        for run, own in reversed(self._by_run.items()):
            if len(kept) < MAX_NAMESPACES and run not in live and not stored.isdisjoint(own.spaces):
                kept += [own] * all(own.fields != other.fields for other in kept)
        chosen = {*map(id, kept)}
        return {run: own for run, own in self._by_run.items() if id(own) in chosen}

    def _recall_aliases(self) -> None:
        """A folder may open long after the store has started."""
        for entry, text in [own for tier in self._tiers for own in tier.models.items() if own[0].startswith(_ALIASES)]:
            model = entry.removeprefix(_ALIASES).decode(errors="replace")
            with suppress(msgspec.DecodeError):
                self._aliases.setdefault(model, msgspec.json.decode(text, type=list[str]))

    def _keep(self) -> None:
        if not self._tiers:
            return
        self._recall_aliases()
        table, room = self.models, KEPT_BYTES
        for model, aliases in reversed(self._aliases.items()):
            entry, text = _ALIASES + model.encode(), msgspec.json.encode(aliases).decode()
            if (size := len(msgspec.msgpack.encode({entry: text}))) <= room and model in table.values():
                table[entry], room = text, room - size
        latest = dict[str, Namespace]()
        for run, own in reversed(self._by_run.items()):
            if (size := len(msgspec.json.encode({run: own}))) <= room:
                latest, room = {run: own} | latest, room - size
        for tier in self._tiers:
            tier.name_models(table | {_NAMESPACES: msgspec.json.encode(latest).decode()})


def short(model: str) -> str:
    """A name as it is shown and kept: without the password or token of a URL."""
    return without_secrets(model).encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
