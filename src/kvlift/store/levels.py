"""Host memory and the tiers below it, as one store: what is where, and what moves when."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, islice

from kvlift.config import Eviction
from kvlift.keys import KEY_BYTES
from kvlift.store import protocol
from kvlift.store.cascade import Cascade, Policy
from kvlift.store.index import Hold, Index, Pin
from kvlift.store.promotion import Promotion
from kvlift.store.protocol import FLAGS, PAGE
from kvlift.store.recording import Recording
from kvlift.store.uses import Uses
from kvlift.tiers.eviction import POLICIES
from kvlift.tiers.guard import Guard, SharedGuard
from kvlift.tiers.tier import LocalTier, SharedTier, Tally, Views

TICK_SECONDS = 0.1
MAX_MODELS, MAX_NAME_BYTES = 1024, 200
"""Of the spaces that are known by name, once those without chunks are forgotten."""
MAX_TICKETS = 1024
EVICTION_LOOKAHEAD = 4096

log = logging.getLogger("kvlift")


class Levels:
    def __init__(
        self,
        arena: memoryview,
        tiers: Sequence[LocalTier],
        shared: SharedTier | None,
        policies: Mapping[str, Policy],
        max_age: float | None,
        eviction: Eviction,
        recording: Recording | None,
        wake: Callable[[], object],
        on_eviction: Callable[[bytes], None],
    ) -> None:
        self._arena, self._local, self._max_age, self._on_eviction = arena, tiers, max_age, on_eviction
        self.index = Index(len(arena), time.monotonic, self._evicted)
        self._shared = SharedGuard(shared, wake) if shared else None
        self._guards = [Guard(tier, wake) for tier in tiers] + ([self._shared] if self._shared else [])
        self._cascades = {
            name: Cascade(guards, policy, self.index, self._views)
            for name, policy in policies.items()
            if (guards := [guard for guard in self._guards if guard.tier.name == name])
        }
        self._promotion = Promotion(self._guards, self.index, self._views)
        if late := self._taking("evicted"):
            self.index.must_wait_for = lambda key: any(own.is_pending(key) for own in late)
        # Writing ahead of eviction needs an order that holds still. A disk that takes only some chunks isn't the
        # cache that a policy takes it for.
        self._host_policy = POLICIES["lru" if late else eviction]()
        self._disk_policy = POLICIES[eviction if policies["disk"] == "all" else "lru"]()
        self._recording, self._uses = recording, Uses(time.monotonic, self._used)
        self._models: dict[bytes, str] = {}
        self._problems = {guard: guard.tier.problem for guard in self._guards}
        self._tickets = count(1)
        self._flushes: dict[int, dict[Guard, bool | None]] = {}
        self._expired = 0.0
        self._expire()

    @property
    def layered(self) -> bool:
        return bool(self._guards)

    @property
    def tick(self) -> float | None:
        """The longest that `pump` may be left uncalled."""
        return min(TICK_SECONDS, (self._max_age or TICK_SECONDS * 16) / 16) if self._guards or self._max_age else None

    @property
    def problems(self) -> list[str]:
        return [guard.tier.problem for guard in self._guards if guard.tier.problem]

    @property
    def spills(self) -> bool:
        """Whether a chunk that leaves host memory is still to be had."""
        return any(cascade.writable for cascade in self._taking("all"))

    def look_further(self, keys: Sequence[bytes], then: Callable[[], object]) -> bool:
        """Whether a `probe` of these should wait for other hosts' word, until `then` is called."""
        if not self._shared:
            return False
        for here in (self.index.keys, *(guard.tier.keys for guard in self._guards[:-1] if guard.readable)):
            keys = [key for key in keys if key not in here]
        return self._shared.find(keys, then)

    def probe(self, keys: Sequence[bytes]) -> bytes:
        if not self._guards:
            return self.index.probe(keys)
        host, fresh = self.index.keys, self._promotion.fresh
        flags = bytearray([FLAGS[fresh.get(key, "host")] if key in host else 0 for key in keys])
        for below, own in ((guard.tier.keys, FLAGS[guard.tier.name]) for guard in self._guards if guard.findable):
            flags[:] = [flag or own * (key in below) for key, flag in zip(keys, flags, strict=True)]
        return bytes(flags)

    def promise(self, keys: Sequence[bytes], request: str) -> None:
        self.index.promise(keys)
        if self._guards:
            self._touch_below(keys)
            self._prefetch(keys, request, awaited=False)

    def touch(self, keys: Sequence[bytes], ends: bool | None) -> None:
        self.index.touch(keys)
        self._touch_below(keys)
        self._offer(keys, "all", patient=False)
        self._uses.touched(keys, ends)

    def fetch(self, hold: Hold, keys: Sequence[bytes], request: str) -> tuple[bytes, list[str], bool]:
        """Lease the leading chunks that are in host memory, and read ahead. See `protocol.Fetched`."""
        ready = pages = 0
        # A part at a time, so that the window keeps filling while it is copied.
        while ready < len(keys) and keys[ready] in self.index.keys and pages <= self._promotion.window // 2:
            pages += self.index.describe(keys[ready]).pages
            ready += 1
        places = self.index.lease(hold, keys[:ready])
        tiers = [self._promotion.fresh.pop(key, "host") for key in keys[:ready]]
        self._prefetch(keys[ready:], request, awaited=True)
        return places, tiers, not ready and not (keys and self._promotion.source(keys[0]))

    def end_load(self, hold: Hold) -> None:
        self.index.release(hold, commit=False)
        if self._guards and not hold.reserved:
            self._touch_below(hold.keys)
            self._offer(hold.keys, "all", "hit", "evicted", patient=False)
        if not hold.reserved:
            self._uses.loaded([*filter(self.index.keys.__contains__, hold.keys)])

    def commit(self, hold: Hold, patient: bool, goes_on: bool) -> None:
        self.index.release(hold, commit=True, goes_on=goes_on)
        self._touch_below(hold.keys)
        self._offer(hold.keys[:], "all", patient=patient)
        # Only a `Cache` is patient, and its lease names the whole prefix.
        if patient and not goes_on:
            self._uses.ended(hold.keys)
        self.expect(0)
        for key in hold.keys if self._promotion.fresh else ():
            self._promotion.fresh.pop(key, None)

    def expect(self, pages: int) -> None:
        """Call before evicting for this many pages. Under that policy, it writes what will go next."""
        for cascade in self._taking("evicted"):
            cascade.offer([*self._next_victims(pages)][::-1], patient=True)

    def discard(self, key: bytes) -> None:
        self._erase([key], {key}.__contains__, scrub=False)
        if self._shared:
            self._shared.tier.erase([key])

    def name(self, spaces: Sequence[bytes], model: str) -> None:
        models = self.models | dict.fromkeys(spaces, _short(model))
        if len(models) > MAX_MODELS:
            used = {*spaces}.union(*(tally.chunks for _, tally in self._tallies()))
            models = dict(islice(((space, name) for space, name in models.items() if space in used), MAX_MODELS))
        self._models = models
        for tier in self._local:
            tier.name_models(models)

    @property
    def models(self) -> dict[bytes, str]:
        return {space: name for tier in self._local for space, name in tier.models.items()} | self._models

    def flush(self, leaving: bool = False) -> int:
        """Returns a ticket for `flushed`. When the store is `leaving`, all in RAM is about to be evicted."""
        ticket, outcomes = next(self._tickets), dict[Guard, bool | None].fromkeys(self._guards)
        if leaving:
            self._uses.close()
        self._flushes[ticket] = outcomes
        self._flushes.pop(ticket - MAX_TICKETS, None)
        for cascade in self._cascades.values():
            if leaving and cascade.policy == "evicted":
                cascade.offer([*self.index.victims()][::-1], patient=True)
            cascade.after_all(partial(self._catch_up, cascade, outcomes))
        return ticket

    def flushed(self, ticket: int) -> bool | None:
        """Whether every local tier has made it durable, as no cluster would; None until all have tried."""
        if (outcomes := self._flushes.get(ticket)) is None:
            return False
        return None if None in outcomes.values() else all(ok or own is self._shared for own, ok in outcomes.items())

    def clear(self, model: str | None) -> int:
        """Erase all chunks, or one model's. Returns how many this host had. It is for good after a flush."""
        names, wanted = self.models, _short(model or "")

        def doomed(key: bytes) -> bool:
            return model is None or names.get(key[: KEY_BYTES // 2], "") == wanted

        keys = {key for own in (self.index.keys, *(tier.keys for tier in self._local)) for key in own if doomed(key)}
        self._erase([*keys], doomed)
        if self._shared:
            self._shared.tier.wipe(None if model is None else [*filter(doomed, names)])
        return len(keys)

    def pump(self) -> None:
        for guard in self._guards:
            guard.poll()
        for cascade in self._cascades.values():
            cascade.pump()
        for guard in self._guards:
            guard.poll()
        for guard in [guard for guard, known in self._problems.items() if guard.tier.problem != known]:
            log.warning("kvlift: %s", guard.tier.problem or f"the {guard.tier.name} can be used again")
            # It may have come back empty.
            if (cascade := self._cascades[guard.tier.name]).policy == "all":
                cascade.owed |= dict.fromkeys([*self.index.victims()][::-1])
            self._problems[guard], self._expired = guard.tier.problem, 0
        self._expire()

    def report(self) -> dict[str, int]:
        report = self.index.report()
        for name, cascade in self._cascades.items():
            own = Counter[str]()
            for guard in cascade.guards:
                own.update(guard.tier.report(), errors=guard.errors)
            moved = {
                "read_bytes": self._promotion.read_bytes[name],
                "written_bytes": cascade.written_bytes,
                "skipped_chunks": cascade.skipped_chunks,
                "damaged_chunks": self._promotion.damaged_chunks[name],
            }
            report |= {f"{name}_{metric}": value for metric, value in (moved | own).items()}
        return report | ({"prefetching_bytes": PAGE * self._promotion.reading_pages} if self._guards else {})

    def survey(self) -> protocol.Surveyed:
        models: dict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
        names = self.models
        for tier, tally in self._tallies():
            for space, chunks in tally.chunks.items():
                own = models[names.get(space, "")]
                before = own.get(tier, (0, 0))
                own[tier] = before[0] + chunks, before[1] + PAGE * tally.pages[space]
        return protocol.Surveyed(
            self.report(), models, self.problems + [line for g in self._guards for line in g.pauses]
        )

    def _tallies(self) -> list[tuple[str, Tally]]:
        return [("host", self.index.tally), *((tier.name, tier.tally) for tier in self._local)]

    def _views(self, pin: Pin) -> Views:
        return [self._arena[PAGE * start : PAGE * (start + pages)] for start, pages in pin.runs]

    def _evicted(self, key: bytes) -> None:
        self._promotion.fresh.pop(key, None)
        for cascade in self._cascades.values():
            cascade.owed.pop(key, None)
        self._on_eviction(key)

    def _used(self, prefix: Sequence[bytes]) -> None:
        index = self.index
        if self._recording:
            self._recording.add(prefix, lambda key: index.describe(key).kv_bytes if key in index.keys else 0)
        if not (chunks := len(index.keys)):
            return
        pages = index.tally.pages.total()
        index.settle(prefix, self._host_policy.judge(prefix, index.pages * chunks // pages))
        if room := sum(tier.pages for tier in self._local):
            # One verdict for all drives, since a prefix needs them all. It waits for the prefix to be written.
            verdict = self._disk_policy.judge(prefix, room * chunks // pages)
            for tier in self._local:
                self._cascades[tier.name].after_all(partial(tier.settle, prefix, verdict))

    def _touch_below(self, keys: Sequence[bytes]) -> None:
        for guard in self._guards:
            guard.tier.touch(keys)

    def _taking(self, *policies: Policy) -> list[Cascade]:
        return [cascade for cascade in self._cascades.values() if cascade.policy in policies]

    def _offer(self, keys: Sequence[bytes], *policies: Policy, patient: bool) -> None:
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

    def _prefetch(self, keys: Sequence[bytes], request: str, awaited: bool) -> None:
        self.expect(self._promotion.window)
        self._promotion.prefetch(keys, awaited, request)

    def _catch_up(self, cascade: Cascade, outcomes: dict[Guard, bool | None]) -> None:
        cascade.catch_up(patient=True)
        cascade.after_all(partial(self._sync, cascade, outcomes))

    def _sync(self, cascade: Cascade, outcomes: dict[Guard, bool | None]) -> None:
        for guard in cascade.guards:
            guard.sync(partial(outcomes.__setitem__, guard))

    def _erase(self, keys: list[bytes], doomed: Callable[[bytes], bool], scrub: bool = True) -> None:
        """From this host."""
        for key in keys:
            self.index.discard(key)
        for tier in self._local:
            tier.erase(keys)
            if scrub:
                tier.scrub()
        self._promotion.cancel(doomed)
        for cascade in self._cascades.values():
            cascade.cancel(doomed)

    def _expire(self) -> None:
        # A scan every sixteenth of the age, which takes all that would be too old by the next.
        if not self._max_age or (now := time.time()) < self._expired + self._max_age / 16:
            return
        self._expired, oldest = now, now - self._max_age * 14 / 16
        keys = self.index.older_than(oldest) + [key for tier in self._local for key in tier.older_than(oldest)]
        self._erase(keys, set(keys).__contains__)


def _short(model: str) -> str:
    return model.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
