"""Saves, one at a time on their own thread.

A save goes in batches, three at once: while one crosses the link, the next gets its room from the
store and a third is measured. So every chunk gets exactly the room it needs, and the link never waits.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np

from kvlift.cache.link import Attachment, Link
from kvlift.cache.prefix import NOT_HELD, Pages, Prefix
from kvlift.stats import Counters
from kvlift.store.client import DEADLINE_SECONDS, StoreDown
from kvlift.store.protocol import Lease, Leased, Probe, Release, Reserve, Reserved
from kvlift.transfer.chunk import ChunkFormat, Extents
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import DeviceError, Mover, Staged, Transfer
from kvlift.transfer.places import Places

BUSY_POLL_SECONDS = 0.005
# The link idles until the first batch is under way, so that one is this much smaller than the rest.
RAMP = 4

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Saved:
    tokens: int = 0
    """What a lookup of the prefix would now find, including what was stored before."""


@dataclass(frozen=True)
class _Written:
    format: ChunkFormat
    keys: list[bytes]
    places: Places
    extents: Extents
    transfer: Transfer

    def finish(self, arena: Array) -> None:
        self.transfer.wait()
        self.format.write_headers(arena, self.places, self.extents, self.keys)


class Saver:
    def __init__(self, link: Link, mover: Mover, counters: Counters, pack: bool) -> None:
        self._link, self._mover, self._counters, self._pack = link, mover, counters, pack
        self._worker = ThreadPoolExecutor(1, "kvlift-save")

    def start(self, prefix: Prefix, pages: Sequence[Pages]) -> Future[Saved]:
        future: Future[Saved] = Future()
        future.set_running_or_notify_cancel()
        try:
            fence = self._mover.fence()
        except DeviceError as error:
            self._fault(error)
            self._drop(future, prefix)
        else:
            self._worker.submit(self._run, future, prefix, pages, fence, time.monotonic() + DEADLINE_SECONDS)
        return future

    def flush(self) -> None:
        self._worker.submit(lambda: None).result()

    def close(self) -> None:
        self._worker.shutdown()

    def _run(
        self, future: Future[Saved], prefix: Prefix, pages: Sequence[Pages], fence: object, deadline: float
    ) -> None:
        saved = None
        try:
            # A store that died while we were idle is only noticed now, and its successor deserves a try.
            for _ in range(2):
                with suppress(StoreDown), self._link.use(deadline - time.monotonic()) as attached:
                    saved = self._save(attached, prefix, pages, fence, deadline)
                    break
        except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its blocks back
            self._fault(error)
        if saved:
            future.set_result(saved)
        else:
            self._drop(future, prefix)

    def _fault(self, error: Exception) -> None:
        self._counters.add(errors=1)
        log.warning("kvlift dropped a save: %s", error)

    def _drop(self, future: Future[Saved], prefix: Prefix) -> None:
        self._counters.add(dropped_chunks=len(prefix.keys))
        future.set_result(Saved())

    def _save(
        self, attached: Attachment, prefix: Prefix, pages: Sequence[Pages], fence: object, deadline: float
    ) -> Saved:
        store = attached.store
        # The lease also keeps the head that is already stored from being evicted for its own tail.
        leased = store.ask(Lease(prefix.keys), Leased)
        wanted = ~Places.parse(leased.places).found.reshape(-1, len(pages))
        wanted &= np.column_stack([(own.blocks != NOT_HELD).all(1) for own in pages])
        written: list[_Written] = []
        complete = False
        try:
            with ExitStack() as copies:
                for format, keys, staged in self._stage_ahead(prefix, pages, wanted, fence):
                    extents = staged.extents()
                    places = self._reserve(attached, leased.lease, format, keys, extents, deadline)
                    if count := len(places):
                        written.append(_Written(format, keys[:count], places, extents[:count], staged.write(places)))
                        copies.callback(written[-1].transfer.wait)
                    if count < len(keys):
                        break
                    if len(written) > 1:
                        written[-2].finish(attached.arena)
                for batch in written[-2:]:
                    batch.finish(attached.arena)
            complete = True
        finally:
            store.tell(Release(leased.lease, commit=complete))
        hit = prefix.hit(store.ask(Probe(prefix.keys), bytes))
        count = sum(len(batch.keys) for batch in written)
        packed = sum(int(batch.extents.packed.sum()) for batch in written)
        self._counters.add(saved_chunks=count, raw_chunks=count - packed, dropped_chunks=int(wanted.sum()) - count)
        return Saved(hit * prefix.rules[0].chunk_tokens)

    def _stage_ahead(
        self, prefix: Prefix, pages: Sequence[Pages], wanted: Array, fence: object
    ) -> Iterator[tuple[ChunkFormat, list[bytes], Staged]]:
        """The batches of `wanted[chunk, group]`, head first. Each is staged before the one ahead is yielded."""
        limit = min(self._mover.batch_limit(own.format) for own in pages)
        remaining, size, ahead = np.flatnonzero(wanted.any(1)), max(1, limit // RAMP), None
        while len(remaining):
            some, remaining, size = remaining[:size], remaining[size:], limit
            for number, own in enumerate(pages):
                if len(chunks := some[wanted[some, number]]):
                    staged = self._mover.stage(own.batch(chunks), self._pack, fence)
                    if ahead:
                        yield ahead
                    ahead = own.format, prefix.keys_at(chunks * len(pages) + number), staged
        if ahead:
            yield ahead

    def _reserve(
        self,
        attached: Attachment,
        lease: int,
        format: ChunkFormat,
        keys: list[bytes],
        extents: Extents,
        deadline: float,
    ) -> Places:
        """Room for as many of the chunks as there is, or will be once other copies have ended."""
        sizes, places = extents.sizes.tolist(), b""
        while True:
            done = len(Places.parse(places))
            reserved = attached.store.ask(Reserve(lease, keys[done:], sizes[done:], format.kv_bytes), Reserved)
            found = Places.parse(places := places + reserved.places)
            if len(found) == len(keys) or not reserved.busy or time.monotonic() > deadline:
                return found
            time.sleep(BUSY_POLL_SECONDS)
