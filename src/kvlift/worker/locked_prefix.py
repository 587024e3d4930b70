"""Chunks that are ready to be copied: in host memory, leased, and with their headers checked."""

import logging
import time
from bisect import bisect_right
from collections.abc import Sequence
from typing import Self

from kvlift.client.blocking import POLL_SECONDS
from kvlift.client.lease import LeasedChunks
from kvlift.core.context import RequestContext
from kvlift.core.match import MatchResult, match_prefix, valid_hit_lengths
from kvlift.core.places import Place
from kvlift.core.prefix import PrefixKeys
from kvlift.core.tiers import IN_HOST
from kvlift.metrics import MetricsRecorder
from kvlift.transfer.chunk import ChunkFormat, StoredChunk
from kvlift.worker.session import StoreSession

MAX_FETCH_KEYS = 1024

log = logging.getLogger("kvlift")


class LockedPrefix:
    """Holds chunks of one prefix until `close`. It keeps the arena mapped too, so they load even if the store dies.

    Chunks are known by their keys' positions in the prefix. For one thread at a time.
    """

    def __init__(
        self,
        session: StoreSession,
        metrics: MetricsRecorder,
        prefix: PrefixKeys,
        formats: Sequence[ChunkFormat],
        context: RequestContext,
        spin: bool = True,
    ) -> None:
        """`formats` are those of the prefix's shards. Raises `StoreDown` if there is no store."""
        self.prefix = prefix
        self.chunks: dict[int, StoredChunk] = {}
        self.prefetched: dict[int, int] = {}
        """For each chunk that came from a lower tier, that tier's flag."""
        self.num_used: int | None = None
        """Set it if only so many of the leading chunks are copied, and another lease will load the rest."""
        self._session = session
        self._metrics = metrics
        self._formats = formats
        self._context = context
        self._is_open = True
        self._store = session.hold()
        self._lease = self._store.client.lease(context, spin)

    @property
    def has_lower_tiers(self) -> bool:
        return bool(self._store.client.lower_tiers)

    def lock(self, positions: Sequence[int]) -> int:
        """Lock those of these chunks that are in host memory. Return how many of the leading ones are."""
        keys = self.prefix.keys_at(positions)
        return self._add(positions, keys, self._lease.add(keys))

    def fetch(self, positions: Sequence[int]) -> int | None:
        """Lock the leading chunks that are in host memory, and have the store prefetch the next from lower tiers.

        Return how many were locked, which may be 0 for now. None means that the first chunk will never come.
        """
        keys = self.prefix.keys_at(positions)
        leased = self._lease.fetch(keys)
        num_locked = self._add(positions, keys, leased)
        first_is_refused = leased.places and not num_locked
        return None if leased.gone or first_is_refused else num_locked

    def fetch_longest_hit(self, num_chunks: int, deadline: float, num_ranks: int) -> int:
        """Lock as long a hit as the lower tiers deliver by the deadline. Return the length that they have.

        So many ranks do this for one request, and may fill half of the arena between them.
        """
        keys = self.prefix.keys(num_chunks)
        tier_flags = self._store.client.lookup(keys, self._context, lookback_chunks=self.prefix.lookback_chunks)
        lengths = valid_hit_lengths(self.prefix, tier_flags)
        num_fitting = bisect_right(lengths, len(self._store.arena) // (2 * num_ranks), key=self._max_bytes)
        needed = self.prefix.needed_positions(lengths[num_fitting - 1]) if num_fitting else ()
        missing = [position for position in needed if position not in self.chunks]
        while missing:
            num_locked = self.fetch(missing[:MAX_FETCH_KEYS])
            if num_locked is None or time.monotonic() > deadline:
                break
            if not num_locked:
                time.sleep(POLL_SECONDS)
            del missing[:num_locked]
        return max(lengths, default=0)

    def match(self, num_chunks: int) -> MatchResult:
        """The longest hit that the locked chunks make, among the prefix's first `num_chunks`."""
        tier_flags = bytearray(num_chunks * len(self.prefix.shards))
        for position in self.chunks:
            tier_flags[position] = self.prefetched.get(position, IN_HOST)
        return match_prefix(self.prefix, tier_flags)

    def close(self, loaded: bool = False) -> None:
        """Say whether the chunks were `loaded`. No copy may be under way. Calling it again does nothing."""
        if self._is_open:
            self._is_open = False
            self._lease.release(loaded, self.num_used)
            self._session.release(self._store)
            # A dead store's arena stays in memory for as long as any view of it does.
            del self._store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, positions: Sequence[int], keys: Sequence[bytes], leased: LeasedChunks) -> int:
        """Check the header of each chunk that was leased. Return how many of the leading ones are good."""
        num_leading = len(leased.places)
        num_shards = len(self._formats)
        arena = self._store.arena
        for index, place in enumerate(leased.places):
            position = positions[index]
            format = self._formats[position % num_shards]
            chunk = format.inspect(arena, place, keys[index]) if place else None
            if chunk:
                self.chunks[position] = chunk
                continue
            num_leading = min(num_leading, index)
            if place:
                self._refuse(format, place, keys[index])
        for index, tier_flag in leased.prefetched.items():
            self.prefetched[positions[index]] = tier_flag
        return num_leading

    def _refuse(self, format: ChunkFormat, place: Place, key: bytes) -> None:
        """Count a chunk that can't be loaded, and have it deleted from all tiers if it is damaged."""
        self._metrics.record("errors", 1)
        if format.has_unknown_codec(self._store.arena, place, key):
            # Hosts that run the later release may share the tier that it came from.
            log.warning("kvlift could not load a prefix whole: a later release has packed a chunk; upgrade kvlift")
            return
        self._store.client.discard(key)
        log.warning("kvlift could not load a prefix whole: a stored chunk's header is damaged")

    def _max_bytes(self, hit_chunks: int) -> int:
        return sum(shard.max_chunk_bytes * len(shard.spec.needed_chunks(hit_chunks)) for shard in self.prefix.shards)
