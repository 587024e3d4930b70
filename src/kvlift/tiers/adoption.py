"""Which key spaces have taken over the chunks of a former space.

When a model's name changes between releases, so does the first half of its keys. The engine then offers the store its
former space. Nothing stored is renamed or rewritten: a tier that lacks a key also looks under the former one.
"""

from collections import defaultdict
from collections.abc import Mapping

from kvlift.core.keys import SPACE_BYTES


class AdoptionTable:
    """Translates between present and former keys. It is immutable, so any thread may read it."""

    def __init__(self, adopters: Mapping[bytes, bytes] | None = None) -> None:
        self.adopters = dict(adopters or {})
        """For each former space, the one space that has adopted it."""
        # Copies of one checkpoint had different names, so a space can have several former ones.
        self._former_spaces: dict[bytes, list[bytes]] = defaultdict(list)
        for former_space, space in self.adopters.items():
            self._former_spaces[space].append(former_space)

    def former_keys(self, key: bytes) -> list[bytes]:
        former_spaces = self._former_spaces.get(key[:SPACE_BYTES], ())
        return [space + key[SPACE_BYTES:] for space in former_spaces]

    def present_key(self, stored_key: bytes) -> bytes:
        space = self.adopters.get(stored_key[:SPACE_BYTES])
        if not space:
            return stored_key
        return space + stored_key[SPACE_BYTES:]
