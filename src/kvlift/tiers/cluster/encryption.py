"""What encryption needs in a pool: a buffer from which ciphertext is sent, and a warning to hosts of another key."""

import logging
import os
import weakref
from bisect import insort

from kvlift.host.mapping import map_shared
from kvlift.tiers.cluster.messages import Span
from kvlift.tiers.cluster.process import MooncakeProcess
from kvlift.tiers.encryption import NO_KEY_ID
from kvlift.units import MIB, format_size

MAX_BUFFER_BYTES = 256 * MIB

log = logging.getLogger("kvlift")


class CiphertextBuffer:
    """Memory that Mooncake's client maps too. Engines read the arena, so a chunk can't be encrypted in place.

    Only the store's thread may allocate and free.
    """

    def __init__(self, arena_size: int) -> None:
        size = min(arena_size, MAX_BUFFER_BYTES)
        self.descriptor = os.memfd_create("kvlift-ciphertext")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)
        self._memory = map_shared(self.descriptor, size)
        self._used_spans: list[Span] = []
        """In order. There is one for each write under way, so they are few."""
        self._has_warned_of_size = False

    def allocate(self, size: int) -> Span | None:
        """The lowest room that fits, so that no more pages are touched than need be. None if there is none for now."""
        if size > len(self._memory) and not self._has_warned_of_size:
            self._has_warned_of_size = True
            log.warning("kvlift can't encrypt a chunk of %s for the pool: lower chunk_tokens", format_size(size))
        offset = 0
        for used_offset, used_size in (*self._used_spans, (len(self._memory), 0)):
            if offset + size <= used_offset:
                insort(self._used_spans, (offset, size))
                return offset, size
            offset = used_offset + used_size
        return None

    def free(self, span: Span) -> None:
        self._used_spans.remove(span)

    def view_of(self, span: Span) -> memoryview:
        offset, size = span
        return self._memory[offset : offset + size]


class PoolKeyCheck:
    """The first host that writes encrypted chunks leaves its key's id in a pinned object, for others to compare."""

    def __init__(self, name: str, key_id: bytes) -> None:
        self.has_written = False
        self._name = name
        self._key_id = key_id
        self._has_compared = False
        self._has_warned = False

    def run(self, client: MooncakeProcess) -> None:
        """This waits for the pool. The object is lost with its owner, so it is put again."""
        if self._has_warned:
            return
        reply = client.submit("exist", [self._name]).result()
        if reply.error:
            return
        if any(reply.numbers):
            is_due = not self._has_compared
        else:
            self._has_compared = False
            is_due = self.has_written and self._key_id != NO_KEY_ID
        if is_due:
            # A claim of an object that exists only reads it.
            self._compare(client.submit("claim", [self._name, self._key_id.hex()]).result().text)

    def forget_pools_key(self, client: MooncakeProcess) -> None:
        """Call after everything has been cleared, so that the pool takes the key of whoever writes next."""
        self.has_written = False
        self._has_warned = False
        client.submit("erase", [self._name]).result()

    def _compare(self, pools_key_id: str) -> None:
        self._has_compared = bool(pools_key_id)
        if not pools_key_id or pools_key_id == self._key_id.hex() or self._has_warned:
            return
        self._has_warned = True
        difference = "this host has no key" if self._key_id == NO_KEY_ID else "this host has another key"
        log.warning(
            "kvlift: encryption_key_file: the pool holds encrypted chunks and %s, so it misses them: "
            "give all hosts one key, or run `kvlift clear` after changing it",
            difference,
        )
