"""The keys of one prefix."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

from kvlift.core.groups import GroupShard, ceil_div


class PrefixKeys:
    """One key for each chunk and shard, in the order that the store expects: chunk by chunk, head first.

    A key's *position* is its index in that order: `chunk * len(shards) + shard`. A lookup's flags have the same order.
    Digests are computed only when asked for, so that a load's head can be on its way while its tail is hashed.
    """

    def __init__(self, shards: Sequence[GroupShard], digests: Iterable[bytes]) -> None:
        """`digests` yields the prefix hash at the end of each chunk."""
        self.shards = shards
        self.chunk_tokens = shards[0].spec.chunk_tokens
        self.has_windows = any(shard.spec.lookback_tokens is not None for shard in shards)
        """Whether some group needs only the end of a hit: a sliding window or a recurrent state."""
        self._next_digests = iter(digests)
        self._digests: list[bytes] = []
        self._keys: list[bytes] = []

    @property
    def lookback_chunks(self) -> list[int]:
        """For each shard: how many chunks before a hit's end it needs, or 0 if it needs them all."""
        return [ceil_div(shard.spec.lookback_tokens or 0, self.chunk_tokens) for shard in self.shards]

    def digests(self, stop_chunk: int, start_chunk: int = 0) -> list[bytes]:
        num_missing = stop_chunk - len(self._digests)
        if num_missing > 0:
            self._digests += islice(self._next_digests, num_missing)
        return self._digests[start_chunk:stop_chunk]

    def keys(self, stop_chunk: int, start_chunk: int = 0) -> list[bytes]:
        self._make_keys(stop_chunk)
        return self._keys[start_chunk * len(self.shards) : stop_chunk * len(self.shards)]

    def keys_at(self, positions: Sequence[int]) -> list[bytes]:
        """The positions must be ascending."""
        if not positions:
            return []
        self._make_keys(positions[-1] // len(self.shards) + 1)
        if isinstance(positions, range):
            return self._keys[positions.start : positions.stop : positions.step]
        return [self._keys[position] for position in positions]

    def needed_positions(self, hit_chunks: int, start_chunk: int = 0, stop_chunk: int | None = None) -> Sequence[int]:
        """The ascending positions of what a hit of `hit_chunks` needs, from `start_chunk` up to `stop_chunk`."""
        num_shards = len(self.shards)
        stop = num_shards * (hit_chunks if stop_chunk is None else stop_chunk)
        if not self.has_windows:
            return range(start_chunk * num_shards, stop)
        positions_by_shard = []
        for index, shard in enumerate(self.shards):
            first_chunk = max(start_chunk, shard.spec.needed_chunks(hit_chunks).start)
            positions_by_shard.append(range(first_chunk * num_shards + index, stop, num_shards))
        return sorted(chain(*positions_by_shard))

    def needed_keys(self, hit_chunks: int, start_chunk: int = 0) -> list[bytes]:
        return self.keys_at(self.needed_positions(hit_chunks, start_chunk))

    def _make_keys(self, stop_chunk: int) -> None:
        start_chunk = len(self._keys) // len(self.shards)
        if start_chunk < stop_chunk:
            spaces = [shard.space for shard in self.shards]
            self._keys += [space + digest for digest in self.digests(stop_chunk, start_chunk) for space in spaces]
