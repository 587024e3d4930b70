"""TTLs for the sliding windows and recurrent states of hybrid models. Here both are called windows.

A hit needs all of a prefix's full attention, but of a window only the chunks just before the hit's end. So the policy
is given only the keys of full attention. A window's chunk gets the TTL of the full attention beside it, without which
it is useless. That TTL is then halved a few times where hits seldom end, such as in the middle of a long prompt.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import compress, repeat
from math import log2
from typing import NamedTuple

from kvlift.core.groups import ceil_div
from kvlift.core.keys import MAX_KEYS, SPACE_BYTES
from kvlift.eviction.order import MAX_HALVINGS, PrefixTTLs
from kvlift.eviction.reuse_classes import Overlap, num_keys_in_last_chunk
from kvlift.eviction.reuse_tracker import round_up_to_bucket

MAX_WINDOW_SPACES = 4096
HALF_LIFE_USES = 2048
"""After so many uses, all that has been counted weighs half as much."""
PRIOR_HITS = 1.0
"""Each class of place starts with this many hits of the usual length, so that no window is given up on little data."""

SAME_END = -1
"""The class of the place where a request's own hit has ended.

Any other place's class is its distance in chunks from the prefix's end, on a scale of doublings.
"""


class HybridPrefix(NamedTuple):
    full_keys: list[bytes]
    """Those of full attention, chunk by chunk."""
    keys_per_chunk: int
    lookbacks: dict[bytes, int]
    """By the space of each window: how many of its chunks a hit needs."""


class WindowSpaces:
    """Tells windows from full attention: an engine names a window only at the end of a prefix."""

    def __init__(self) -> None:
        self.lookbacks: dict[bytes, int] = {}
        """They are remembered, since a window that is longer than the prefix looks like full attention."""

    def split(self, prefix: Sequence[bytes]) -> HybridPrefix | None:
        """Return None unless the prefix has both full attention and windows."""
        last_chunk = prefix[-num_keys_in_last_chunk(prefix) :]
        if len(last_chunk) == 1:
            return None
        spaces = [key[:SPACE_BYTES] for key in last_chunk]
        first_digest = prefix[0][SPACE_BYTES:]
        head = set(prefix[: len(spaces)])
        if not self.lookbacks.keys() & spaces and all(space + first_digest in head for space in spaces):
            return None

        if len(self.lookbacks) >= MAX_WINDOW_SPACES:
            self.lookbacks.clear()
        space_of_each_key = [key[:SPACE_BYTES] for key in prefix]
        keys_by_space = Counter(space_of_each_key)
        for space in spaces:
            if space + first_digest not in head:
                self.lookbacks[space] = keys_by_space[space]
            elif keys_by_space[space] > self.lookbacks.get(space, 0):
                self.lookbacks.pop(space, None)
        lookbacks = {space: self.lookbacks[space] for space in spaces if space in self.lookbacks}
        full_spaces = set(spaces) - lookbacks.keys()
        if not lookbacks or not full_spaces:
            return None
        full_keys = list(compress(prefix, map(full_spaces.__contains__, space_of_each_key)))
        # The windows' keys will be made for every chunk, so they need the bound that named keys have.
        if len(lookbacks) * (len(full_keys) // len(full_spaces)) > MAX_KEYS:
            return None
        return HybridPrefix(full_keys, len(full_spaces), lookbacks)


class WindowPolicy:
    """Learns where hits end. TTLs are cut by as much as a class of place has fewer hits for each key than average."""

    def __init__(self, stored_keys: Container[bytes]) -> None:
        self._stored_keys = stored_keys
        self._num_uses = 0.0
        self._full_keys = 0.0
        self._all_hit_keys = 0.0
        self._hit_keys: defaultdict[int, float] = defaultdict(float)
        """By class: the length of the hits that may have ended at such a place, with room for everything."""
        self._window_keys: defaultdict[int, float] = defaultdict(float)
        """By class: the keys that were stored for hits that end there."""

    def add_windows(
        self, prefix: HybridPrefix, full_ttls: PrefixTTLs, overlap: Overlap
    ) -> tuple[list[bytes], PrefixTTLs]:
        """Extend the TTLs of a prefix's full attention to its windows. Return all the keys, and their TTLs."""
        digests = [key[SPACE_BYTES:] for key in prefix.full_keys[:: prefix.keys_per_chunk]]
        places = list(_places(len(digests), overlap, prefix.keys_per_chunk))
        shared_ends = [_chunk_ends(end, overlap.error, prefix.keys_per_chunk) for end in overlap.shared_ends]
        window_keys = {space: [space + digest for digest in digests] for space in prefix.lookbacks}
        self._count_hit(prefix, overlap)
        for space, lookback in prefix.lookbacks.items():
            self._count_stored(window_keys[space], lookback, places)

        rated_ends = [(self._halvings(place_class), ends) for place_class, ends in places]
        rated_ends += zip(repeat(0), shared_ends)
        # A chunk that several hits need is rated by the best of them, so that one comes last.
        rated_ends.sort(key=lambda rated: rated[0], reverse=True)
        halvings_by_space = {}
        for space, lookback in prefix.lookbacks.items():
            halvings = [MAX_HALVINGS] * len(digests)
            for num_halvings, ends in rated_ends:
                first_chunk = max(0, ends.start - lookback)
                stop_chunk = min(ends[-1], len(digests))
                halvings[first_chunk:stop_chunk] = repeat(num_halvings, stop_chunk - first_chunk)
            halvings_by_space[space] = halvings

        keys_per_chunk = prefix.keys_per_chunk
        key_ttls = _ttl_of_each_key(full_ttls, len(prefix.full_keys))
        runs: defaultdict[tuple[int, int], list[bytes]] = defaultdict(list)
        for chunk, ttl in enumerate(key_ttls[::keys_per_chunk]):
            runs[ttl, 0] += prefix.full_keys[chunk * keys_per_chunk : (chunk + 1) * keys_per_chunk]
            for space, halvings in halvings_by_space.items():
                runs[ttl, halvings[chunk]].append(window_keys[space][chunk])
        keys = [key for run in runs.values() for key in run]
        ttls = [(len(run), ttl) for (ttl, _), run in runs.items()]
        return keys, full_ttls._replace(ttls=ttls, halvings=[num_halvings for _, num_halvings in runs])

    def _count_hit(self, prefix: HybridPrefix, overlap: Overlap) -> None:
        self._num_uses += 1
        self._full_keys += len(prefix.full_keys)
        if overlap.keys_left_behind is not None:
            self._all_hit_keys += overlap.num_keys
            for place_class in _classes_of_hit(overlap, overlap.keys_left_behind, prefix.keys_per_chunk):
                self._hit_keys[place_class] += overlap.num_keys
        if self._num_uses < 2 * HALF_LIFE_USES:
            return
        self._num_uses /= 2
        self._full_keys /= 2
        self._all_hit_keys /= 2
        for counts in (self._hit_keys, self._window_keys):
            for place_class in counts:
                counts[place_class] /= 2

    def _count_stored(self, keys: list[bytes], lookback: int, places: Sequence[tuple[int, range]]) -> None:
        for place_class, ends in places:
            first_chunk = max(0, ends.start - lookback)
            stop_chunk = ends[-1]
            if place_class > 0:
                # The later chunks have been counted for the places that are nearer to the prefix's end.
                stop_chunk = max(0, stop_chunk - lookback + 1)
            self._window_keys[place_class] += sum(map(self._stored_keys.__contains__, keys[first_chunk:stop_chunk]))

    def _halvings(self, place_class: int) -> int:
        prior_keys = PRIOR_HITS * self._full_keys / self._num_uses
        mean_hit_density = self._all_hit_keys / (self._full_keys + sum(self._window_keys.values()))
        expected_hit_keys = mean_hit_density * self._window_keys[place_class]
        shortfall = (expected_hit_keys + prior_keys) / (self._hit_keys[place_class] + prior_keys)
        return max(0, min(int(log2(shortfall)), MAX_HALVINGS))


def _places(num_chunks: int, overlap: Overlap, keys_per_chunk: int) -> Iterator[tuple[int, range]]:
    """Yield each class of place, with the lengths in chunks of the later hits on this prefix that are in that class."""
    yield 0, range(num_chunks, num_chunks + 1)
    for place_class in range(1, (num_chunks - 1).bit_length() + 1):
        least_distance = 1 << (place_class - 1)
        shortest = max(1, num_chunks - 2 * least_distance + 1)
        yield place_class, range(shortest, num_chunks - least_distance + 1)
    if overlap.num_keys:
        yield SAME_END, _chunk_ends(overlap.num_keys, overlap.error, keys_per_chunk)


def _classes_of_hit(overlap: Overlap, keys_left_behind: int, keys_per_chunk: int) -> list[int]:
    """The class of the place where a hit has ended. Where keys are sampled, all those that it may be."""
    if overlap.has_same_end and not overlap.error:
        return [SAME_END]
    least_distance = max(0, keys_left_behind - overlap.error) // keys_per_chunk
    greatest_distance = ceil_div(keys_left_behind + overlap.error, keys_per_chunk)
    place_classes = list(range(least_distance.bit_length(), greatest_distance.bit_length() + 1))
    if overlap.has_same_end:
        place_classes.append(SAME_END)
    return place_classes


def _chunk_ends(num_keys: int, error: int, keys_per_chunk: int) -> range:
    """The lengths in chunks that a prefix of so many keys, or of up to `error` more, may have."""
    return range(num_keys // keys_per_chunk, (num_keys + error) // keys_per_chunk + 1)


def _ttl_of_each_key(prefix_ttls: PrefixTTLs, num_keys: int) -> list[int]:
    if not prefix_ttls.ttls:
        return [round_up_to_bucket(prefix_ttls.default_ttl)] * num_keys
    key_ttls: list[int] = []
    for run_length, ttl in prefix_ttls.ttls:
        key_ttls += repeat(ttl, run_length)
    return key_ttls
