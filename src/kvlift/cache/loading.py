"""Loads: found and enqueued by the calling thread, and seen to their end by whoever waits first."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from kvlift.cache.link import Attachment, Link
from kvlift.cache.prefix import Pages, Prefix
from kvlift.stats import Counters
from kvlift.store.client import Holding, StoreDown
from kvlift.store.protocol import Discard, Probe
from kvlift.transfer.chunk import Stored
from kvlift.transfer.mover import DeviceError, Mover, Read, Transfer
from kvlift.units import MIB

# The link idles until the first chunks are found, so a head goes first and the rest is found in its shadow.
HEAD_BYTES, GROWTH = 96 * MIB, 12

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Loaded:
    tokens: int = 0
    by_tier: dict[str, int] = field(default_factory=dict)
    """The tokens that each tier served. Tiers that served none are left out."""


class Loading(Future[Loaded]):
    """A load under way, of `tokens` tokens. Its result is final: only a failing device makes that fewer."""

    def __init__(self) -> None:
        super().__init__()
        # A copy can't be called back, so neither can its future.
        self.set_running_or_notify_cancel()
        self.tokens = 0
        self._transfers: list[Transfer] = []
        self._finish: Callable[[bool], None] | None = None
        self._finishing = threading.Lock()

    def wait_layer(self, layer: int) -> None:
        """Make the current CUDA stream wait until this layer has arrived. For CPU KV, block until then."""
        for transfer in self._transfers:
            transfer.wait_layer(layer)

    def result(self, timeout: float | None = None) -> Loaded:
        # Whoever waits anyway sees the load to its end, which spares waking two threads in turn.
        if timeout is None and (finish := self._finish):
            finish(True)
        return super().result(timeout)


class Loader:
    def __init__(self, link: Link, mover: Mover, counters: Counters) -> None:
        self._link, self._mover, self._counters = link, mover, counters
        self._finisher = ThreadPoolExecutor(1, "kvlift-load")

    def start(self, prefix: Prefix, pages: Sequence[Pages], layers: range | None) -> Loading:
        loading = Loading()
        try:
            with ExitStack() as held:
                attached = held.enter_context(self._link.use())
                holding = held.enter_context(Holding(attached.store))
                with ExitStack() as on_failure:
                    for hit, transfer in self._enqueue(attached, holding, prefix, pages, layers):
                        on_failure.callback(transfer.wait)
                        loading._transfers.append(transfer)
                        loading.tokens = hit * prefix.rules[0].chunk_tokens
                    on_failure.pop_all()
                if loading.tokens:
                    loading._finish = partial(self._finish, loading, pages, held.pop_all())
                    self._finisher.submit(loading._finish, False)
                    return loading
        except StoreDown:
            pass
        except DeviceError as error:
            self._fault(error)
        missed = Loading()
        missed.set_result(Loaded())
        return missed

    def close(self) -> None:
        self._finisher.shutdown()

    def _enqueue(
        self, attached: Attachment, holding: Holding, prefix: Prefix, pages: Sequence[Pages], layers: range | None
    ) -> Iterator[tuple[int, Transfer]]:
        """Start the load in parts, and yield the hit so far with each."""
        # Which chunks a window or a state needs depends on where the hit ends, so that has to be known first.
        from_the_head = not any(rule.reach for rule in prefix.rules)
        fence = self._mover.fence()
        for part in prefix.parts(HEAD_BYTES, GROWTH) if from_the_head and not layers else [range(prefix.chunks)]:
            keys = prefix.keys(part.stop)
            stored = b"\1" * len(keys) if from_the_head else attached.store.ask(Probe(keys), bytes)
            hit, reads = self._lease(attached, holding, prefix, pages, part, bytearray(stored))
            if hit > part.start:
                yield hit, self._mover.load(reads, layers, fence)
            if hit < part.stop:
                return

    def _lease(
        self,
        attached: Attachment,
        holding: Holding,
        prefix: Prefix,
        pages: Sequence[Pages],
        part: range,
        stored: bytearray,
    ) -> tuple[int, list[Read]]:
        """Lease the longest hit whose chunks are really there. `stored` flags the keys that may be."""
        keys, held, groups = prefix.keys(part.stop), [own.held for own in pages], len(pages)
        found: dict[int, Stored] = {}
        shortened = True
        while shortened:
            hit, shortened = prefix.hit(stored, held), False
            needed = prefix.needed(hit, part.start)
            unknown = sorted({*chain(*needed)}.difference(found))
            for at, place in zip(unknown, holding.add([keys[at] for at in unknown]), strict=True):
                if place and (chunk := pages[at % groups].format.inspect(attached.arena, place, keys[at])):
                    found[at] = chunk
                    continue
                stored[at], shortened = 0, True
                if place:
                    attached.store.tell(Discard(keys[at]))
                    self._fault("a stored chunk's header is damaged")
        return hit, [
            Read(own.batch(slice(hit - len(ats), hit)), [found[at] for at in ats], track.layer_ids)
            for track, own, ats in zip(prefix.tracks, pages, needed, strict=True)
        ]

    def _finish(self, loading: Loading, pages: Sequence[Pages], held: ExitStack, spin: bool) -> None:
        """Wait for the load, and end it unless another thread has. `pages` keeps its tensors alive until then."""
        problem = None
        # The last one ends last, and so ends the wait even if an earlier one has failed.
        try:
            for transfer in reversed(loading._transfers):
                transfer.wait(spin)
        except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its miss
            problem = error
        if not loading._finishing.acquire(blocking=False):
            return
        loading._finish = None
        if problem:
            self._fault(problem)
        loaded = Loaded() if problem else Loaded(loading.tokens, {"host": loading.tokens})
        try:
            # If the store has died meanwhile, the bytes came from our own mapping and are good all the same.
            with suppress(StoreDown):
                held.close()
        finally:
            self._counters.add(loaded_tokens=loaded.tokens)
            loading.set_result(loaded)

    def _fault(self, problem: object) -> None:
        self._counters.add(errors=1)
        log.warning("kvlift could not load a prefix whole: %s", problem)
