"""Which key spaces have taken over the chunks of a former space.

When a model's name changes between releases, so does the first half of its keys. The engine then offers the store its
former space. Nothing stored is renamed or rewritten: a tier that lacks a key also looks under the former one.
"""

from collections import defaultdict
from collections.abc import Mapping

from kvlift.core.keys import SPACE_BYTES


class Adoptions:
    """Immutable, so any thread may read it."""

    def __init__(self, takers: Mapping[bytes, bytes] | None = None) -> None:
        self.takers = dict(takers or {})
        """For each former space, the one space that has adopted it."""
        # Copies of one checkpoint had different names, so a space can have several former ones.
        self._former_spaces: dict[bytes, list[bytes]] = defaultdict(list)
        for former_space, space in self.takers.items():
            self._former_spaces[space].append(former_space)

    def former_keys(self, key: bytes) -> list[bytes]:
        return [space + key[SPACE_BYTES:] for space in self._former_spaces.get(key[:SPACE_BYTES], ())]

    def present_key(self, stored_key: bytes) -> bytes:
        space = self.takers.get(stored_key[:SPACE_BYTES])
        return space + stored_key[SPACE_BYTES:] if space else stored_key
