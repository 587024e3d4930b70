"""Names for chunks.

A key is 32 bytes: 16 that name a *space* (all that shapes a chunk's bytes besides its prefix: model,
geometry, group and shard), then 16 of a SHA-256 over the salt and every token up to the chunk's end.
Stored data is found by these bytes, so the derivation is frozen: `docs/format.md` gives it.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256

from kvlift.errors import UsageError

SPACE_BYTES = 16
DIGEST_BYTES = 16
KEY_BYTES = SPACE_BYTES + DIGEST_BYTES
MAX_KEYS = 1 << 18
"""The most keys that one prefix may have, over all its shards."""


@dataclass(frozen=True)
class Hashes:
    """An engine's own hashes of a prefix, to use in place of its tokens: one for each `tokens_each` tokens."""

    values: Sequence[bytes]
    tokens_each: int

    def __post_init__(self) -> None:
        if not isinstance(self.tokens_each, int) or self.tokens_each < 1:
            raise UsageError(f"tokens_each must be a positive number, not {self.tokens_each!r}")
        if not isinstance(self.values, Sequence) or not all(isinstance(value, bytes) for value in self.values):
            raise UsageError("an engine's hashes must be a list of bytes")


def space(description: object) -> bytes:
    """The first half of a key: the digest of a description, which may be any JSON value."""
    text = json.dumps(description, separators=(",", ":"))
    return sha256(text.encode()).digest()[:SPACE_BYTES]


def token_digests(tokens: bytes, chunk_tokens: int, salt: str | None) -> Iterator[bytes]:
    """The prefix digest at the end of each whole chunk, hashed on demand. `tokens` are little-endian uint32."""
    chunk_bytes = 4 * chunk_tokens
    chunk_ends = range(chunk_bytes, len(tokens) + 1, chunk_bytes)
    chunks = (tokens[end - chunk_bytes : end] for end in chunk_ends)
    return _prefix_digests(_seed("tokens", salt), chunks)


def hash_digests(hashes: Hashes, chunk_tokens: int, salt: str | None) -> Iterator[bytes]:
    """The prefix digest at the end of each whole chunk, from an engine's hashes in place of the tokens."""
    hashes_per_chunk = chunk_tokens // hashes.tokens_each
    # Each hash follows its length, so that no two lists of hashes give the same bytes.
    framed = [len(value).to_bytes(4, "little") + value for value in hashes.values]
    chunk_ends = range(hashes_per_chunk, len(framed) + 1, hashes_per_chunk)
    chunks = (b"".join(framed[end - hashes_per_chunk : end]) for end in chunk_ends)
    return _prefix_digests(_seed(f"hashes/{hashes.tokens_each}", salt), chunks)


def _prefix_digests(seed: bytes, chunks: Iterable[bytes]) -> Iterator[bytes]:
    # One running hash, read out at each chunk's end, costs half as much as hashing parent and chunk anew.
    running_hash = sha256(seed)
    for chunk in chunks:
        running_hash.update(chunk)
        yield running_hash.digest()[:DIGEST_BYTES]


def _seed(kind: str, salt: str | None) -> bytes:
    text = kind if salt is None else f"{kind}:{salt}"
    return sha256(text.encode(errors="surrogatepass")).digest()
