"""Asking the directory about a request, and remembering the answer for as long as it is likely to hold."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import inf
from operator import and_, or_

from kvlift.metrics import Recorder
from kvlift.planner.hits import longest_hit
from kvlift.planner.lanes import Lane
from kvlift.planner.ports import Directory
from kvlift.planner.request import Lookup, Request
from kvlift.store.protocol import BELOW

FRESH_SECONDS = 1.0
_ANYWHERE, _BELOW = bytes(map(bool, range(256))), bytes(flag == BELOW for flag in range(256))


class Lookups:
    def __init__(
        self,
        lanes: Sequence[Lane],
        spaces: Sequence[Sequence[bytes]],
        directory: Directory,
        metrics: Recorder,
        clock: Callable[[], float],
    ) -> None:
        self._rules, self._spaces = [lane.rule for lane in lanes], spaces
        self._all_spaces = [space for own in spaces for space in own]
        self._directory, self._metrics, self._clock = directory, metrics, clock

    def start(self, request: Request, chunks: int) -> Lookup:
        keys = [space + digest for digest in request.digests(chunks)[:chunks] for space in self._all_spaces]
        self._metrics.record("lookups", 1)
        request.lookup = Lookup(self._directory.ask(keys), chunks, self._clock())
        return request.lookup

    def hit(self, request: Request, first: int, chunks: int) -> int | None:
        """The longest hit of at most `chunks`, if the engine has all before chunk `first`. None to ask later."""
        lookup = request.lookup
        self.collect(request)
        if not lookup or lookup.chunks < chunks or (lookup.stored and self._clock() > lookup.asked + FRESH_SECONDS):
            lookup = self.start(request, chunks)
            self.collect(request)
        if not lookup.stored:
            # However long the next step takes, this answer will have to do for it.
            lookup.asked = inf
            return None
        hit = longest_hit(self._rules, [b"\1" * first + flags[first:chunks] for flags in lookup.stored])
        if request.failures:
            request.why_missed = "load_failed"
        elif not lookup.present:
            request.why_missed = "store_down"
        else:
            request.why_missed = "incomplete" if hit < chunks and lookup.present[hit] else "absent"
        if hit > first and not lookup.promised:
            self._directory.promise(self._keys(request, first, hit))
            lookup.promised = True
        return hit

    def collect(self, request: Request) -> None:
        """Take in the answer, if one has come."""
        if (
            not (lookup := request.lookup)
            or lookup.stored
            or (flags := self._directory.answer(lookup.question)) is None
        ):
            return
        step, lookup.asked = len(self._all_spaces), min(lookup.asked, self._clock())
        lookup.stored = self._by_lane(flags.translate(_ANYWHERE), and_, lookup.chunks)
        lookup.below = self._by_lane(flags.translate(_BELOW), or_, lookup.chunks)
        lookup.present = reduce(or_, (int.from_bytes(flags[n::step]) for n in range(step))).to_bytes(len(flags) // step)
        for sent, stored in zip(request.sent, lookup.stored, strict=True):
            sent[: lookup.chunks] = stored

    def by_tier(self, request: Request, end: int) -> dict[str, int]:
        """Who will serve the tokens up to `end`. A chunk counts for the disk if any part of it is there alone."""
        size, below = self._rules[0].chunk_tokens, set()
        for rule, flags in zip(self._rules, request.lookup.below if request.lookup else (), strict=False):
            if 1 in flags:
                below |= {n for n in rule.needed(-(-end // size)) if flags[n] and (n + 1) * size > request.local}
        disk = sum(min(end, (n + 1) * size) - max(request.local, n * size) for n in below)
        return {tier: n for tier, n in (("host", end - request.local - disk), ("disk", disk)) if n}

    def touch(self, request: Request, hit: int) -> None:
        """Tell the store of one use of what a hit needs. It then evicts the tail first, and the rest before that."""
        if hit:
            self._directory.touch(self._keys(request, 0, hit))

    def _by_lane(self, flags: bytes, join: Callable[[int, int], int], chunks: int) -> list[bytes]:
        step = len(self._all_spaces)
        shards = (int.from_bytes(flags[n::step]) for n in range(step))
        return [reduce(join, [next(shards) for _ in own]).to_bytes(chunks) for own in self._spaces]

    def _keys(self, request: Request, first: int, hit: int) -> list[bytes]:
        starts = [rule.needed(hit).start for rule, own in zip(self._rules, self._spaces, strict=True) for _ in own]
        digests, spaces = request.digests(hit), [*zip(self._all_spaces, starts, strict=True)]
        return [space + digests[chunk] for chunk in range(first, hit) for space, start in spaces if chunk >= start]
