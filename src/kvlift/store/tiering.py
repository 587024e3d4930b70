"""Host memory and the tiers below it, as one store: what is where, and what moves when."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

from kvlift.config import Eviction
from kvlift.core.context import RequestContext
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.places import PAGE
from kvlift.core.status import PendingErasure
from kvlift.core.tiers import TIER_FLAGS
from kvlift.host.mapping import zero
from kvlift.store.activity import Activity
from kvlift.store.eviction_manager import EvictionManager
from kvlift.store.flushes import Flushes
from kvlift.store.holds import Hold, Pin
from kvlift.store.index import Index
from kvlift.store.names import Names
from kvlift.store.nodes import SplitArena
from kvlift.store.prefetcher import Prefetcher
from kvlift.store.recording import Recording
from kvlift.store.tier_writer import TierWriter, WritePolicy
from kvlift.store.uses import Uses
from kvlift.tiers.arena import Run
from kvlift.tiers.clock import clock
from kvlift.tiers.executor import SharedTierExecutor, TierExecutor
from kvlift.tiers.tier import LocalTier, SharedTier, Tally, Views

TICK_SECONDS = 0.1
EVICTION_LOOKAHEAD = 4096

log = logging.getLogger("kvlift")


class TieringManager:
    def __init__(
        self,
        arena: memoryview,
        tiers: Sequence[LocalTier],
        shared: SharedTier | None,
        policies: Mapping[str, WritePolicy],
        max_age: float | None,
        eviction: Eviction,
        recording: Recording | None,
        wake: Callable[[], object],
        on_eviction: Callable[[bytes], None],
        split: SplitArena | None,
    ) -> None:
        self._arena, self._local, self._max_age, self._on_eviction = arena, tiers, max_age, on_eviction
        self.index = Index(len(arena), time.monotonic, self._evicted, split, self._zero)
        self._shared = SharedTierExecutor(shared, wake) if shared else None
        self.guards = [TierExecutor(tier, wake) for tier in tiers] + ([self._shared] if self._shared else [])
        self.activity = Activity()
        self.cascades = {
            name: TierWriter(guards, policy, self.index, self._views, self.activity)
            for name, policy in policies.items()
            if (guards := [guard for guard in self.guards if guard.tier.name == name])
        }
        self.promotion = Prefetcher(self.guards, self.index, self._views, self.activity)
        if late := self._taking("evicted"):
            self.index.must_wait_for = lambda key: any(own.is_pending(key) for own in late)
        self._uses = Uses(time.monotonic, EvictionManager(self.index, tiers, self.cascades, eviction, recording).used)
        self.names = Names(tiers, lambda: {space for _, tally in self.tallies() for space in tally.chunks})
        self._problems = {guard: guard.tier.problem for guard in self.guards}
        self.flushes = Flushes(self.cascades.values())
        self.evictions = 0
        self._expired = 0.0
        self._expire()

    @property
    def layered(self) -> bool:
        return bool(self.guards)

    @property
    def tick(self) -> float | None:
        """The longest that `pump` may be left uncalled."""
        return min(TICK_SECONDS, (self._max_age or TICK_SECONDS * 16) / 16) if self.guards or self._max_age else None

    @property
    def problems(self) -> list[str]:
        return [guard.tier.problem for guard in self.guards if guard.tier.problem]

    @property
    def spills(self) -> bool:
        """Whether a chunk that leaves host memory is still to be had."""
        return any(cascade.writable for cascade in self._taking("all"))

    @property
    def unerased(self) -> PendingErasure:
        return PendingErasure(
            len(self.index.unswept), self.index.sweeper.due_blocks, sum(own.unerased for own in self._local)
        )

    def look_further(self, keys: Sequence[bytes], then: Callable[[], object]) -> bool:
        """Whether a `probe` of these should wait for other hosts' word, until `then` is called."""
        return bool(self._shared and self._shared.find(self._not_here(keys), then))

    def probe(self, keys: Sequence[bytes]) -> bytes:
        if not self.guards:
            return self.index.probe(keys)
        host, fresh = self.index.keys, self.promotion.fresh
        flags = bytearray([TIER_FLAGS[fresh.get(key, "host")] if key in host else 0 for key in keys])
        for below, own in ((guard.tier.keys, TIER_FLAGS[guard.tier.name]) for guard in self.guards if guard.findable):
            flags[:] = [flag or own * (key in below) for key, flag in zip(keys, flags, strict=True)]
        return bytes(flags)

    def promise(self, keys: Sequence[bytes], context: RequestContext) -> None:
        self.index.promise(keys)
        if self.guards:
            self._touch_below(keys)
            self._prefetch(keys, context, awaited=False)

    def touch(self, keys: Sequence[bytes], ends: bool | None) -> None:
        self.index.touch(keys)
        self._touch_below(keys)
        self._offer(keys, "all", patient=False)
        self._uses.touched(keys, ends)

    def fetch(self, hold: Hold, keys: Sequence[bytes], context: RequestContext) -> tuple[bytes, bool]:
        """Lease the leading chunks that are in host memory, and read ahead. See `protocol.FetchRequest`."""
        ready = pages = 0
        # A part at a time, so that the window keeps filling while it is copied.
        while ready < len(keys) and keys[ready] in self.index.keys and pages <= self.promotion.window // 2:
            pages += self.index.describe(keys[ready]).pages
            ready += 1
        places = self.index.lease(hold, keys[:ready])
        self._prefetch(keys[ready:], context, awaited=True)
        return places, not (ready or (keys and self._may_come(keys)))

    def prefetched_among(self, keys: Sequence[bytes]) -> dict[int, int]:
        """By index, the flag of the tier that each came from, for those that were prefetched and not yet loaded."""
        fresh = self.promotion.fresh
        if not fresh:
            return {}
        return {index: TIER_FLAGS[fresh[key]] for index, key in enumerate(keys) if key in fresh}

    def end_load(self, hold: Hold, loaded: bool) -> None:
        if loaded:
            for key in hold.prefetched_keys:
                self.promotion.fresh.pop(key, None)
        self.index.release(hold, commit=False)
        if self.guards and not hold.reserved:
            self._touch_below(hold.keys)
            self._offer(hold.keys, "all", "hit", "evicted", patient=False)
        if not hold.reserved:
            self._uses.loaded(hold.keys, self.index.keys)

    def commit(self, hold: Hold, patient: bool, goes_on: bool) -> None:
        # It may hold another chunk's KV, which erasing that one would not reach.
        for slack in hold.slack():
            zero(self._arena[slack.start : slack.stop])
        hold = hold.take_part() if goes_on else hold
        self.index.release(hold, commit=True, goes_on=goes_on)
        self._touch_below(hold.keys)
        for cascade in self._taking("all"):
            cascade.offer(hold.keys[:], patient, hold.after_pages)
        # Only a `Cache` is patient, and its lease names the whole prefix.
        if patient and not goes_on:
            self._uses.ended(hold.keys)
        self.expect(0)
        for key in hold.keys if self.promotion.fresh else ():
            self.promotion.fresh.pop(key, None)

    def expect(self, pages: int) -> None:
        """Call before evicting for this many pages. Under that policy, it writes what will go next."""
        for cascade in self._taking("evicted"):
            cascade.offer([*self._next_victims(pages)][::-1], patient=True)

    def adopt(self, offers: Mapping[bytes, bytes]) -> bool:
        """See `protocol.Adopt`. A taker that any folder remembers has won in all tiers."""
        for tier in self._local:
            takers = tier.takers
            offers = {former: space for former, space in offers.items() if takers.get(former, space) == space}
        for guard in self.guards:
            guard.tier.adopt(offers)
        return not any(guard.tier.adopting and guard.writable for guard in self.guards)

    def discard(self, key: bytes) -> None:
        self._erase([key], {key}.__contains__, scrub=False)
        if self._shared:
            self._shared.tier.erase([key])

    def flush(self, leaving: bool = False) -> int:
        """Returns a ticket for `flushes`. When the store is `leaving`, all in RAM is about to be evicted."""
        if leaving:
            self._uses.close()
            for cascade in self._taking("evicted"):
                cascade.offer([*self.index.victims()][::-1], patient=True)
        return self.flushes.start()

    def clear(self, models: Sequence[str] | None) -> int:
        """Erase all chunks, or these models'. Returns how many this host had. It is for good after a flush."""
        names, wanted = self.names.models, self.names.meant_by(models or ())

        def doomed(key: bytes) -> bool:
            return models is None or names.get(key[:SPACE_BYTES], "") in wanted

        keys = {key for own in (self.index.keys, *(tier.keys for tier in self._local)) for key in own if doomed(key)}
        self._erase([*keys], doomed)
        if self._shared:
            self._shared.tier.wipe(None if models is None else [*filter(doomed, names)])
        return len(keys)

    def pump(self) -> None:
        for guard in self.guards:
            guard.poll()
        for cascade in self.cascades.values():
            cascade.pump()
        for guard in self.guards:
            guard.poll()
        for guard in [guard for guard, known in self._problems.items() if guard.tier.problem != known]:
            log.warning("kvlift: %s", guard.tier.problem or f"the {guard.tier.name} can be used again")
            # It may have come back empty.
            if (cascade := self.cascades[guard.tier.name]).policy == "all":
                cascade.owed |= dict.fromkeys([*self.index.victims()][::-1])
            self._problems[guard], self._expired = guard.tier.problem, 0
        self._expire()

    def tallies(self) -> list[tuple[str, Tally]]:
        return [("host", self.index.tally), *((tier.name, tier.tally) for tier in self._local)]

    def _not_here(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        for here in (self.index.keys, *(guard.tier.keys for guard in self.guards[:-1] if guard.readable)):
            keys = [key for key in keys if key not in here]
        return keys

    def _may_come(self, keys: Sequence[bytes]) -> bool:
        """Whether the first of these, which is not in host memory, is worth waiting for."""
        if self.promotion.is_coming(keys[0]):
            return True
        if not self._shared:
            return False
        # The load's lookup may be long past, and did not ask about chunks that have left this host since.
        absent = self._not_here(keys)
        # A disk's pause ends by the clock, so the first may have come within reach just now.
        return keys[0] not in absent[:1] or self._shared.inquire(absent)

    def _views(self, pin: Pin) -> Views:
        return [self._arena[PAGE * start : PAGE * (start + pages)] for start, pages in pin.runs]

    def _zero(self, run: Run) -> None:
        zero(self._arena[PAGE * run[0] : PAGE * sum(run)])

    def _evicted(self, key: bytes) -> None:
        self.promotion.fresh.pop(key, None)
        for cascade in self.cascades.values():
            cascade.owed.pop(key, None)
        self._on_eviction(key)
        self.evictions += 1

    def _touch_below(self, keys: Sequence[bytes]) -> None:
        for guard in self.guards:
            guard.tier.touch(keys)

    def _taking(self, *policies: WritePolicy) -> list[TierWriter]:
        return [cascade for cascade in self.cascades.values() if cascade.policy in policies]

    def _offer(self, keys: Sequence[bytes], *policies: WritePolicy, patient: bool) -> None:
        for cascade in self._taking(*policies):
            cascade.offer(keys, patient)

    def _next_victims(self, pages: int) -> Iterator[bytes]:
        """Those that must go before `pages`, and a quarter of the arena besides, are free."""
        missing = pages + self.index.pages // 4 - self.index.free_pages
        for key in islice(self.index.victims(), EVICTION_LOOKAHEAD):
            if missing <= 0:
                return
            missing -= self.index.describe(key).pages
            yield key

    def _prefetch(self, keys: Sequence[bytes], context: RequestContext, awaited: bool) -> None:
        self.expect(self.promotion.window)
        self.promotion.prefetch(keys, awaited, context)

    def _erase(self, keys: list[bytes], doomed: Callable[[bytes], bool], scrub: bool = True) -> None:
        """From this host."""
        for key in keys:
            self.index.discard(key)
        if scrub:
            self.index.sweep()
        for tier in self._local:
            tier.erase(keys)
            if scrub:
                tier.scrub()
        self.promotion.cancel(doomed)
        for cascade in self.cascades.values():
            cascade.cancel(doomed)

    def _expire(self) -> None:
        # A scan every sixteenth of the age, which takes all that would be too old by the next.
        if not self._max_age or (now := clock.now()) < self._expired + self._max_age / 16:
            return
        self._expired, oldest = now, now - self._max_age * 14 / 16
        keys = self.index.older_than(oldest)
        # A chunk from the future was saved before the clock was set back, while no store ran. Its age is unknown.
        keys += [key for tier in self._local for key in tier.born_outside(oldest, now + self._max_age / 16)]
        self._erase(keys, set(keys).__contains__)
