"""A Mooncake pool as a tier. Other hosts fill and evict it too, so its `keys` are only what was heard of lately."""

import ctypes
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from kvlift.core.context import RequestContext
from kvlift.core.places import PAGE
from kvlift.tiers import checksum
from kvlift.tiers.clock import clock
from kvlift.tiers.cluster import messages as codes
from kvlift.tiers.cluster.membership import Membership, check
from kvlift.tiers.cluster.messages import FAILED, OUTCOMES, SIZED_AT_ONCE, UNSIZED, Reply
from kvlift.tiers.cluster.objects import Found, Objects
from kvlift.tiers.cluster.options import Options
from kvlift.tiers.tier import Chunk, Damaged, Missing, Operation, Views
from kvlift.units import format_size

MAX_KNOWN = 1 << 19
MAX_ASKED = 1 << 15
"""Of a prefix's chunks, by one lookup, which has to end within its deadline."""
FRESH_SECONDS = 1.0
"""A chunk that was found isn't asked about again for this long."""
STALE_SECONDS = 30.0
"""Older word of a chunk is forgotten: a load asks the pool again, and a use in host memory sends it again."""
SHUN_SECONDS = 10.0
"""The master lists a dead owner's objects for this long, so one that could not be read counts as absent."""
DOUBT_SECONDS = 35.0
"""For 30 seconds after a put was cut short, another of that object succeeds without storing it."""
CHECK_SECONDS = 1.0
_DAMAGE = (codes.BAD_CHECKSUM, codes.CANT_OPEN, codes.CANT_READ)
_ABSENCE = (
    codes.MISSING,
    codes.UNFINISHED,
    codes.LEASE_EXPIRED,
    codes.TOO_LARGE,
    codes.WRONG_SIZE,
    codes.BAD_ARGUMENT,
    codes.NO_REPLICA,
)

T = TypeVar("T")

log = logging.getLogger("kvlift")


class _Known(NamedTuple):
    pages: int
    """0 until they are known."""
    heard: float
    stored_key: bytes
    """The chunk's own key, or a former one."""


class ClusterTier:
    name = "cluster"
    # An operation only waits for the child, which makes its batches from those that wait together.
    threads = 64

    def __init__(self, options: Options, descriptor: int, arena: memoryview, folders: Sequence[Path] = ()) -> None:
        """Waits for a first try at joining. A pool that is down is tried again; one that can never work raises.

        The disk's `folders` get a copy of what must outlast the pool's memory.
        """
        log.info("kvlift: %s", options.topology)
        for doubt in options.doubts:
            log.warning("kvlift: Mooncake is %s", doubt)
        options.check_host(len(arena))
        self._options, self._arena_start, self._arena_size = options, _address(arena), len(arena)
        self._offers: dict[bytes, bytes] = {}
        self._settled_offers = 0
        self._membership = Membership(options, descriptor)
        self._objects = Objects(options, self._membership, folders)
        self._naming: object = None
        self._known: OrderedDict[bytes, _Known] = OrderedDict()
        """What was heard of longest ago comes first."""
        self._shunned: OrderedDict[bytes, float] = OrderedDict()
        self._unsized: dict[bytes, None] = {}
        self._doomed: dict[bytes, None] = {}
        self._wipes: list[list[bytes] | None] = []
        self._counts = Counter[str]()
        self._warned = False
        self._checked = self._doubt_until = 0.0
        self.problem: str | None = None
        self._judge(self._objects.checkup({}))
        self._forget_if_renamed()
        if options.writes and not self.problem:
            self._objects.refuse_unknown_tenant()

    @property
    def pages(self) -> int:
        return 0 if self.problem or self._membership.client.ended else 1 << 48

    @property
    def keys(self) -> Collection[bytes]:
        return self._known

    @property
    def erasing(self) -> bool:
        return bool(self._doomed or self._wipes)

    def adopt(self, offers: Mapping[bytes, bytes]) -> None:
        self._offers = {**offers, **self._offers}

    @property
    def adopting(self) -> bool:
        return bool(self.pages) and self._settled_offers < len(self._offers)

    def report(self) -> dict[str, int]:
        names = [f"{origin}_{unit}" for origin in OUTCOMES for unit in ("chunks", "bytes")]
        counts = {name: self._counts[name] for name in (*names, "written_bytes", "erased_chunks", "clears", "errors")}
        return {"up": int(bool(self.pages)), **counts, "restarts": self._membership.restarts}

    def describe(self, key: bytes) -> Chunk:
        if not (pages := self._known[key].pages):
            self._unsized[key] = None
        return Chunk(pages, 0, clock.now())

    def touch(self, keys: Sequence[bytes]) -> None:
        self._forget_stale()

    def find(self, keys: Sequence[bytes]) -> Operation | None:
        now = time.monotonic()
        while self._shunned and next(iter(self._shunned.values())) < now:
            self._shunned.popitem(last=False)
        asked = [
            key
            for key in keys
            if (key not in self._known or self._known[key].heard < now - FRESH_SECONDS)
            and key not in self._shunned
            and key not in self._doomed
        ][:MAX_ASKED]
        if not asked or self._wipes:
            return None
        return _then(partial(self._objects.find, asked), partial(self._learn, asked))

    def read(self, key: bytes, into: Views, context: RequestContext) -> Operation:
        spans, outcome = self._spans(into), list[Reply | None]()
        stored_key = self._known[key].stored_key

        def run() -> None:
            outcome.append(None)
            outcome[0] = reply = self._objects.call("get", [stored_key], spans, context.request_id)
            if reply.error in _DAMAGE:
                raise Damaged
            if reply.error in _ABSENCE:
                raise Missing
            check(reply)
            checksum.rekey(into, stored_key, key)

        def end(ok: bool) -> None:
            for reply in outcome:
                self._note_read(key, sum(map(len, into)), reply)

        return Operation(run, end)

    def write(self, key: bytes, chunk: Chunk, views: Views) -> Operation | None:
        # A put leaves an object that is there as it is, so the bad one has to go first.
        if key in self._doomed or self._wipes:
            return None
        spans, sent = self._spans(views), list[int]()

        def run() -> None:
            try:
                size = self._objects.ask("put", [key], spans)
            except (ConnectionError, TimeoutError):
                self._doubt_until = time.monotonic() + DOUBT_SECONDS
                raise
            if time.monotonic() < self._doubt_until and not any(self._objects.ask("find", [key])):
                raise Missing
            sent.extend(size)

        def end(ok: bool) -> None:
            self._counts["written_bytes"] += sum(sent)
            if ok:
                # Another host's copy may be packed where ours is raw.
                self._remember(key, chunk.pages if any(sent) else 0, key)
            elif sent:
                # It was erased here while on its way there.
                self.erase([key])

        return Operation(run, end)

    def erase(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._known.pop(key, None)
            self._doomed[key] = None

    def wipe(self, spaces: Collection[bytes] | None) -> None:
        """It is tried once. Any later, it would take what other hosts have saved since."""
        self._known.clear()
        if spaces:
            spaces = [*spaces, *(former_space for former_space, space in self._offers.items() if space in spaces)]
        if spaces is None or spaces:
            self._wipes.append(None if spaces is None else [*spaces])
        else:
            self._counts["clears"] += 1

    def upkeep(self, durable: bool) -> Operation | None:
        if not (usable := bool(self.pages)):
            self._wipes.clear()
        if not durable and (self.adopting or time.monotonic() > self._checked + CHECK_SECONDS):
            return self._checkup()
        if not usable:
            return None
        if durable or self.erasing:
            return self._erasure()
        if keys := [*islice(self._unsized, SIZED_AT_ONCE)]:
            stored_keys = [self._known[key].stored_key if key in self._known else key for key in keys]
            return _then(partial(self._objects.sizes, stored_keys), partial(self._learn, keys))
        return None

    def _checkup(self) -> Operation:
        offers = self._offers

        def take(why: str | None) -> None:
            self._judge(why)
            self._settled_offers = len(offers)
            self._forget_if_renamed()

        return _then(partial(self._objects.checkup, offers), take)

    def _erasure(self) -> Operation:
        keys, wipes, counts = [*self._doomed], self._wipes[:], list[int]()

        def run() -> None:
            for spaces in wipes:
                counts.append(self._objects.wipe(spaces))
            if keys:
                self._objects.erase(keys)

        def end(_: bool) -> None:
            self._counts["erased_chunks"] += sum(counts)
            self._counts["clears"] += len(counts)
            del self._wipes[: len(wipes)]
            # Even on failure: one that the master won't remove must not hold up all writes, and is found out again.
            for key in keys:
                del self._doomed[key]
            self._forget_if_renamed()

        return Operation(run, end)

    def _forget_if_renamed(self) -> None:
        if (naming := self._objects.naming) != self._naming:
            self._naming = naming
            self._known.clear()

    def _judge(self, why: str | None) -> None:
        self._checked = time.monotonic()
        if not why:
            self.problem = None
        elif not self.problem:
            self._counts["errors"] += 1
            self.problem = f"Mooncake at {self._options.shown_master!r} can't be used for now: {why}"
            self._known.clear()
            self._unsized.clear()

    def _learn(self, keys: Sequence[bytes], found: Found) -> None:
        for key, (stored_key, size) in zip(keys, found, strict=True):
            self._unsized.pop(key, None)
            if size > 0 and size % PAGE:
                self.erase([key])
            if not size or size > self._arena_size or key in self._doomed or self._wipes:
                self._known.pop(key, None)
                continue
            known = self._known.get(key)
            pages = max(0, size) // PAGE
            if size == UNSIZED and known and known.stored_key == stored_key:
                pages = known.pages
            self._remember(key, pages, stored_key)
            if not pages and len(self._unsized) < MAX_KNOWN:
                self._unsized[key] = None

    def _remember(self, key: bytes, pages: int, stored_key: bytes) -> None:
        self._known[key] = _Known(pages, time.monotonic(), stored_key)
        self._known.move_to_end(key)
        self._forget_stale()

    def _forget_stale(self) -> None:
        known, stale = self._known, time.monotonic() - STALE_SECONDS
        while known and (len(known) > MAX_KNOWN or next(iter(known.values())).heard < stale):
            known.popitem(last=False)

    def _note_read(self, key: bytes, size: int, reply: Reply | None) -> None:
        origin = reply.text if reply else FAILED
        self._counts.update({f"{origin}_chunks": 1, f"{origin}_bytes": size})
        # A damaged one stays known, for the store to erase. No other failure is a reason to take it from other hosts.
        if reply and (not reply.error or reply.error in _DAMAGE):
            return
        self._known.pop(key, None)
        if not reply or reply.error not in (codes.MISSING, codes.WRONG_SIZE):
            self._shunned.pop(key, None)
            self._shunned[key] = time.monotonic() + SHUN_SECONDS
        if reply and reply.error == codes.TOO_LARGE and not self._warned:
            self._warned = True
            log.warning(
                "kvlift can't read a chunk of %s through an owner's staging buffer: "
                "raise that and cluster_staging_size, or lower chunk_tokens",
                format_size(size),
            )

    def _spans(self, views: Views) -> list[tuple[int, int]]:
        return [(_address(view) - self._arena_start, len(view)) for view in views]


def _then(run: Callable[[], T], take: Callable[[T], object]) -> Operation:
    """An operation whose result, if it has one, is taken on the store's thread."""
    results: list[T] = []
    return Operation(lambda: results.append(run()), lambda ok: take(*results) if ok else None)


def _address(view: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))
