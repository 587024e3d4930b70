"""Asking the directory about a request, and remembering the answer for as long as it is likely to hold."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from math import inf
from operator import and_, or_

from kvlift.metrics import Recorder
from kvlift.planner.hits import longest_hit
from kvlift.planner.lanes import Lane
from kvlift.planner.ports import Directory
from kvlift.planner.request import Lookup, Request
from kvlift.store.protocol import FLAGS, IN_HOST

FRESH_SECONDS = 1.0
# For a prompt that another host has computed: how long its chunks may stop coming, and how often to look.
AWAIT_SECONDS, AWAIT_POLL_SECONDS = 1.0, 0.02
_ANYWHERE = bytes(map(bool, range(256)))
_ONLY = {tier: bytes(own == flag for own in range(256)) for tier, flag in FLAGS.items() if flag > IN_HOST}


class Lookups:
    def __init__(
        self,
        lanes: Sequence[Lane],
        spaces: Sequence[Sequence[bytes]],
        directory: Directory,
        metrics: Recorder,
        clock: Callable[[], float],
        awaits: bool,
    ) -> None:
        self._rules, self._spaces = [lane.rule for lane in lanes], spaces
        self._all_spaces = [space for own in spaces for space in own]
        self._directory, self._metrics, self._clock = directory, metrics, clock
        self._awaits = awaits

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
        if hit < chunks and self._is_coming(request, lookup):
            if self._clock() > lookup.asked + AWAIT_POLL_SECONDS:
                self.start(request, chunks)
            return None
        if request.failures:
            request.why_missed = "load_failed"
        elif not lookup.present:
            request.why_missed = "store_down"
        else:
            request.why_missed = "incomplete" if hit < chunks and lookup.present[hit] else "absent"
        if hit > first and not lookup.promised:
            self._directory.promise(self._keys(request, first, hit), request.id)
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
        lookup.below = {
            tier: self._by_lane(flags.translate(only), or_, lookup.chunks)
            for tier, only in _ONLY.items()
            if FLAGS[tier] in flags
        }
        lookup.present = reduce(or_, (int.from_bytes(flags[n::step]) for n in range(step))).to_bytes(len(flags) // step)
        for sent, stored in zip(request.sent, lookup.stored, strict=True):
            sent[: lookup.chunks] = stored

    def by_tier(self, request: Request, end: int) -> dict[str, int]:
        """Who will serve the tokens up to `end`. A chunk counts for the lowest tier that any part of it is in."""
        size, tiers = self._rules[0].chunk_tokens, dict[int, str]()
        for tier, lanes in request.lookup.below.items() if request.lookup else ():
            for rule, flags in zip(self._rules, lanes, strict=True):
                tiers |= {n: tier for n in rule.needed(-(-end // size)) if flags[n] and (n + 1) * size > request.local}
        tokens = Counter(host=end - request.local)
        for n, tier in tiers.items():
            tokens[tier] += (own := min(end, (n + 1) * size) - max(request.local, n * size))
            tokens["host"] -= own
        return dict(+tokens)

    def touch(self, request: Request, hit: int, ends: bool) -> None:
        """Tell the store of one use of what a hit needs. It then evicts the tail first, and the rest before that."""
        if hit:
            self._directory.touch(self._keys(request, 0, hit), ends)

    def _is_coming(self, request: Request, lookup: Lookup) -> bool:
        """A prefill host answers before its last chunks have reached the cluster."""
        if not (self._awaits and self._directory.clustered and lookup.present) or request.failures or request.counted:
            return False
        seen = sum(sum(flags) for flags in lookup.stored or ())
        if not request.awaited or seen > request.awaited[0]:
            request.awaited = seen, self._clock()
        return lookup.asked < request.awaited[1] + AWAIT_SECONDS

    def _by_lane(self, flags: bytes, join: Callable[[int, int], int], chunks: int) -> list[bytes]:
        step = len(self._all_spaces)
        shards = (int.from_bytes(flags[n::step]) for n in range(step))
        return [reduce(join, [next(shards) for _ in own]).to_bytes(chunks) for own in self._spaces]

    def _keys(self, request: Request, first: int, hit: int) -> list[bytes]:
        starts = [rule.needed(hit).start for rule, own in zip(self._rules, self._spaces, strict=True) for _ in own]
        digests, spaces = request.digests(hit), [*zip(self._all_spaces, starts, strict=True)]
        return [space + digests[chunk] for chunk in range(first, hit) for space, start in spaces if chunk >= start]
