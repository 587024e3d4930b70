"""A `Cache`'s calls in an engine's terms: prompts with their hits and misses, and transfers with their times.

A load that follows a lookup is the same prompt, and counts only what it fails to restore.
"""

import time
from collections import Counter
from concurrent.futures import Future
from functools import partial
from typing import Any

from kvlift.cache.loading import Loaded, Loading
from kvlift.cache.prefix import Prefix
from kvlift.metrics import Recorder
from kvlift.planner.outcomes import Outcomes
from kvlift.store.protocol import FLAGS, IN_HOST

MAX_LOOKUPS = 4096
"""Of those that are remembered for their load."""
_TIERS = {flag: tier for tier, flag in FLAGS.items()}


class Accounts:
    """Safe to use from several threads."""

    def __init__(self, metrics: Recorder, logs: bool, chunk_tokens: int) -> None:
        self._metrics, self._outcomes, self._chunk = metrics, Outcomes(metrics, logs), chunk_tokens
        self._looked_up: dict[tuple[bytes, ...], int] = {}

    def lookup(self, prefix: Prefix, hit: int, flags: bytes | None) -> None:
        """`flags` are the store's answer, if it gave one."""
        groups = len(prefix.tracks)
        why = "store_down" if flags is None else "incomplete" if any(flags[hit * groups :][:groups]) else "absent"
        # Only the log line needs them by tier.
        tiers = self._by_tier(prefix, hit, flags) if flags and self._outcomes.logs else {"host": hit * self._chunk}
        self._outcomes.count("lookup", prefix.tokens, prefix.chunks * self._chunk, hit * self._chunk, tiers, why)
        if len(self._looked_up) >= MAX_LOOKUPS:
            self._looked_up.clear()
        self._looked_up[(*prefix.keys(1),)] = hit * self._chunk

    def load(self, prefix: Prefix, layers: range | None, started: float, store_up: bool, loading: Loading) -> None:
        promised = self._looked_up.pop((*prefix.keys(1),), None)
        # Without its keys, which would live as long as the caller keeps the future.
        shape = Prefix(prefix.tracks, prefix.rules, iter(()), prefix.tokens)
        loading.add_done_callback(partial(self._loaded, shape, layers, started, store_up, promised, loading.tokens))

    def save(self, started: float, saving: Future[Any]) -> None:
        saving.add_done_callback(lambda _: self._metrics.note("transfer_seconds", time.monotonic() - started, "save"))

    def skip(self, tokens: int) -> None:
        self._outcomes.count("uncached", tokens, tokens, 0, {}, "skipped")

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
