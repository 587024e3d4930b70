"""Names for chunks.

A key is 32 bytes: 16 that name a *space* (all that shapes a chunk's bytes besides its prefix: model,
geometry, group and shard), then 16 of a SHA-256 over the salt and every token up to the chunk's end.
Stored data is found by these bytes, so the derivation is frozen: `docs/format.md` gives it.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256

from kvlift.errors import UsageError

KEY_BYTES = 32
_HALF = KEY_BYTES // 2


@dataclass(frozen=True)
class Hashes:
    """An engine's own hashes of a prefix, to use in place of its tokens: one for each `tokens_each` tokens."""

    values: Sequence[bytes]
    tokens_each: int


def space(description: object) -> bytes:
    """The digest of any JSON value."""
    return sha256(_canonical(description)).digest()[:_HALF]


def of_tokens(tokens: bytes, chunk_tokens: int, salt: str | None) -> list[bytes]:
    """The prefix hash at the end of each whole chunk. `tokens` are little-endian uint32."""
    step = 4 * chunk_tokens
    return _chain(["tokens", salt], (tokens[end - step : end] for end in range(step, len(tokens) + 1, step)))


def of_hashes(hashes: Hashes, chunk_tokens: int, salt: str | None) -> list[bytes]:
    each, values = hashes.tokens_each, hashes.values
    if not isinstance(each, int) or each < 1 or chunk_tokens % each:
        raise UsageError(f"tokens_each must divide the {chunk_tokens} tokens of a chunk, but is {each!r}")
    if not all(isinstance(value, bytes) for value in values):
        raise UsageError("an engine's hashes must be bytes")
    step = chunk_tokens // each
    framed = [len(value).to_bytes(4, "little") + value for value in values]
    chunks = (b"".join(framed[end - step : end]) for end in range(step, len(framed) + 1, step))
    return _chain(["hashes", each, salt], chunks)


def _chain(seed: object, chunks: Iterable[bytes]) -> list[bytes]:
    # One running hash, read out at each chunk's end, costs half as much as hashing parent and chunk anew.
    running = sha256(sha256(_canonical(seed)).digest())
    hashes = []
    for chunk in chunks:
        running.update(chunk)
        hashes.append(running.digest()[:_HALF])
    return hashes


def _canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()
