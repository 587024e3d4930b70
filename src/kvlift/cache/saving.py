"""Saves, one at a time on their own thread.

A save goes in batches: while one crosses the link, the next is measured and gets its room from the
store. So every chunk gets exactly the room it needs, and only the first batch keeps the link waiting.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from kvlift.cache.link import Link
from kvlift.cache.prefix import NOT_HELD, Pages, Prefix
from kvlift.stats import Counters
from kvlift.store.client import DEADLINE_SECONDS, Holding, StoreDown
from kvlift.store.protocol import Place
from kvlift.transfer.mover import DeviceError, Mover, Transfer
from kvlift.units import MIB

# The first batch is just large enough for the second to be ready when it has crossed, and so on.
HEAD_BYTES, GROWTH = 80 * MIB, 1.5
BUSY_POLL_SECONDS = 0.005

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Saved:
    tokens: int = 0
    """What a lookup of the prefix would now find, including what was stored before."""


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
                with (
                    suppress(StoreDown),
                    self._link.use(deadline - time.monotonic()) as attached,
                    Holding(attached.store) as holding,
                ):
                    saved = self._save(holding, prefix, pages, fence, deadline)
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
        self._counters.add(dropped_chunks=prefix.chunks * len(prefix.tracks))
        future.set_result(Saved())

    def _save(self, holding: Holding, prefix: Prefix, pages: Sequence[Pages], fence: object, deadline: float) -> Saved:
        stored = bytearray(prefix.chunks * len(pages))
        transfers: list[Transfer] = []
        saved = packed = dropped = 0
        with ExitStack() as copies:
            for own, positions, keys in self._missing(holding, prefix, pages, stored):
                if dropped:
                    dropped += len(keys)
                    continue
                if len(transfers) > 1:
                    transfers[-2].wait()
                batch = own.batch([at // len(pages) for at in positions])
                outline, write = self._mover.stage(batch, keys, self._pack, fence)
                if places := _reserve(holding, keys, outline.sizes, own.format.kv_bytes, deadline):
                    transfers.append(write(places))
                    copies.callback(transfers[-1].wait, True)
                for at in positions[: len(places)]:
                    stored[at] = 1
                saved += len(places)
                packed += sum(outline.packed[: len(places)])
                dropped += len(keys) - len(places)
            result = Saved(prefix.hit(stored) * prefix.rules[0].chunk_tokens)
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
        limit = min(self._mover.batch_limit(own.format) for own in pages)
        whole = [
            (own.blocks != NOT_HELD).all(1).tolist() if rule.reach else None
            for own, rule in zip(pages, prefix.rules, strict=True)
        ]
        for part in prefix.parts(HEAD_BYTES, GROWTH):
            keys, first = prefix.keys(part.stop), part.start * groups
            stored[first : len(keys)] = map(bool, holding.add(keys[first:]))
            for start in part[::limit]:
                for number, (own, held) in enumerate(zip(pages, whole, strict=True)):
                    chunks = [c for c in range(start, min(start + limit, part.stop)) if not held or held[c]]
                    if positions := [at for chunk in chunks if not stored[at := chunk * groups + number]]:
                        yield own, positions, [keys[at] for at in positions]


def _reserve(holding: Holding, keys: list[bytes], sizes: list[int], kv_bytes: int, deadline: float) -> list[Place]:
    """Room for as many of the chunks as there is, or will be once other copies have ended."""
    places: list[Place] = []
    while True:
        more, busy = holding.reserve(keys[len(places) :], sizes[len(places) :], kv_bytes)
        places += more
        if len(places) == len(keys) or not busy or time.monotonic() > deadline:
            return places
        time.sleep(BUSY_POLL_SECONDS)
