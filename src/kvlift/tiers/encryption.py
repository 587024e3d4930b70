"""AES-256-GCM for chunks below host memory. An encrypted chunk has the size of the plain one.

Its reader knows its key already, so that field of the header makes room for the nonce and the tag. Each chunk is
encrypted under a key of its own, which is derived from the nonce. So there is no limit to the chunks of one key file.
"""

import hmac
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from kvlift.errors import ConfigError
from kvlift.tiers.checksum import KEY_FIELD
from kvlift.tiers.tier import ChunkDamaged, Views
from kvlift.units import KIB

KEY_ID_BYTES = 8
NO_KEY_ID = bytes(KEY_ID_BYTES)
"""The key id of chunks that are not encrypted."""

_KEY_BYTES = 32
_NONCE_BYTES = 16
_GCM_NONCE_BYTES = 12
_PIECE_BYTES = 256 * KIB
"""The library can't decrypt in place, so it gets a copy of one piece at a time, which stays in the CPU's cache."""
_MAX_FILE_CHARACTERS = 4096


class ChunkCipher:
    """Safe to use from several threads. A tier keeps the chunks of different keys apart, by `key_id`."""

    def __init__(self, secret: bytes) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives import ciphers
        except ImportError:
            raise ConfigError("encryption_key_file needs cryptography: install kvlift's extra [encryption]") from None
        self._ciphers = ciphers
        self._invalid_tag = InvalidTag
        self._secret = secret
        self.key_id = self.derive(b"key id")[:KEY_ID_BYTES]
        """It tells keys apart, and is no secret."""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """The file holds the key as 64 hexadecimal digits."""
        advice = "make one with `openssl rand -hex 32`"
        try:
            with path.open(encoding="utf-8-sig") as file:
                secret = bytes.fromhex(file.read(_MAX_FILE_CHARACTERS))
        except OSError as error:
            raise ConfigError(f"encryption_key_file: can't read {str(path)!r}: {error.strerror}; {advice}") from None
        except ValueError:
            secret = b""
        if len(secret) != _KEY_BYTES:
            raise ConfigError(f"encryption_key_file: {str(path)!r} must be 64 hexadecimal digits in UTF-8: {advice}")
        return cls(secret)

    def derive(self, purpose: bytes) -> bytes:
        """A key of 32 bytes for one purpose, which tells nothing of the others."""
        return hmac.digest(self._secret, purpose, "sha256")

    def encrypt(self, views: Views, into: memoryview) -> None:
        """Write an encrypted copy of a chunk that has its checksum. `into` has the size of all `views` together."""
        nonce = os.urandom(_NONCE_BYTES)
        algorithm = self._ciphers.algorithms.AES(self._chunk_secret(bytes(views[0][KEY_FIELD]), nonce))
        encryptor = self._ciphers.Cipher(algorithm, self._ciphers.modes.GCM(nonce[:_GCM_NONCE_BYTES])).encryptor()
        for offset, piece in _pieces(views):
            encryptor.update_into(piece, into[offset : offset + len(piece)])
        encryptor.finalize()
        into[KEY_FIELD] = nonce + encryptor.tag

    def decrypt(self, views: Views, key: bytes) -> None:
        """Decrypt the chunk of `key` in place. If any bit of it is wrong, this raises `ChunkDamaged`."""
        nonce_and_tag = bytes(views[0][KEY_FIELD])
        nonce = nonce_and_tag[:_NONCE_BYTES]
        algorithm = self._ciphers.algorithms.AES(self._chunk_secret(key, nonce))
        mode = self._ciphers.modes.GCM(nonce[:_GCM_NONCE_BYTES], nonce_and_tag[_NONCE_BYTES:])
        decryptor = self._ciphers.Cipher(algorithm, mode).decryptor()
        for _, piece in _pieces(views):
            decryptor.update_into(bytes(piece), piece)
        try:
            decryptor.finalize()
        except self._invalid_tag:
            raise ChunkDamaged from None
        views[0][KEY_FIELD] = key

    def _chunk_secret(self, key: bytes, nonce: bytes) -> bytes:
        return self.derive(b"chunk" + key + nonce)


def key_id_of(cipher: ChunkCipher | None) -> bytes:
    return cipher.key_id if cipher else NO_KEY_ID


def _pieces(views: Views) -> Iterator[tuple[int, memoryview]]:
    """All of a chunk's pages but the key's field, each piece with its offset in the chunk."""
    yield 0, views[0][: KEY_FIELD.start]
    offset = KEY_FIELD.stop
    for view in (views[0][KEY_FIELD.stop :], *views[1:]):
        for start in range(0, len(view), _PIECE_BYTES):
            yield offset + start, view[start : start + _PIECE_BYTES]
        offset += len(view)
