"""Loads: found and enqueued by the calling thread, so that they are on their way when the call returns."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from kvlift.cache.jobs import Job, Worker
from kvlift.cache.link import Attachment, Link
from kvlift.cache.prefix import Pages, Prefix
from kvlift.cache.runs import Run
from kvlift.cache.signals import guard
from kvlift.cache.streaming import Stream
from kvlift.errors import UsageError
from kvlift.metrics import Recorder
from kvlift.store.client import Holding, StoreDown
from kvlift.store.protocol import IN_HOST, Probe
from kvlift.transfer.chunk import Stored
from kvlift.transfer.mover import DeviceError, Mover, Read, Transfer
from kvlift.units import MIB

# The link idles until the first chunks are found, so a head goes first and the rest is found in its shadow.
HEAD_BYTES, GROWTH = 64 * MIB, 16
NO_LAYER = -1

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Loaded:
    tokens: int = 0
    by_tier: dict[str, int] = field(default_factory=dict)
    """The tokens that each tier served. Tiers that served none are left out."""


class Loading(Job[Loaded]):
    """A load under way, of `tokens` tokens. Its result is final: a failing device or disk makes that fewer."""

    def __init__(
        self, finish: Callable[[bool], Loaded], tokens: int, transfers: Sequence[Transfer], layers: range | None
    ) -> None:
        super().__init__(finish, Loaded())
        self.tokens = tokens
        self._transfers, self._layers = transfers, layers

    def wait_layer(self, layer: int) -> None:
        """Make the current CUDA stream wait until this layer has arrived. For CPU KV, block until then."""
        if self._layers and layer not in self._layers:
            raise UsageError(f"layer {layer!r} is not among those loaded, {self._layers}")
        # What comes from below comes by the chunk, so no layer is whole before the end.
        if not self._transfers:
            self.result()
        # A failure is for the result to report.
        with guard, suppress(DeviceError):
            for transfer in self._transfers:
                transfer.wait_layer(layer)

    def _precede_stream(self) -> None:
        """Order the caller's further work on the device behind the whole load."""
        self._transfers[-1].wait_layer(NO_LAYER)


Enqueue = Callable[[Attachment, Holding], Iterator[tuple[int, Transfer]]]
"""Starts a load in parts, and yields the tokens so far with each."""


class Loader:
    def __init__(self, link: Link, mover: Mover, metrics: Recorder) -> None:
        self._link, self._mover, self._metrics = link, mover, metrics
        self._finisher = Worker("kvlift-load")
        # One at a time, since each fills the disk's queue by itself.
        self._streamer = Worker("kvlift-stream")

    def start(self, prefix: Prefix, pages: Sequence[Pages], layers: range | None) -> Loading:
        """Load the longest hit that there is."""
        if tokens := self._hit_from_below(prefix, pages):
            fence = self._mover.fence()
            return self._stream(partial(self._stream_hit, prefix, pages), tokens, layers, fence)
        return self._start(partial(self._enqueue_hit, prefix, pages, layers), pages, layers)

    def start_runs(self, runs: Sequence[Run], tokens: int, fence: object, streamed: bool, request: str = "") -> Loading:
        """Load a hit of `tokens` that was planned elsewhere. If one chunk is missing, it has none."""
        if streamed:
            return self._stream(lambda own: {"below": tokens} if own.whole(runs, request) else {}, tokens, None, fence)
        return self._start(partial(self._enqueue_runs, runs, tokens, fence), (), None)

    def close(self) -> None:
        self._finisher.close()
        self._streamer.close()

    def _hit_from_below(self, prefix: Prefix, pages: Sequence[Pages]) -> int:
        """The tokens of the longest hit, unless host memory has all of it."""
        with suppress(StoreDown), self._link.use() as attached:
            if attached.store.welcome.layered:
                flags = attached.store.ask(Probe(prefix.keys(prefix.chunks)), bytes)
                hit = prefix.hit(flags, [own.held for own in pages])
                if any(max(flags[ats.start : ats.stop : ats.step], default=0) > IN_HOST for ats in prefix.needed(hit)):
                    return hit * prefix.rules[0].chunk_tokens
        return 0

    def _stream(
        self, load: Callable[[Stream], dict[str, int]], tokens: int, layers: range | None, fence: object
    ) -> Loading:
        def run(awaited: bool) -> Loaded:
            try:
                with self._link.use() as attached:
                    by_tier = load(Stream(attached, self._mover, layers, fence))
                return Loaded(sum(by_tier.values()), by_tier)
            except StoreDown:
                pass
            except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its miss
                self._fault(error)
            return Loaded()

        loading = Loading(run, tokens, [], layers)
        self._streamer.add(loading)
        return loading

    def _stream_hit(self, prefix: Prefix, pages: Sequence[Pages], stream: Stream) -> dict[str, int]:
        by_tier = stream.hit(prefix, pages)
        for tier, tokens in by_tier.items():
            self._metrics.record("loaded_tokens", tokens, tier)
        return by_tier

    def _start(self, enqueue: Enqueue, pages: Sequence[Pages], layers: range | None) -> Loading:
        try:
            with ExitStack() as held:
                attached = held.enter_context(self._link.use())
                holding = held.enter_context(Holding(attached.store))
                transfers = []
                with ExitStack() as on_failure:
                    for so_far, transfer in enqueue(attached, holding):
                        on_failure.callback(transfer.wait)
                        transfers.append(transfer)
                        tokens = so_far
                    on_failure.pop_all()
                if transfers:
                    loading = Loading(
                        partial(self._finish, tokens, transfers, pages, held.pop_all()), tokens, transfers, layers
                    )
                    self._finisher.add(loading)
                    return loading
        except StoreDown:
            pass
        except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its miss
            self._fault(error)
        missed = Loading(lambda _: Loaded(), 0, [], layers)
        missed.result()
        return missed

    def _enqueue_runs(
        self, runs: Sequence[Run], tokens: int, fence: object, attached: Attachment, holding: Holding
    ) -> Iterator[tuple[int, Transfer]]:
        pieces = [piece for run in runs for piece in run.pieces(HEAD_BYTES, GROWTH)]
        for number, (batch, keys) in enumerate(pieces, 1):
            found = map(partial(attached.inspect, batch.format), holding.add(keys), keys)
            if len(chunks := [*filter(None, found)]) < len(keys):
                return
            read = Read(batch, chunks, range(len(batch.format.segments)))
            yield tokens * (number == len(pieces)), self._mover.load([read], None, fence)

    def _enqueue_hit(
        self, prefix: Prefix, pages: Sequence[Pages], layers: range | None, attached: Attachment, holding: Holding
    ) -> Iterator[tuple[int, Transfer]]:
        # Which chunks a window or a state needs depends on where the hit ends, so that has to be known first.
        from_the_head = not any(rule.reach for rule in prefix.rules)
        fence = self._mover.fence()
        for part in prefix.parts(HEAD_BYTES, GROWTH) if from_the_head and not layers else [range(prefix.chunks)]:
            keys = prefix.keys(part.stop)
            stored = b"\1" * len(keys) if from_the_head else attached.store.ask(Probe(keys), bytes)
            hit, reads = self._lease(attached, holding, prefix, pages, part, keys, bytearray(stored))
            if hit > part.start:
                yield hit * prefix.rules[0].chunk_tokens, self._mover.load(reads, layers, fence)
            if hit < part.stop:
                return

    def _lease(
        self,
        attached: Attachment,
        holding: Holding,
        prefix: Prefix,
        pages: Sequence[Pages],
        part: range,
        keys: list[bytes],
        stored: bytearray,
    ) -> tuple[int, list[Read]]:
        """Lease the longest hit whose chunks are really there. `stored` flags the keys that may be."""
        held, groups = [own.held for own in pages], len(pages)
        found: dict[int, Stored] = {}
        shortened = True
        while shortened:
            hit, shortened = prefix.hit(stored, held), False
            needed = prefix.needed(hit, part.start)
            unknown = sorted({*chain(*needed)}.difference(found))
            for at, place in zip(unknown, holding.add([keys[at] for at in unknown]), strict=True):
                if chunk := attached.inspect(pages[at % groups].format, place, keys[at]):
                    found[at] = chunk
                else:
                    stored[at], shortened = 0, True
        return hit, [
            Read(own.batch(slice(hit - len(ats), hit)), [found[at] for at in ats], track.layer_ids)
            for track, own, ats in zip(prefix.tracks, pages, needed, strict=True)
        ]

    def _finish(
        self, tokens: int, transfers: list[Transfer], pages: Sequence[Pages], held: ExitStack, awaited: bool
    ) -> Loaded:
        """`pages` keep the target tensors alive. A planned load has none, and its planner counts its tokens."""
        try:
            # If the store has died meanwhile, the bytes came from our own mapping and are good all the same.
            with held:
                # The last one first: on a GPU it ends last, so nothing is under way any more if a wait raises.
                for transfer in reversed(transfers):
                    transfer.wait(spin=awaited)
        except Exception as error:  # noqa: BLE001 - whatever failed, the caller must get its miss
            self._fault(error)
            return Loaded()
        if pages:
            self._metrics.record("loaded_tokens", tokens, "host")
        return Loaded(tokens, {"host": tokens})

    def _fault(self, problem: object) -> None:
        self._metrics.record("errors", 1)
        log.warning("kvlift could not load a prefix whole: %s", problem)
