"""Counting a `Cache`'s hits and misses by the prompt, as an engine does.

A load that follows a lookup is the same prompt, so it counts only what it fails to restore.
"""

import threading
from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from kvlift.core.match import MatchResult
from kvlift.core.prefix import PrefixKeys
from kvlift.metrics import MetricsRecorder
from kvlift.metrics.requests import RequestCounter
from kvlift.worker.loading import Loaded, Loading

MAX_FIRST_CHUNKS = 1024
MAX_LOOKUPS_PER_FIRST_CHUNK = 64


class _PastLookup(NamedTuple):
    hit_chunks: int
    last_digest: list[bytes]
    """Of the hit's last chunk. Empty if there was no hit."""


class HitCounter:
    """Safe to use from several threads."""

    def __init__(self, metrics: MetricsRecorder, log_requests: bool) -> None:
        self._requests = RequestCounter(metrics, log_requests)
        self._lock = threading.Lock()
        self._lookups: dict[bytes, deque[_PastLookup]] = {}
        """Those that no load has followed yet, by the digest of their first chunk."""

    def count_lookup(self, num_tokens: int, match: MatchResult) -> None:
        prefix = match.prefix
        self._requests.count(
            "lookup",
            num_tokens=num_tokens,
            max_hit_tokens=num_tokens - num_tokens % prefix.chunk_tokens,
            cached_tokens=match.num_tokens,
            tokens_by_tier=match.tokens_by_tier(),
            miss_reason=match.miss_reason,
        )
        with self._lock:
            if len(self._lookups) >= MAX_FIRST_CHUNKS:
                self._lookups.clear()
            lookups = self._lookups.setdefault(_first_digest(prefix), deque(maxlen=MAX_LOOKUPS_PER_FIRST_CHUNK))
            lookups.append(_PastLookup(match.num_chunks, _last_digest(prefix, match.num_chunks)))

    def count_load(self, num_tokens: int, prefix: PrefixKeys, loading: Loading, store_is_up: bool) -> None:
        """Count a load's prompt when it ends. The worker counts its tokens."""
        num_chunks = num_tokens // prefix.chunk_tokens
        max_hit_tokens = num_chunks * prefix.chunk_tokens
        promised_chunks = self._take_lookup(prefix, num_chunks)
        is_new_prompt = promised_chunks is None
        if promised_chunks is not None:
            num_tokens = max_hit_tokens = min(promised_chunks, num_chunks) * prefix.chunk_tokens
        expected_tokens = loading.tokens

        def count(done: Future[Loaded]) -> None:
            loaded = done.result(0)
            if not is_new_prompt and loaded.tokens >= max_hit_tokens:
                return
            miss_reason = "load_failed"
            if is_new_prompt and not store_is_up:
                miss_reason = "store_down"
            elif is_new_prompt and loaded.tokens >= expected_tokens:
                miss_reason = "absent"
            self._requests.count(
                "load",
                num_tokens=num_tokens,
                max_hit_tokens=max_hit_tokens,
                cached_tokens=loaded.tokens,
                tokens_by_tier=loaded.by_tier,
                miss_reason=miss_reason,
            )

        loading.add_done_callback(count)

    def count_uncached(self, num_tokens: int) -> None:
        """Count a prompt that an adapter could not look up at all."""
        self._requests.count(
            "uncached",
            num_tokens=num_tokens,
            max_hit_tokens=num_tokens,
            cached_tokens=0,
            tokens_by_tier={},
            miss_reason="skipped",
        )

    def _take_lookup(self, prefix: PrefixKeys, num_chunks: int) -> int | None:
        """The hit that this prompt's lookup found, if it had one. Other prompts may begin alike."""
        with self._lock:
            lookups = self._lookups.get(_first_digest(prefix), deque())
            candidates = [past for past in lookups if past.last_digest == _last_digest(prefix, past.hit_chunks)]
            if not candidates:
                # The caller may load only a part of its hit.
                candidates = [past for past in lookups if past.hit_chunks > num_chunks]
            if not candidates:
                return None
            longest = max(candidates)
            lookups.remove(longest)
            return longest.hit_chunks


def _first_digest(prefix: PrefixKeys) -> bytes:
    return b"".join(prefix.digests(1))


def _last_digest(prefix: PrefixKeys, hit_chunks: int) -> list[bytes]:
    return prefix.digests(hit_chunks, max(0, hit_chunks - 1))
