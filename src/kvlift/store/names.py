"""What the spaces in a store's keys stand for: each one's model, and the namespaces that they belong to.

The disk keeps both, so that an engine which hits nothing after a restart can be compared with its earlier self.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice

import msgspec

from kvlift import namespaces
from kvlift.store.protocol import Fields, Spaces
from kvlift.tiers.tier import LocalTier
from kvlift.units import KIB

MAX_MODELS, MAX_NAME_BYTES = 1024, 200
"""Of the spaces that are known by name, once those without chunks are forgotten."""
MAX_NAMESPACES, MAX_NAMESPACE_BYTES = 64, 128 * KIB
KEPT_BYTES = 32 * KIB
"""Of the latest namespaces, on disk. Beside the models' names, twice that fits in what a folder's quota sets aside."""
_KEPT = b""
"""Their entry among the models' names. No key is in this space, so a store that knows nothing of them ignores it."""
# A password may hold slashes and at signs. What follows the colon of `host:port/name@revision` is none.
_PASSWORD = re.compile(r"(://[^/:@\s]*):(?!\d+/)[^@\s]*(?:@[^/@\s]*)*@")


class Namespace(msgspec.Struct):
    spaces: Spaces
    fields: Fields


class Names:
    def __init__(self, tiers: Sequence[LocalTier], stored: Callable[[], set[bytes]]) -> None:
        """`stored` gives the spaces that have chunks."""
        self._tiers, self._stored = tiers, stored
        self._models: dict[bytes, str] = {}
        self._by_run: dict[str, Namespace] = {}
        for tier in tiers:
            with suppress(msgspec.DecodeError, RecursionError):
                self._by_run |= msgspec.json.decode(tier.models.get(_KEPT, ""), type=dict[str, Namespace])
        self.users = Counter[str]()
        """The clients of each run that is connected."""

    @property
    def models(self) -> dict[bytes, str]:
        kept = {space: short(name) for tier in self._tiers for space, name in tier.models.items() if space != _KEPT}
        return kept | self._models

    def name(self, spaces: Sequence[bytes], model: str) -> None:
        models = self.models | dict.fromkeys(spaces, short(model))
        if len(models) > MAX_MODELS:
            used = {*spaces, *self._stored()}
            models = dict(islice(((space, name) for space, name in models.items() if space in used), MAX_MODELS))
        self._models = models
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

    def _keep(self) -> None:
        if not self._tiers:
            return
        latest, room = dict[str, Namespace](), KEPT_BYTES
        for run, own in reversed(self._by_run.items()):
            if (size := len(msgspec.json.encode({run: own}))) <= room:
                latest, room = {run: own} | latest, room - size
        for tier in self._tiers:
            tier.name_models(self.models | {_KEPT: msgspec.json.encode(latest).decode()})


def short(model: str) -> str:
    """A name as it is shown and kept: without the password of a URL."""
    return _PASSWORD.sub(r"\1:***@", model[: 4 * KIB]).encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
