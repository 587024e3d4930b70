"""What chunks are called in a bucket. `docs/format.md` specifies it.

A key is a plain hash of a prompt, by which a guess could be confirmed. So a name has only keyed hashes of the key and
of the tenant. They are keyed by the encryption key, or else by a secret that the first host puts in the bucket.
"""

import re
from hashlib import blake2b, sha256
from typing import NamedTuple

from kvlift.core.keys import SPACE_BYTES
from kvlift.core.tenants import UNKNOWN_TENANT

CHUNKS = "chunks"
MODELS = "models"
MAX_DEPTH = 2
"""Of the folders under `CHUNKS`, each of which is one hexadecimal digit of the name."""
UNKNOWN_TAG = "0" * 24

_CHUNK_NAME = re.compile(
    CHUNKS + r"/[0-9a-f]/[0-9a-f]/([0-9a-f]{32})-([0-9a-f]{32})-([0-9a-f]{24})-([0-9a-f]{8})(?:\.draft-[0-9a-f]+)?"
)
_MODEL_NAME = re.compile(rf"{MODELS}/([0-9a-f]{{32}})-([0-9a-f]{{32}})")


class ChunkName(NamedTuple):
    """The parts of a name, in hex."""

    key_hash: str
    space: str
    tenant_tag: str
    secret_id: str


class ObjectNames:
    """It is immutable, so any thread may use it."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.secret_id = self._keyed_hash(b"id", 4)

    def key_hash(self, key: bytes) -> str:
        return self._keyed_hash(b"key" + key, 16)

    def tenant_tag(self, tenant: bytes) -> str:
        if tenant == UNKNOWN_TENANT:
            return UNKNOWN_TAG
        return self._keyed_hash(b"tenant" + tenant, 12)

    def name_of(self, key: bytes, tenant: bytes) -> str:
        # The hash comes first, since S3 limits the requests for each prefix.
        key_hash = self.key_hash(key)
        parts = ChunkName(key_hash, key[:SPACE_BYTES].hex(), self.tenant_tag(tenant), self.secret_id)
        return f"{folder_of(key_hash[:MAX_DEPTH])}/{'-'.join(parts)}"

    def tenant_tag_in(self, name: ChunkName) -> str:
        """A tag that was made with another secret can't be matched to a tenant."""
        return name.tenant_tag if name.secret_id == self.secret_id else UNKNOWN_TAG

    def _keyed_hash(self, content: bytes, num_bytes: int) -> str:
        return blake2b(content, key=self._secret, digest_size=num_bytes).hexdigest()


def parse_chunk_name(name: str) -> ChunkName | None:
    """None for an object that is not one of kvlift's chunks, and so is never deleted."""
    match = _CHUNK_NAME.fullmatch(name)
    return ChunkName(*match.groups()) if match else None


def folder_of(digits: str) -> str:
    """The folder of the chunks whose hashes start with these digits."""
    return "/".join([CHUNKS, *digits])


def digits_at(depth: int) -> list[str]:
    """The leading digits of all folders at this depth."""
    return [f"{number:0{depth}x}"[:depth] for number in range(16**depth)]


def model_marker(model: str, space: bytes) -> str:
    """The name of an empty object, which says that a space is this model's."""
    return f"{MODELS}/{_model_hash(model)}-{space.hex()}"


def marked_spaces(markers: list[str], models: frozenset[str]) -> set[str]:
    """In hex, the spaces that these markers give to any of the models."""
    model_hashes = set(map(_model_hash, models))
    matches = filter(None, map(_MODEL_NAME.fullmatch, markers))
    return {match[2] for match in matches if match[1] in model_hashes}


def _model_hash(model: str) -> str:
    return sha256(model.encode(errors="replace")).hexdigest()[:32]
