"""Lookups for an engine that can't recompute a failed load: all that they report is leased and checked already.

A claim keeps the arena mapped too, so its chunks can be loaded even if the store has died since.
"""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import numpy as np

from kvlift.cache.crew import Crew, room_for
from kvlift.cache.link import Attachment
from kvlift.cache.shares import Share
from kvlift.planner import Rule
from kvlift.store.client import POLL_SECONDS, Holding, LeaseRefused, StoreDown
from kvlift.store.protocol import IN_HOST, MAX_KEYS, Probe
from kvlift.transfer.chunk import Stored

FETCH_KEYS = 1024


def restorable(rules: Sequence[Rule], stored: Sequence[bytes]) -> list[int]:
    """Every length of hit, in chunks and ascending. For each rule, `stored` flags the chunks that exist."""
    ends = np.arange(1, len(stored[0]) + 1)
    whole = np.ones(len(ends), bool)
    for (chunk_tokens, _, reach), flags in zip(rules, stored, strict=True):
        gaps = np.cumsum(np.frombuffer(b"\1" + flags, np.uint8) == 0)
        whole &= gaps[1:] == gaps[0 if reach is None else np.maximum(0, ends * chunk_tokens - reach) // chunk_tokens]
    return [*ends[whole].tolist()]


class Claim:
    """A hold on what host memory has of some consecutive chunks, until `close`. For one thread."""

    def __init__(
        self, crew: Crew, shares: Sequence[Share], rules: Sequence[Rule], digests: Sequence[bytes], request: str = ""
    ) -> None:
        """`rules` are those of the `shares`. The `request` is for the tiers' logs."""
        self._crew, self._shares, self._rules, self._request = crew, shares, rules, request
        self._digests = digests[: MAX_KEYS // len(shares)]
        self._keys = [share.space + digest for digest in self._digests for share in shares]
        self._found: list[Stored | None] = [None] * len(self._keys)
        self._certain: list[int] = []
        self._answered = False
        self.offered = 0
        """The longest hit in any tier, if `take` asked the lower tiers."""
        self._held = ExitStack()
        self.close = self._held.close

    def take(self, tiers: dict[bytes, str], until: float | None, ranks: int = 1) -> list[int]:
        """Returns the lengths of hit that are now certain.

        Given a time, it waits `until` then for chunks from lower tiers, and notes each one's in `tiers`.
        The `ranks` that do so for one request may fill half of the arena between them.
        """
        with suppress(StoreDown, LeaseRefused), ExitStack() as held:
            attached = held.enter_context(self._crew.link.use())
            holding = held.enter_context(Holding(attached.store))
            self._lease(attached, holding, range(len(self._keys)))
            if until is not None and attached.store.welcome.layered:
                self._fetch(attached, holding, self._below(attached, len(attached.arena) // (2 * ranks)), tiers, until)
            self._certain, self._answered = self._lengths(bytes(map(bool, self._found))), True
            if self._certain:
                self._held.push(held.pop_all())
        return self._certain

    def why_no_more(self, offered: int) -> str:
        """Why `take` found no longer hit, given what the lower tiers have `offered`."""
        if not self._answered:
            return "store_down"
        hit, count = self._certain[-1] if self._certain else 0, len(self._shares)
        return "late" if offered > hit else "incomplete" if any(self._found[hit * count :][:count]) else "absent"

    def ending_at(self, digest: bytes) -> int:
        """The length of the certain hit whose last chunk this is, or 0."""
        return next((hit for hit in reversed(self._certain) if self._digests[hit - 1] == digest), 0)

    def chunks(self, number: int, hit: int) -> list[Stored]:
        """What share `number` loads for a hit of a length that `take` gave."""
        found = self._found[number :: len(self._shares)]
        return [*filter(None, found[self._rules[number].needed(hit).start : hit])]

    def tokens(self, hit: int, tiers: dict[bytes, str], skipped: int = 0) -> Counter[str]:
        """A hit's tokens by tier, less those `skipped` in its first chunk."""
        tokens = Counter[str]()
        for digest in self._digests[:hit]:
            tokens[tiers.get(digest, "host")] += self._rules[0].chunk_tokens - skipped
            skipped = 0
        return tokens

    def _lengths(self, flags: bytes) -> list[int]:
        return restorable(self._rules, [flags[number :: len(self._shares)] for number in range(len(self._shares))])

    def _lease(self, attached: Attachment, holding: Holding, positions: Sequence[int]) -> None:
        for at, place in zip(positions, holding.add([self._keys[at] for at in positions]), strict=True):
            self._found[at] = attached.inspect(self._shares[at % len(self._shares)].format, place, self._keys[at])

    def _below(self, attached: Attachment, room: int) -> list[int]:
        """The chunks that must come up for the longest hit that fits in `room`."""
        flags, count = attached.store.ask(Probe(self._keys), bytes), len(self._shares)
        lengths = self._lengths(flags)
        self.offered = lengths[-1] if lengths else 0
        if not (fitting := bisect_right(lengths, room, key=self._room)):
            return []
        needed = (
            chunk * count + number
            for number, rule in enumerate(self._rules)
            for chunk in rule.needed(lengths[fitting - 1])
        )
        return sorted(at for at in needed if flags[at] > IN_HOST)

    def _room(self, hit: int) -> int:
        each = zip(self._shares, self._rules, strict=True)
        return sum(room_for(share.format) * len(rule.needed(hit)) for share, rule in each)

    def _fetch(
        self, attached: Attachment, holding: Holding, positions: list[int], tiers: dict[bytes, str], until: float
    ) -> None:
        while positions:
            with Holding(attached.store) as arrived:
                _, sources, gone = arrived.fetch([self._keys[at] for at in positions[:FETCH_KEYS]], self._request)
                come, positions = positions[: len(sources)], positions[len(sources) :]
                self._lease(attached, holding, come)
            for at, tier in zip(come, sources, strict=True):
                if tier != "host":
                    tiers[self._digests[at // len(self._shares)]] = tier
            if gone or time.monotonic() > until:
                return
            if not come:
                time.sleep(POLL_SECONDS)
