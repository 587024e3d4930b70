"""A folder's chunks under their present keys, where some were stored under a former space."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kvlift.core.keys import SPACE_BYTES
from kvlift.tiers.adoption import AdoptionTable
from kvlift.tiers.disk.catalog import DiskCatalog
from kvlift.tiers.tier import ClearScope, SpaceTally


class AdoptionRecord(NamedTuple):
    """An entry of the file `kvlift.adopted`, which is a map from former spaces to these."""

    space: bytes
    """The adopter."""
    since: float
    """What is saved under the former space after this time is another engine's, and is not adopted."""


class AdoptedKeys(Collection[bytes]):
    """A view of a catalog, so adopting costs the same for any number of chunks."""

    def __init__(self, catalog: DiskCatalog, records: Mapping[bytes, AdoptionRecord]) -> None:
        self.records = records
        self.table = AdoptionTable({former_space: record.space for former_space, record in records.items()})
        self._catalog = catalog

    def stored_key(self, key: bytes) -> bytes:
        """The key under which the catalog has this chunk, or else `key` itself."""
        if key in self._catalog.entries:
            return key
        for former_key in self.table.former_keys(key):
            if former_key in self._catalog.entries and self._is_adopted(former_key):
                return former_key
        return key

    def stored_keys(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        if not self.records:
            return keys
        return list(map(self.stored_key, keys))

    def keys_in(self, scope: ClearScope) -> list[bytes]:
        keys: Iterable[bytes] = self._catalog.entries
        if scope.tenants is not None:
            keys = self._catalog.keys_of(scope.tenants)
        if self.records:
            keys = map(self.table.present_key, keys)
        if scope.spaces is None:
            return list(keys)
        return [key for key in keys if key[:SPACE_BYTES] in scope.spaces]

    def tally(self) -> SpaceTally:
        """The catalog's tally, with each former space counted for its adopter."""
        tally = SpaceTally()
        stored = self._catalog.tally
        for stored_space in stored.chunks:
            space = self.table.adopters.get(stored_space, stored_space)
            tally.chunks[space] += stored.chunks[stored_space]
            tally.pages[space] += stored.pages[stored_space]
        return tally

    def __contains__(self, key: object) -> bool:
        return isinstance(key, bytes) and self.stored_key(key) in self._catalog.entries

    def __iter__(self) -> Iterator[bytes]:
        return map(self.table.present_key, self._catalog.entries)

    def __len__(self) -> int:
        return len(self._catalog.entries)

    def _is_adopted(self, former_key: bytes) -> bool:
        return self._catalog.saved_at(former_key) <= self.records[former_key[:SPACE_BYTES]].since
