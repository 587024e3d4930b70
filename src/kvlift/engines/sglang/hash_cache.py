"""A cache of SGLang's page hashes, for lookups. This imports no SGLang.

SGLang hashes one page after another, and by default a page is one token. For a long prompt that takes milliseconds,
before a load can start and again in each step that the request waits. A lookup needs only each chunk's last hash.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from kvlift.transfer.chunk import round_up

MIN_PAGES_PER_CHUNK = 16
"""With fewer there is little to gain. Windows and states, which need the hash of every page, have one."""
MIN_SPAN_TOKENS = 1024
MAX_CHUNKS = 1 << 17
"""The cache holds the hashes of so many chunks, in about 20 MB."""

HashPages = Callable[[Any, str, int], list[str]]
"""SGLang's function from a `RadixKey`, the hash of the page before it and the page size to each page's hash."""


class ChunkHashCache:
    """Each entry is for a span of whole chunks, and is found by the span's tokens and the hash before them."""

    def __init__(self, hash_pages: HashPages, page_size: int, chunk_tokens: int) -> None:
        self.span_tokens = round_up(MIN_SPAN_TOKENS, chunk_tokens)
        self._hash_pages = hash_pages
        self._page_size = page_size
        self._pages_per_chunk = chunk_tokens // page_size
        self._max_spans = MAX_CHUNKS * chunk_tokens // self.span_tokens
        self._spans: OrderedDict[bytes, list[str]] = OrderedDict()

    def serves(self, key: Any) -> bool:
        """Whether to use the cache for this `RadixKey`."""
        # From 1.0 on, a page's hash may cover media as well as tokens.
        has_media = hasattr(key, "media_identity") and key.media_identity.boundaries
        return self._pages_per_chunk >= MIN_PAGES_PER_CHUNK and not has_media

    def page_hashes(self, key: Any, prior_hash: str) -> list[str | None]:
        """An entry for each page of a key that starts where a span does. Only each chunk's last page has its hash."""
        chunk_hashes: list[str] = []
        for start in range(0, len(key), self.span_tokens):
            chunk_hashes += self._chunk_hashes(key[start : start + self.span_tokens], prior_hash)
            if chunk_hashes:
                prior_hash = chunk_hashes[-1]
        hashes: list[str | None] = [None] * (len(key) // self._page_size)
        hashes[self._pages_per_chunk - 1 :: self._pages_per_chunk] = chunk_hashes
        return hashes

    def _chunk_hashes(self, span: Any, prior_hash: str) -> list[str]:
        if len(span) < self.span_tokens:
            return self._compute(span.page_aligned(self._page_size), prior_hash)
        name = sha256(prior_hash.encode() + array("q", span.raw_token_ids()).tobytes()).digest()
        if name in self._spans:
            self._spans.move_to_end(name)
            return self._spans[name]
        chunk_hashes = self._compute(span, prior_hash)
        self._spans[name] = chunk_hashes
        if len(self._spans) > self._max_spans:
            self._spans.popitem(last=False)
        return chunk_hashes

    def _compute(self, span: Any, prior_hash: str) -> list[str]:
        page_hashes = self._hash_pages(span, prior_hash, self._page_size)
        return page_hashes[self._pages_per_chunk - 1 :: self._pages_per_chunk]
