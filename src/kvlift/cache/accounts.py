"""A `Cache`'s calls in an engine's terms: prompts with their hits and misses, and transfers with their times.

A load that follows a lookup is the same prompt, and counts only what it fails to restore.
"""

import threading
import time
from collections import Counter, deque
from concurrent.futures import Future
from functools import partial
from typing import Any

from kvlift.cache.loading import Loaded, Loading
from kvlift.cache.prefix import Prefix
from kvlift.metrics import Recorder
from kvlift.planner.outcomes import Outcomes
from kvlift.store.protocol import FLAGS, IN_HOST

MAX_HEADS, MAX_LOOKUPS = 1024, 64
"""Lookups are remembered for their load: for so many first chunks, so many that begin with each."""
_TIERS = {flag: tier for tier, flag in FLAGS.items()}


class Accounts:
    """Safe to use from several threads."""

    def __init__(self, metrics: Recorder, logs: bool, chunk_tokens: int) -> None:
        self._metrics, self._outcomes, self._chunk = metrics, Outcomes(metrics, logs), chunk_tokens
        self._lock = threading.Lock()
        self._looked_up: dict[tuple[bytes, ...], deque[tuple[int, list[bytes]]]] = {}
        """By the first chunk: each hit's length in chunks, and its last key."""

    def lookup(self, prefix: Prefix, hit: int, flags: bytes | None) -> None:
        """`flags` are the store's answer, if it gave one."""
        groups = len(prefix.tracks)
        why = "store_down" if flags is None else "incomplete" if any(flags[hit * groups :][:groups]) else "absent"
        # Only the log line needs them by tier.
        tiers = self._by_tier(prefix, hit, flags) if flags and self._outcomes.logs else {"host": hit * self._chunk}
        self._outcomes.count("lookup", prefix.tokens, prefix.chunks * self._chunk, hit * self._chunk, tiers, why)
        with self._lock:
            if len(self._looked_up) >= MAX_HEADS:
                self._looked_up.clear()
            alike = self._looked_up.setdefault((*prefix.keys(1),), deque(maxlen=MAX_LOOKUPS))
            alike.append((hit, prefix.keys(hit)[-1:]))

    def load(self, prefix: Prefix, layers: range | None, started: float, store_up: bool, loading: Loading) -> None:
        promised = self._promised(prefix)
        # Without its keys, which would live as long as the caller keeps the future.
        shape = Prefix(prefix.tracks, prefix.rules, iter(()), prefix.tokens)
        loading.add_done_callback(partial(self._loaded, shape, layers, started, store_up, promised, loading.tokens))

    def save(self, started: float, saving: Future[Any]) -> None:
        saving.add_done_callback(lambda _: self._metrics.note("transfer_seconds", time.monotonic() - started, "save"))

    def skip(self, tokens: int) -> None:
        self._outcomes.count("uncached", tokens, tokens, 0, {}, "skipped")

    def _promised(self, prefix: Prefix) -> int | None:
        """The tokens that this prompt's lookup found. Other prompts may begin alike, as with a system prompt."""
        groups = len(prefix.tracks)
        with self._lock:
            if not (alike := self._looked_up.get((*prefix.keys(1),))):
                return None
            keys = prefix.keys(min(max(alike)[0], prefix.chunks))
            own = [(hit, last) for hit, last in alike if not hit or keys[hit * groups - 1 : hit * groups] == last]
            # Or else it loads only a part of its hit.
            if not (own := own or [(hit, last) for hit, last in alike if hit > prefix.chunks]):
                return None
            alike.remove(found := max(own))
        return found[0] * self._chunk

    def _loaded(
        self,
        prefix: Prefix,
        layers: range | None,
        started: float,
        store_up: bool,
        promised: int | None,
        found: int,
        loading: Future[Loaded],
    ) -> None:
        loaded, whole = loading.result(0), prefix.chunks * self._chunk
        if loaded.tokens:
            self._metrics.note("transfer_seconds", time.monotonic() - started, "load")
            self._metrics.note("moved_bytes", _size(prefix, loaded.tokens // self._chunk, layers), "load")
        if promised is None:
            why = "store_down" if not store_up else "load_failed" if loaded.tokens < found else "absent"
            self._outcomes.count("load", prefix.tokens, whole, loaded.tokens, loaded.by_tier, why)
        elif loaded.tokens < (due := min(promised, whole)):
            self._outcomes.count("load", due, due, loaded.tokens, loaded.by_tier, "load_failed")

    def _by_tier(self, prefix: Prefix, hit: int, flags: bytes) -> dict[str, int]:
        """A chunk counts for the lowest tier that any of its groups is in."""
        lowest = [IN_HOST] * hit
        for at in (at for own in prefix.needed(hit) for at in own):
            lowest[at // len(prefix.tracks)] = max(lowest[at // len(prefix.tracks)], flags[at])
        return {_TIERS[flag]: chunks * self._chunk for flag, chunks in sorted(Counter(lowest).items())}


def _size(prefix: Prefix, hit: int, layers: range | None) -> int:
    size = 0
    for track, rule in zip(prefix.tracks, prefix.rules, strict=True):
        segments = zip(track.layer_ids, track.format.segments, strict=True)
        chunk = sum(own.raw_bytes for layer, own in segments if layer in layers) if layers else track.format.kv_bytes
        size += chunk * len(rule.needed(hit))
    return size
