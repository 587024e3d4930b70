"""Loads: found and enqueued by the calling thread, and seen to their end by another."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import numpy as np

from kvlift.cache.link import Attachment, Link
from kvlift.cache.prefix import Pages, Prefix
from kvlift.stats import Counters
from kvlift.store.client import StoreDown
from kvlift.store.protocol import Discard, Lease, Leased, Probe, Release
from kvlift.transfer.mover import DeviceError, Mover, Read, Transfer
from kvlift.transfer.places import Places

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Loaded:
    tokens: int = 0
    by_tier: dict[str, int] = field(default_factory=dict)
    """The tokens that each tier served. Tiers that served none are left out."""


class Loading(Future[Loaded]):
    """A load under way. Its result is final: only a failing device makes that less than `tokens`."""

    def __init__(self) -> None:
        super().__init__()
        # A copy can't be called back, so neither can its future.
        self.set_running_or_notify_cancel()
        self.tokens = 0
        self._transfer: Transfer | None = None

    def wait_layer(self, layer: int) -> None:
        """Make the current CUDA stream wait until this layer has arrived. For CPU KV, block until then."""
        if transfer := self._transfer:
            transfer.wait_layer(layer)


class Loader:
    def __init__(self, link: Link, mover: Mover, counters: Counters) -> None:
        self._link, self._mover, self._counters = link, mover, counters
        self._finisher = ThreadPoolExecutor(1, "kvlift-load")

    def start(self, prefix: Prefix, pages: Sequence[Pages], layers: range | None) -> Loading:
        loading = Loading()
        try:
            with ExitStack() as holding:
                attached = holding.enter_context(self._link.use())
                hit, reads = self._lease(attached, prefix, pages, holding)
                if hit:
                    loading._transfer = self._mover.load(reads, layers)
                    loading.tokens = hit * prefix.rules[0].chunk_tokens
                    self._finisher.submit(self._finish, loading, reads, holding.pop_all())
                    return loading
        except StoreDown:
            pass
        except DeviceError as error:
            self._fault(error)
        loading.set_result(Loaded())
        return loading

    def close(self) -> None:
        self._finisher.shutdown()

    def _lease(
        self, attached: Attachment, prefix: Prefix, pages: Sequence[Pages], holding: ExitStack
    ) -> tuple[int, list[Read]]:
        """Lease the longest hit whose chunks are sound."""
        store = attached.store
        stored = bytearray(store.ask(Probe(prefix.keys), bytes))
        held = [own.held for own in pages]
        while hit := prefix.hit(stored, held):
            needed = prefix.needed(hit)
            leased = store.ask(Lease(prefix.keys_at(needed)), Leased)
            holding.callback(store.tell, Release(leased.lease, commit=False))
            places = Places.parse(leased.places)
            # A chunk may have been evicted since the probe.
            lost = needed[~places.found].tolist()
            reads = []
            chunks, groups = np.divmod(needed, len(pages))
            for number, (track, own) in enumerate(zip(prefix.tracks, pages, strict=True) if not lost else ()):
                mine = np.flatnonzero(groups == number)
                at = places[mine]
                extents, sound = track.format.read_headers(attached.arena, at, prefix.keys_at(needed[mine]))
                reads.append(Read(own.batch(chunks[mine]), at, extents, track.layer_ids))
                for position in needed[mine[~sound]].tolist():
                    store.tell(Discard(prefix.keys[position]))
                    self._fault("a stored chunk's header is damaged")
                    lost.append(position)
            if not lost:
                return hit, reads
            for position in lost:
                stored[position] = 0
        return 0, []

    def _finish(self, loading: Loading, reads: Sequence[Read], holding: ExitStack) -> None:
        """`reads` keeps the target tensors alive until here."""
        assert loading._transfer
        loaded = Loaded()
        try:
            # If the store has died meanwhile, the bytes came from our own mapping and are good all the same.
            with suppress(StoreDown), holding:
                loading._transfer.wait()
                loaded = Loaded(loading.tokens, {"host": loading.tokens})
        except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its miss
            self._fault(error)
        loading._transfer = None
        self._counters.add(loaded_tokens=loaded.tokens)
        loading.set_result(loaded)

    def _fault(self, problem: object) -> None:
        self._counters.add(errors=1)
        log.warning("kvlift could not load a prefix whole: %s", problem)
