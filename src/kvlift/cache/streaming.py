"""Loads from below host memory. The store reads and checks a window ahead, while each part that has come is copied.

A part is leased only while it is copied, so the prefix may be larger than the arena.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

from kvlift.cache.link import Attachment
from kvlift.cache.prefix import Pages, Prefix
from kvlift.cache.runs import Run
from kvlift.store.client import POLL_SECONDS, Holding
from kvlift.store.promotion import MAX_WINDOW
from kvlift.store.protocol import FLAGS, Probe, Touch
from kvlift.tiers.guard import DEADLINE_SECONDS
from kvlift.transfer.chunk import Stored
from kvlift.transfer.mover import Mover, Read

STALL_SECONDS = DEADLINE_SECONDS + 2
MAX_AHEAD = 1024

Position = tuple[int, int]
"""A run, and a chunk in it."""


class Stream:
    def __init__(self, attached: Attachment, mover: Mover, layers: range | None, fence: object) -> None:
        self._store, self._mover, self._inspect = attached.store, mover, attached.inspect
        self._layers, self._fence = layers, fence

    def whole(self, runs: Sequence[Run], request: str) -> bool:
        """Load all of these, and say whether that worked."""
        order = [(number, chunk) for number, run in enumerate(runs) for chunk in range(len(run.keys))]
        layer_ids = [range(len(run.batch.format.segments)) for run in runs]
        return len(self._load(runs, layer_ids, order, request)) == len(order)

    def hit(self, prefix: Prefix, pages: Sequence[Pages]) -> dict[str, int]:
        """Load the longest hit whose chunks turn out to be good. Returns its tokens by tier."""
        keys, groups, held = prefix.keys(prefix.chunks), len(pages), [own.held for own in pages]
        runs = [Run(own.batch(slice(None)), keys[number::groups]) for number, own in enumerate(pages)]
        stored, tiers = bytearray(self._store.ask(Probe(keys), bytes)), dict[int, str]()
        # A bad chunk shortens the hit, and a shorter hit needs an earlier window.
        while missing := sorted({*chain(*prefix.needed(hit := prefix.hit(stored, held)))}.difference(tiers)):
            order = [(at % groups, at // groups) for at in missing]
            loaded = self._load(runs, [track.layer_ids for track in prefix.tracks], order)
            tiers.update(zip(missing, loaded, strict=False))
            if len(loaded) < len(missing):
                stored[missing[len(loaded)]] = 0
        needed = sorted(chain(*prefix.needed(hit)))
        self._store.tell(Touch([keys[at] for at in needed]))
        # A chunk counts for the lowest tier that any of its groups came from.
        by_chunk = dict.fromkeys(range(hit), "host")
        by_chunk |= {at // groups: tiers[at] for at in sorted(needed, key=lambda at: FLAGS[tiers[at]])}
        if needed and all(rule.reach for rule in prefix.rules):
            by_chunk |= dict.fromkeys(range(needed[0] // groups), by_chunk[needed[0] // groups])
        return {tier: chunks * prefix.rules[0].chunk_tokens for tier, chunks in Counter(by_chunk.values()).items()}

    def _load(
        self, runs: Sequence[Run], layer_ids: Sequence[Sequence[int]], order: list[Position], request: str = ""
    ) -> list[str]:
        """The tier of each chunk that was loaded, up to the first that can't be."""
        keys, tiers = [runs[number].keys[chunk] for number, chunk in order], list[str]()
        ahead = min(MAX_AHEAD, 2 * MAX_WINDOW // min(run.batch.format.least_size[True] for run in runs) + 2)
        moved = time.monotonic()
        while (done := len(tiers)) < len(keys):
            with Holding(self._store, spin=False) as holding:
                places, sources, gone = holding.fetch(keys[done : done + ahead], request)
                parts: dict[int, dict[int, Stored]] = defaultdict(dict)
                for (number, chunk), place, source in zip(
                    order[done : done + len(places)], places, sources, strict=True
                ):
                    if not (found := self._inspect(runs[number].batch.format, place, runs[number].keys[chunk])):
                        gone = True
                        break
                    parts[number][chunk] = found
                    tiers.append(source)
                if parts:
                    reads = [
                        Read(runs[n].select([*own]).batch, [*own.values()], layer_ids[n]) for n, own in parts.items()
                    ]
                    self._mover.load(reads, self._layers, self._fence).wait()
                    moved = time.monotonic()
            if gone or time.monotonic() > moved + STALL_SECONDS:
                break
            if not parts:
                time.sleep(POLL_SECONDS)
        return tiers
