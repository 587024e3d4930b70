"""Saves, one at a time, off the calling thread unless that waits for the result.

A save goes in batches: while one crosses the link, the next is measured and gets its room from the
store. So every chunk gets exactly the room it needs, and only the first batch keeps the link waiting.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from typing import Generic, TypeVar

from kvlift.cache.jobs import Job, Worker
from kvlift.cache.link import Link
from kvlift.cache.prefix import Pages, Prefix
from kvlift.cache.runs import Run
from kvlift.metrics import Recorder
from kvlift.planner import NOT_HELD
from kvlift.store.client import DEADLINE_SECONDS, Holding, StoreDown
from kvlift.store.protocol import MAX_KEYS, Place
from kvlift.transfer.chunk import MAX_CHUNK
from kvlift.transfer.mover import Mover
from kvlift.transfer.outline import Outline
from kvlift.units import MIB

# The first batch is just large enough for the second to be ready when it has crossed, and so on.
# Packed, it crosses sooner and the next takes longer.
HEAD_BYTES, GROWTH = {False: 40 * MIB, True: 48 * MIB}, 1.4
BUSY_POLL_SECONDS = 0.005
SPILL_SECONDS = 0.025

T = TypeVar("T")

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Saved:
    tokens: int = 0
    """What a lookup of the prefix would now find, including what was stored before, if the disk's quota allows."""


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


Missing = Callable[[Holding, set[bytes]], Iterator[Run]]
"""Yields the batches that aren't stored, head first, and adds the keys of what is stored to the set.

That is leased too, so that a prefix's head is never evicted to make room for its own tail.
"""


class Saver:
    def __init__(self, link: Link, mover: Mover, metrics: Recorder, pack: bool) -> None:
        self._link, self._mover, self._metrics, self._pack = link, mover, metrics, pack
        self._worker = Worker("kvlift-save")
        self._one_at_a_time = threading.Lock()

    def start(self, prefix: Prefix, pages: Sequence[Pages]) -> Job[Saved]:
        """Save a prefix, waiting a while for a store and for room if need be."""

        def outcome(stored: set[bytes]) -> Saved:
            flags = bytes(map(stored.__contains__, prefix.keys(prefix.chunks)))
            return Saved(prefix.hit(flags) * prefix.rules[0].chunk_tokens)

        missing = partial(self._missing_of_prefix, prefix, pages)
        job = self._job(missing, prefix.chunks * len(pages), self._mover.fence(), DEADLINE_SECONDS, outcome, Saved())
        self._worker.add(job)
        return job

    def start_runs(self, runs: Sequence[Run], fence: object) -> Job[bool]:
        """Save chunks that were planned elsewhere, or drop them at once. The result says whether all are stored."""
        self._worker.add(job := self._job_of_runs(runs, fence, hurried=False))
        return job

    def save_runs(self, runs: Sequence[Run], fence: object) -> bool:
        """Likewise, but on this thread and as quickly as can be, at some cost to the others."""
        self._link.wake()
        return self._job_of_runs(runs, fence, hurried=True).result()

    def flush(self) -> None:
        self._worker.flush()

    def close(self) -> None:
        self._worker.close()

    def _job_of_runs(self, runs: Sequence[Run], fence: object, hurried: bool) -> Job[bool]:
        # Where nobody waits, large batches are better than an early start: they cost the engine less.
        head = HEAD_BYTES[self._pack] if hurried else MAX_CHUNK
        keys, missing = [key for run in runs for key in run.keys], partial(self._missing_of_runs, runs, head)
        return self._job(missing, len(keys), fence, 0, lambda got: got.issuperset(keys), False, spin=hurried)

    def _job(
        self,
        missing: Missing,
        chunks: int,
        fence: object,
        patience: float,
        outcome: Callable[[set[bytes]], T],
        failed: T,
        spin: bool = True,
    ) -> Job[T]:
        deadline = time.monotonic() + patience

        def run(awaited: bool) -> T:
            reason = "store_down"
            try:
                # A store that has only just died is noticed now, and its successor deserves a try.
                for _ in range(2):
                    with (
                        self._one_at_a_time,
                        suppress(StoreDown),
                        self._link.use(deadline - time.monotonic()) as attached,
                        Holding(attached.store, spin) as holding,
                    ):
                        return self._save(holding, missing, outcome, fence, patience, deadline, awaited)
            except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its blocks back
                reason = "error"
                self._metrics.record("errors", 1)
                log.warning("kvlift dropped a save: %s", error)
            self._metrics.record("dropped_chunks", chunks, reason)
            return failed

        return Job(run, failed)

    def _save(
        self,
        holding: Holding,
        find: Missing,
        outcome: Callable[[set[bytes]], T],
        fence: object,
        patience: float,
        deadline: float,
        awaited: bool,
    ) -> T:
        stored: set[bytes] = set()
        saved = packed = dropped = moved = 0
        missing, last, holds_any = _Ahead(find(holding, stored)), None, True
        spilled, most = time.monotonic(), MAX_KEYS
        try:
            for run in missing:
                while run.keys and not dropped:
                    batch, keys = run if len(run.keys) <= most else run.select(slice(most))
                    holding.expect(len(keys) * batch.format.least_size[self._pack])
                    outline, write = self._mover.stage(batch, keys, self._pack, fence, missing.fetch)
                    places, spills = _reserve(holding, keys, outline, batch.format.kv_bytes, deadline, holds_any)
                    if places:
                        last, holds_any = write(places), True
                        packed += sum(outline.packed[: len(places)])
                    stored.update(keys[: len(places)])
                    saved += len(places)
                    moved += len(places) * batch.format.kv_bytes
                    run, short = run.select(slice(len(places), None)), len(places) < len(keys)
                    # What found no room is staged again, so the next batch is not much larger than what did.
                    if places and (short or len(keys) == most):
                        most = 2 * len(places)
                    # What is committed starts for the disk, and then makes room: the prefix may exceed the arena.
                    if spills and patience and holds_any and (short or time.monotonic() > spilled + SPILL_SECONDS):
                        if last:
                            last.wait(spin=awaited)
                        holding.commit(patient=True, goes_on=True)
                        holds_any, spilled = False, time.monotonic()
                        deadline = spilled + patience
                    elif short:
                        break
                dropped += len(run.keys)
            result = outcome(stored)
        finally:
            if last:
                last.wait(spin=awaited)
        holding.commit(patient=patience > 0)
        self._metrics.record("moved_bytes", moved, "save")
        self._metrics.record("saved_chunks", packed, "packed")
        self._metrics.record("saved_chunks", saved - packed, "raw")
        self._metrics.record("dropped_chunks", dropped, "no_room")
        return result

    def _missing_of_prefix(
        self, prefix: Prefix, pages: Sequence[Pages], holding: Holding, stored: set[bytes]
    ) -> Iterator[Run]:
        limit = min(self._mover.batch_limit(own.batch(slice(0))) for own in pages)
        whole = [
            (own.blocks != NOT_HELD).all(1).tolist() if rule.reach else None
            for own, rule in zip(pages, prefix.rules, strict=True)
        ]
        for part in prefix.parts(HEAD_BYTES[self._pack], GROWTH, limit):
            keys = prefix.keys(part.stop, part.start)
            stored.update(compress(keys, holding.add(keys)))
            for number, (own, held) in enumerate(zip(pages, whole, strict=True)):
                named = zip(part, keys[number :: len(pages)], strict=True)
                if absent := {chunk: key for chunk, key in named if key not in stored and (not held or held[chunk])}:
                    yield Run(own.batch([*absent]), [*absent.values()])

    def _missing_of_runs(self, runs: Sequence[Run], head: int, holding: Holding, stored: set[bytes]) -> Iterator[Run]:
        for run in runs:
            stored.update(compress(run.keys, holding.add(run.keys)))
            absent = run.select([n for n, key in enumerate(run.keys) if key not in stored])
            yield from absent.pieces(head, GROWTH, self._mover.batch_limit(run.batch))


def _reserve(
    holding: Holding, keys: list[bytes], outline: Outline, kv_bytes: int, deadline: float, holds_any: bool
) -> tuple[list[Place], bool]:
    """Room for as many of the chunks as there is, or will be once other copies have ended.

    Also whether the store spills, in which case giving up what the lease holds is the way to more.
    """
    places: list[Place] = []
    while True:
        more, reserved = holding.reserve(keys[len(places) :], outline.sizes[len(places) :], kv_bytes, outline.details)
        places += more
        done = len(places) == len(keys) or (reserved.spills and (holds_any or places))
        if done or not reserved.busy or time.monotonic() > deadline:
            return places, reserved.spills
        time.sleep(BUSY_POLL_SECONDS)
