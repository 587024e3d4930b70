"""Finding how much of a prefix a bucket has, in a few round trips.

Full attention is saved from the head on, so its end is found by a search that asks about several chunks at once, and
takes those between two stored ones to be stored too. A load that meets a hole ends there, and later searches ask about
that chunk first. Windows and states are needed only at the hit's end, so they are asked about there.
"""

from collections.abc import Callable, Collection, Container, Sequence
from typing import NamedTuple

from kvlift.tiers.tier import LookupQuery

PROBES_PER_ROUND = 16
"""Three such rounds find the end among 4,912 chunks."""
CHUNKS_PER_STEP_BACK = 32
MAX_STEPS_BACK = 4
"""So a window or a state is found up to 128 chunks before the end of full attention."""

Probe = Callable[[Collection[int]], Container[int]]
"""Asks about these positions at once, and returns those that are stored. Raises `TimeoutError` when time is up."""


class SearchResult(NamedTuple):
    """Positions among the query's keys."""

    stored: list[int]
    absent: list[int]
    """Also those beyond a hole, which no hit can use."""


class PrefixSearch:
    def __init__(self, query: LookupQuery, holes: Container[bytes], probe: Probe) -> None:
        self.result = SearchResult([], [])
        """It is right at any time, so it can be used when `run` has run out of time."""
        self._query = query
        self._holes = holes
        self._probe = probe
        self._num_shards = len(query.lookback_chunks)

    def run(self) -> None:
        full_attention = []
        windows = []
        for position in self._query.missing_positions:
            if self._lookback_of(position):
                windows.append(position)
            else:
                full_attention.append(position)
        hit_chunks = len(self._query.keys) // self._num_shards
        num_stored = self._search_full_attention(full_attention)
        if num_stored < len(full_attention):
            hit_chunks = full_attention[num_stored] // self._num_shards
        for _ in range(MAX_STEPS_BACK):
            if self._has_windows(windows, hit_chunks):
                return
            hit_chunks = self._step_back(windows, hit_chunks)
        self._has_windows(windows, hit_chunks)

    def _search_full_attention(self, positions: Sequence[int]) -> int:
        """Return how many of the leading ones are stored."""
        low = 0
        high = len(positions)
        # Most lookups end with the first round: the bucket has nothing more, or it has all.
        first_chunk = range(min(self._num_shards, high, PROBES_PER_ROUND))
        holes = [index for index, position in enumerate(positions) if self._query.keys[position] in self._holes]
        indices = {*first_chunk, *holes[:PROBES_PER_ROUND], high - 1}
        while low < high:
            found = self._probe([positions[index] for index in indices])
            for index in sorted(indices):
                if positions[index] not in found:
                    self.result.absent.extend(positions[index:high])
                    high = index
                    break
                self.result.stored.extend(positions[low : index + 1])
                low = index + 1
            steps = range(1, PROBES_PER_ROUND + 1)
            indices = {low + (high - low) * step // (PROBES_PER_ROUND + 1) for step in steps}
        return low

    def _has_windows(self, positions: Sequence[int], hit_chunks: int) -> bool:
        """Whether the bucket has what this host lacks of a hit's windows. It is asked about both ends of each."""
        needed_by_shard: dict[int, list[int]] = {}
        for position in positions:
            if hit_chunks - self._lookback_of(position) <= position // self._num_shards < hit_chunks:
                needed_by_shard.setdefault(position % self._num_shards, []).append(position)
        asked = set()
        for needed in needed_by_shard.values():
            holes = [position for position in needed if self._query.keys[position] in self._holes]
            asked.update([needed[0], needed[-1], *holes[:1]])
        if not asked:
            return True
        found = self._probe(asked)
        absent = [position for position in asked if position not in found]
        self.result.absent.extend(absent)
        if absent:
            return False
        for needed in needed_by_shard.values():
            self.result.stored.extend(needed)
        return True

    def _step_back(self, positions: Sequence[int], hit_chunks: int) -> int:
        """The next shorter hit that may have its windows, going by one shard of each earlier chunk."""
        chunks = range(max(0, hit_chunks - 1 - CHUNKS_PER_STEP_BACK), hit_chunks - 1)
        position_by_chunk = {position // self._num_shards: position for position in positions}
        asked = []
        for chunk in reversed(chunks):
            if chunk not in position_by_chunk:
                break
            asked.append(position_by_chunk[chunk])
        found = self._probe(asked) if asked else ()
        for chunk in reversed(chunks):
            if chunk not in position_by_chunk or position_by_chunk[chunk] in found:
                return chunk + 1
        return chunks.start

    def _lookback_of(self, position: int) -> int:
        return self._query.lookback_chunks[position % self._num_shards]
