"""The default policy. It learns when each kind of prefix comes back, and keeps each for as long as that pays.

`docs/eviction.md` explains it. Nothing here depends on what is stored, so it learns as much from a miss as from a hit.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, groupby, islice, repeat
from typing import NamedTuple

from kvlift.keys import KEY_BYTES
from kvlift.tiers.eviction.lifetimes import fit
from kvlift.tiers.eviction.order import Verdict
from kvlift.tiers.eviction.returns import AGES, Kind, Returns
from kvlift.tiers.eviction.shadow import Shadow

MEMORY = 16
"""In capacities of new chunks: how long a key is remembered, and the half-life of what was learned."""
HALF = 16
MAX_KEYS = 1 << 18
"""To remember. A larger store looks at only every second key of a prefix, or every third, and so on."""
PATIENCE = 0.5
"""In capacities of hits: how far a lead or a lag over LRU counts, and so how soon the other can take over."""
STEPS = 2
KEEP = 1
TURNS = 4

OWN, SHARED, LAST = range(3)
"""A run's role: part of one conversation; a head from which others branch; or a new last chunk, which often differs."""


class _Past(NamedTuple):
    """A run's last use."""

    time: int
    role: int
    uses: int
    due: int
    """Until when it, and so all that follows it, was to be kept."""
    turn: int
    length: int
    """Of the whole prefix."""


class _Part(NamedTuple):
    size: int
    kind: Kind
    uses: int = 0
    due: int = 0


class Learned:
    def __init__(self) -> None:
        self._stride, self._capacity = 1, 0
        self._history: dict[bytes, int] = {}
        """Each key's run, the least recently used first."""
        # Plain tuples, which the garbage collector stops tracking.
        self._pasts: dict[int, tuple[int, ...]] = {}
        self._run_ids = count()
        self._returns = Returns()
        self._lifetimes: dict[Kind, int] = {}
        self._new_chunks = 0
        self._learning = self._learn()
        self._ours, self._lru = Shadow(), Shadow()
        self._lead = 0.0

    def judge(self, prefix: Sequence[bytes], capacity: int) -> Verdict:
        # The capacity in chunks wavers with their size, and each change of stride confuses the history for a while.
        if not self._stride / 4 < (stride := MEMORY * capacity / MAX_KEYS) < self._stride * 2:
            self._stride = max(1, round(stride))
        self._capacity = max(1, capacity // self._stride)
        keys = [*dict.fromkeys(prefix[self._stride - 1 :: self._stride])]
        self._returns.tick()
        verdict = self._remember(keys, *self._split(keys))
        self._forget()
        for _ in range(STEPS):
            next(self._learning)
        if self._lead < 0 or not verdict.lifetimes:
            return verdict._replace(lifetimes=())
        *head, (last, lifetime) = [(size * self._stride, lifetime) for size, lifetime in verdict.lifetimes]
        return verdict._replace(lifetimes=[*head, (last + len(prefix) - len(keys) * self._stride, lifetime)])

    def _split(self, keys: list[bytes]) -> tuple[list[_Part], int]:
        """Note what has come back. Returns the prefix's parts, head first, and which turn of a conversation it is."""
        found: list[tuple[int, _Past | None]] = []
        deepest, seen = None, 0
        for run, members in groupby(map(self._history.pop, keys, repeat(None))):
            size = len([*members])
            if run is None:
                found.append((size, None))
                continue
            found.append((size, deepest := _Past(*self._pasts[run])))
            seen += size
            self._lead += self._end(run, size, returned=True)
        most = PATIENCE * self._capacity
        self._lead = max(-most, min(self._lead, most))
        self._new_chunks += len(keys) - seen

        # A conversation goes on if this repeats most of an earlier request, beyond the head that others have too.
        before = deepest if deepest and deepest.role != SHARED and 2 * seen > deepest.length else None
        turn = before.turn + 1 if before else 0
        own = OWN, min(turn.bit_length(), TURNS), (len(keys) - seen + 1).bit_length()
        parts: list[_Part] = []
        for size, past in found:
            if not past:
                part = _Part(size, own)
            elif before and past.time == before.time and past.role != SHARED:
                part = _Part(size, own, past.uses + 1, past.due * KEEP)
            else:
                idle = (self._returns.now - past.time).bit_length() // 2
                part = _Part(size, (SHARED, min((past.uses + 1).bit_length(), 6), idle), past.uses + 1, past.due)
            if parts and (last := parts[-1]).kind == part.kind:
                parts[-1] = _Part(last.size + size, part.kind, max(last.uses, part.uses), max(last.due, part.due))
            else:
                parts.append(part)
        if found and not found[-1][1] and (size := min(found[-1][0], _last_chunk(keys))):
            last = parts.pop()
            parts += [last._replace(size=last.size - size)] * (last.size > size) + [_Part(size, (LAST, *own[1:]))]
        return parts, turn

    def _remember(self, keys: list[bytes], parts: list[_Part], turn: int) -> Verdict:
        now, oldest = self._returns.now, self._lru.next_victim
        usual = now - self._pasts[oldest][0] + 1 if oldest is not None else 1
        runs, sizes, lifetimes = [*islice(self._run_ids, len(parts))], [part.size for part in parts], []
        due, end = now + 1, len(keys)
        # From the tail, since a chunk must outlast all that follow it: in this prefix, and in earlier ones.
        for run, (size, kind, uses, promised) in zip(reversed(runs), reversed(parts), strict=True):
            lifetime = self._lifetimes.get(kind, usual)
            if kind[0] == LAST:
                lifetime = min(lifetime, self._lifetimes.get((OWN, *kind[1:]), usual))
            due = max(due, promised, now + lifetime)
            lifetimes.append(AGES[min(bisect_left(AGES, due - now), len(AGES) - 1)])
            self._history.update(zip(reversed(keys[end - size : end]), repeat(run)))
            self._pasts[run] = now, kind[0], uses, due, turn, len(keys)
            self._returns.start(run, kind, size)
            end -= size
        lifetimes = lifetimes[::-1] if self._lifetimes else []
        self._lru.add(runs, sizes, Verdict(now), self._capacity)
        self._ours.add(runs, sizes, Verdict(now, usual, [(1, own) for own in lifetimes]), self._capacity)
        return Verdict(now, usual, [*zip(sizes, lifetimes, strict=False)])

    def _forget(self) -> None:
        # In batches, since finding a dict's first key means passing all that were removed before it.
        most = min(MEMORY * self._capacity, MAX_KEYS)
        if (excess := len(self._history) - most) > 0:
            oldest = [*islice(self._history, excess + most // 256)]
            for run, size in Counter(map(self._history.pop, oldest)).items():
                self._end(run, size, returned=False)

    def _end(self, run: int, size: int, returned: bool) -> int:
        """Returns how many more of these chunks our order would have had than LRU."""
        self._returns.end(run, size, returned)
        if run not in self._returns.waiting:
            del self._pasts[run]
        return self._ours.take(run, size) - self._lru.take(run, size)

    def _learn(self) -> Iterator[None]:
        requests, then = 0.0, 0
        while True:
            now, evidence = self._returns.now, {}
            fade, self._new_chunks = 0.5 ** (self._new_chunks / (HALF * self._capacity)), 0
            requests, then = requests + now - then, now
            bands = min(bisect_right(AGES, now), len(AGES) - 1)
            for number, kind in enumerate(self._returns.kinds):
                evidence[kind] = self._returns.read(kind, bands, fade)
                if number % 4 == 3:
                    yield
            self._lifetimes = yield from fit(evidence, requests, self._capacity)
            requests *= fade
            yield


def _last_chunk(keys: list[bytes]) -> int:
    """How many keys at the end are the groups and shards of one chunk."""
    digest = keys[-1][KEY_BYTES // 2 :]
    return next((size for size, key in enumerate(reversed(keys)) if not key.endswith(digest)), len(keys))
