"""The default policy. It learns when each kind of prefix comes back, and keeps each for as long as that pays.

`docs/eviction.md` explains it. Nothing here depends on what is stored, so it learns as much from a miss as from a hit.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, groupby, islice, repeat

from kvlift.eviction.kinds import LAST, OWN, Kind, Part, Past, last_chunk, split
from kvlift.eviction.lifetimes import fit
from kvlift.eviction.order import Verdict
from kvlift.eviction.returns import AGES, Returns
from kvlift.eviction.shadow import Shadow

MEMORY = 16
"""In capacities of new chunks: how long a key is remembered, and the half-life of what was learned."""
MAX_KEYS = 1 << 18
"""To remember. A larger store looks at only every second key of a prefix, or every third, and so on."""
PATIENCE = 0.25
"""In capacities of hits: the most that a lead or a lag over LRU counts, and so how soon the other takes over."""
STEPS = 2
"""Of learning, for each request."""


class Learned:
    def __init__(self) -> None:
        self._stride = self._capacity = 1
        self._history: dict[bytes, int] = {}
        """Each key's run, the least recently used first."""
        self._pasts: dict[int, tuple[int, ...]] = {}
        """Each run's `Past`, as a plain tuple, which the garbage collector stops tracking."""
        self._run_ids = count()
        self._returns = Returns()
        self._lifetimes: dict[Kind, int] = {}
        self._new_keys = 0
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
        verdict = self._remember(keys, *split(self._recall(keys), max(1, last_chunk(keys)), self._returns.now))
        self._forget()
        for _ in range(STEPS):
            next(self._learning)
        if not verdict.lifetimes or len(keys) == len(prefix):
            return verdict
        *head, (last, lifetime) = [(size * self._stride, lifetime) for size, lifetime in verdict.lifetimes]
        return verdict._replace(lifetimes=[*head, (last + len(prefix) - len(keys) * self._stride, lifetime)])

    def _recall(self, keys: list[bytes]) -> list[tuple[int, Past | None]]:
        """Take these out of the history, and note those that have come back."""
        found = []
        for run, members in groupby(map(self._history.pop, keys, repeat(None))):
            found.append((size := len([*members]), None if run is None else Past(*self._pasts[run])))
            if run is None:
                self._new_keys += size
            else:
                self._lead += self._end(run, size, returned=True)
        self._lead = max(-PATIENCE * self._capacity, min(self._lead, PATIENCE * self._capacity))
        return found

    def _remember(self, keys: list[bytes], parts: list[Part], turn: int) -> Verdict:
        now, oldest = self._returns.now, self._lru.next_victim
        usual = 1 if oldest is None else now - self._pasts[oldest][0] + 1
        runs, sizes, lifetimes = [*islice(self._run_ids, len(parts))], [part.size for part in parts], []
        due, end = now + 1, len(keys)
        # From the tail, since a chunk must outlast all that follow it: in this prefix, and in earlier ones.
        for run, (size, kind, uses, promised) in zip(reversed(runs), reversed(parts), strict=True):
            lifetime = self._lifetimes.get(kind, usual)
            if kind[0] == LAST:
                lifetime = min(lifetime, self._lifetimes.get((OWN, *kind[1:]), usual))
            due = max(due, promised, now + lifetime)
            # Few different lifetimes make for few queues in an `Order`.
            lifetimes.append(AGES[min(bisect_left(AGES, due - now), len(AGES) - 1)])
            self._history.update(zip(reversed(keys[end - size : end]), repeat(run)))
            self._pasts[run] = now, kind[0], uses, due, turn, len(keys)
            self._returns.start(run, kind, size)
            end -= size
        lifetimes = lifetimes[::-1] if self._lifetimes else []
        self._lru.add(runs, sizes, Verdict(now), self._capacity)
        self._ours.add(runs, sizes, Verdict(now, usual, [(1, own) for own in lifetimes]), self._capacity)
        return Verdict(now, usual, [*zip(sizes, lifetimes, strict=False)], trusted=self._lead > 0)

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
            fade, self._new_keys = 0.5 ** (self._new_keys / (MEMORY * self._capacity)), 0
            requests, then = requests + now - then, now
            bands = min(bisect_right(AGES, now), len(AGES) - 1)
            for number, kind in enumerate(self._returns.kinds, 1):
                evidence[kind] = self._returns.read(kind, bands, fade)
                if not number % 4:
                    yield
            self._lifetimes = yield from fit(evidence, requests, self._capacity)
            requests *= fade
            yield
