"""The chunks in a bucket, by key: finding, reading and writing them. Every call here waits for the service."""

import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf
from typing import NamedTuple

from kvlift.core.places import PAGE
from kvlift.tiers import checksum
from kvlift.tiers.encryption import ChunkCipher
from kvlift.tiers.object_store.bucket import ROOT, Bucket, BucketRefused, ObjectInfo, front_of
from kvlift.tiers.object_store.names import MODELS, ChunkName, ObjectNames, folder_of, parse_chunk_name
from kvlift.tiers.tier import ChunkDamaged, ChunkMissing, TierFull, Views

SECRET = "secret"
SECRET_BYTES = 32
CLOCK = "clock"
"""An empty object that each host writes, to learn the service's time."""
NUM_THREADS = 64
MAX_SECONDS_AHEAD = 60.0
"""An object from further in the future was written before a clock was set back. Its age is unknown."""

# A chunk's age counts from its object's time, which is all that a listing tells. So only a young chunk is written.
# The object then goes early enough to make up for that, and for the wait until a sweep gets to it.
WRITABLE_SHARE_OF_MAX_AGE = 1 / 8
LIFETIME_SHARE_OF_MAX_AGE = 3 / 4


class StoredObject(NamedTuple):
    size: int
    written_at: float
    """By this host's `time.monotonic`."""

    @property
    def is_whole_pages(self) -> bool:
        """If not, it has been cut short."""
        return self.size > 0 and not self.size % PAGE


class ListedChunk(NamedTuple):
    name: str
    parts: ChunkName
    stored: StoredObject


class ChunkObjects:
    """Any thread may use it, once `refresh` has succeeded."""

    def __init__(self, bucket: Bucket, cipher: ChunkCipher | None, max_age: float | None) -> None:
        self.bucket = bucket
        self._secret = cipher.derive(b"object names") if cipher else secrets.token_bytes(SECRET_BYTES)
        self.names = ObjectNames(self._secret)
        """It is replaced if the bucket turns out to have another secret."""
        self.threads = _new_threads()
        self._cipher = cipher
        self._lifetime = LIFETIME_SHARE_OF_MAX_AGE * max_age if max_age else inf
        self._clock_offset: float | None = None
        """The service's time, less `time.monotonic`."""

    def refresh(self) -> None:
        """Check that the bucket works, and learn its secret and its time."""
        # The former threads end once nobody uses them, and free what malloc has kept for each.
        self.threads = _new_threads()
        self.bucket.check_access()
        if not self._cipher:
            self._agree_on_secret()
        try:
            self.bucket.write(CLOCK, [memoryview(b"")])
        except TierFull:
            # A full folder must stay in use, or nothing would make room in it.
            if self._clock_offset is None:
                self._clock_offset = time.time() - time.monotonic()
            return
        clock = self.bucket.head(CLOCK)
        if not clock:
            raise OSError("an object that was just written is not there")
        self._clock_offset = clock.modified_at - time.monotonic()

    def put_markers(self, markers: Collection[str]) -> None:
        """Write those that the bucket lacks. A lifecycle rule may have removed them."""
        if markers:
            missing = set(markers).difference(self.list_markers())
            list(self.threads.map(lambda marker: self.bucket.write(marker, [memoryview(b"")]), missing))

    def list_markers(self) -> list[str]:
        return [marker.name for marker in self.bucket.list(MODELS)]

    def list_chunks(self, digits: str) -> Iterator[ListedChunk]:
        """Those whose hashes start with `digits`, whichever host has written them, and with whatever key."""
        for info in self.bucket.list(folder_of(digits)):
            parts = parse_chunk_name(info.name)
            if parts:
                yield ListedChunk(info.name, parts, self._stored(info))

    def is_expired(self, written_at: float) -> bool:
        return self._lifetime < inf and not -MAX_SECONDS_AHEAD < time.monotonic() - written_at < self._lifetime

    def head_all(self, keys: Sequence[bytes], tenant: bytes, seconds: float) -> list[StoredObject | None]:
        """Ask about all these chunks at once. After `seconds`, this raises `TimeoutError`."""
        names = [self.names.name_of(key, tenant) for key in keys]
        return list(self.threads.map(self._head, names, timeout=seconds))

    def read(self, key: bytes, tenant: bytes, into: Views) -> StoredObject:
        """Copy a chunk to the front of `into`, unless it is too large for that."""
        info = self.bucket.read_into(self.names.name_of(key, tenant), into)
        stored = self._stored(info) if info else None
        if not stored or self.is_expired(stored.written_at):
            raise ChunkMissing
        if not stored.is_whole_pages:
            raise ChunkDamaged
        if stored.size > sum(map(len, into)):
            return stored
        if self._cipher:
            self._cipher.decrypt(front_of(into, stored.size), key)
        if checksum.chunk_size(into) > stored.size:
            # The checksum would pass if the rest of `into` happened to hold the bytes that the object has lost.
            raise ChunkDamaged
        return stored

    def write(self, key: bytes, tenant: bytes, views: Views, rewrite_before: float) -> tuple[StoredObject, bool]:
        """Write a chunk, unless its object is there and was written after `rewrite_before`.

        Return the object, and whether it was sent. Another host's may be packed where ours is raw.
        """
        name = self.names.name_of(key, tenant)
        stored = self._head(name)
        if stored and stored.is_whole_pages and stored.written_at > rewrite_before:
            return stored, False
        stored = StoredObject(sum(map(len, views)), time.monotonic())
        if self._cipher:
            encrypted = memoryview(bytearray(stored.size))
            self._cipher.encrypt(views, encrypted)
            views = [encrypted]
        self.bucket.write(name, views)
        return stored, True

    def _head(self, name: str) -> StoredObject | None:
        """None for an object that is too old, too."""
        info = self.bucket.head(name)
        if not info:
            return None
        stored = self._stored(info)
        return None if self.is_expired(stored.written_at) else stored

    def _stored(self, info: ObjectInfo) -> StoredObject:
        assert self._clock_offset is not None
        return StoredObject(info.size, info.modified_at - self._clock_offset)

    def _agree_on_secret(self) -> None:
        """Take the bucket's. If it has none, or has lost it, offer ours."""
        secret = bytearray(SECRET_BYTES)
        info = self.bucket.read_into(SECRET, [memoryview(secret)])
        if not info:
            self.bucket.create(SECRET, self._secret)
            info = self.bucket.read_into(SECRET, [memoryview(secret)])
        if not info:
            raise OSError("an object that was just written is not there")
        if info.size != SECRET_BYTES:
            raise BucketRefused(f"its object {ROOT}/{SECRET} is damaged: delete that, and run `kvlift clear`")
        if secret != self._secret:
            self._secret = bytes(secret)
            self.names = ObjectNames(self._secret)


def _new_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(NUM_THREADS, "kvlift object")
