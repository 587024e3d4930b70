"""Saves, one at a time, off the calling thread unless that waits for the result.

A save goes in batches: while one crosses the link, the next is measured and gets its room from the
store. So every chunk gets exactly the room it needs, and only the first batch keeps the link waiting.
"""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

from kvlift.cache.jobs import Job, Worker
from kvlift.cache.link import Link
from kvlift.cache.prefix import NOT_HELD, Pages, Prefix
from kvlift.stats import Counters
from kvlift.store.client import DEADLINE_SECONDS, Holding, StoreDown
from kvlift.store.protocol import Place
from kvlift.transfer.mover import Mover
from kvlift.transfer.outline import Outline
from kvlift.units import MIB

# The first batch is just large enough for the second to be ready when it has crossed, and so on.
# Packed, it crosses sooner and the next takes longer.
HEAD_BYTES, GROWTH = {False: 40 * MIB, True: 48 * MIB}, 1.4
BUSY_POLL_SECONDS = 0.005

T = TypeVar("T")

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Saved:
    tokens: int = 0
    """What a lookup of the prefix would now find, including what was stored before."""


class _Ahead(Generic[T]):
    """An iterator whose next item can be fetched early, when there is time to spare."""

    def __init__(self, items: Iterator[T]) -> None:
        self._items = items
        self._fetched: list[T] = []

    def fetch(self) -> None:
        self._fetched = self._fetched or [*islice(self._items, 1)]

    def __iter__(self) -> Iterator[T]:
        self.fetch()
        while self._fetched:
            yield self._fetched.pop()
            self.fetch()


class Saver:
    def __init__(self, link: Link, mover: Mover, counters: Counters, pack: bool) -> None:
        self._link, self._mover, self._counters, self._pack = link, mover, counters, pack
        self._worker = Worker("kvlift-save")
        self._one_at_a_time = threading.Lock()

    def start(self, prefix: Prefix, pages: Sequence[Pages]) -> Job[Saved]:
        fence = self._mover.fence()
        job = Job(partial(self._run, prefix, pages, fence, time.monotonic() + DEADLINE_SECONDS), Saved())
        self._worker.add(job)
        return job

    def flush(self) -> None:
        self._worker.flush()

    def close(self) -> None:
        self._worker.close()

    def _run(self, prefix: Prefix, pages: Sequence[Pages], fence: object, deadline: float, awaited: bool) -> Saved:
        try:
            # A store that died while we were idle is only noticed now, and its successor deserves a try.
            for _ in range(2):
                with (
                    self._one_at_a_time,
                    suppress(StoreDown),
                    self._link.use(deadline - time.monotonic()) as attached,
                    Holding(attached.store) as holding,
                ):
                    return self._save(holding, prefix, pages, fence, deadline, awaited)
        except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its blocks back
            self._counters.add(errors=1)
            log.warning("kvlift dropped a save: %s", error)
        self._counters.add(dropped_chunks=prefix.chunks * len(prefix.tracks))
        return Saved()

    def _save(
        self, holding: Holding, prefix: Prefix, pages: Sequence[Pages], fence: object, deadline: float, awaited: bool
    ) -> Saved:
        stored = bytearray(prefix.chunks * len(pages))
        saved = packed = dropped = 0
        missing, last = _Ahead(self._missing(holding, prefix, pages, stored)), None
        try:
            for own, positions, keys in missing:
                places: list[Place] = []
                if not dropped:
                    holding.expect(len(keys) * own.format.least_size[self._pack])
                    batch = own.batch([at // len(pages) for at in positions])
                    outline, write = self._mover.stage(batch, keys, self._pack, fence, missing.fetch)
                    if places := _reserve(holding, keys, outline, own.format.kv_bytes, deadline):
                        last = write(places)
                        packed += sum(outline.packed[: len(places)])
                for at in positions[: len(places)]:
                    stored[at] = 1
                saved += len(places)
                dropped += len(keys) - len(places)
            result = Saved(prefix.hit(stored) * prefix.rules[0].chunk_tokens)
        finally:
            if last:
                last.wait(spin=awaited)
        holding.commit()
        self._counters.add(saved_chunks=saved, raw_chunks=saved - packed, dropped_chunks=dropped)
        return result

    def _missing(
        self, holding: Holding, prefix: Prefix, pages: Sequence[Pages], stored: bytearray
    ) -> Iterator[tuple[Pages, list[int], list[bytes]]]:
        """Batches of what can be saved and isn't stored, head first. What is stored gets flagged in `stored`.

        It is leased too, so that a prefix's head is never evicted to make room for its own tail.
        """
        groups = len(pages)
        limit = min(self._mover.batch_limit(own.batch(slice(0))) for own in pages)
        whole = [
            (own.blocks != NOT_HELD).all(1).tolist() if rule.reach else None
            for own, rule in zip(pages, prefix.rules, strict=True)
        ]
        for part in prefix.parts(HEAD_BYTES[self._pack], GROWTH, limit):
            keys, first = prefix.keys(part.stop), part.start * groups
            stored[first : len(keys)] = map(bool, holding.add(keys[first:]))
            for number, (own, held) in enumerate(zip(pages, whole, strict=True)):
                chunks = [chunk for chunk in part if not held or held[chunk]]
                if positions := [at for chunk in chunks if not stored[at := chunk * groups + number]]:
                    yield own, positions, [keys[at] for at in positions]


def _reserve(holding: Holding, keys: list[bytes], outline: Outline, kv_bytes: int, deadline: float) -> list[Place]:
    """Room for as many of the chunks as there is, or will be once other copies have ended."""
    places: list[Place] = []
    while True:
        more, busy = holding.reserve(keys[len(places) :], outline.sizes[len(places) :], kv_bytes, outline.details)
        places += more
        if len(places) == len(keys) or not busy or time.monotonic() > deadline:
            return places
        time.sleep(BUSY_POLL_SECONDS)
