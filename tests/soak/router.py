"""What a router learns from an engine's KV events, held to the indexers' rules and compared with the store."""

from contextlib import closing
from functools import partial

import msgspec

from kvlift.client import BlockingClient
from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.residency import IN_RAM


class AnnouncedChunk(msgspec.Struct, frozen=True, array_like=True):
    digest: bytes
    parent: bytes | None
    tenant: bytes


def describer(digests, tenant):
    """What a `ChunkAnnouncer` takes to describe the chunks of this prefix."""
    return partial(_describe, digests, tenant)


def _describe(digests, tenant, _group_id, index):
    parent = digests[index - 1] if index else None
    return msgspec.msgpack.encode(AnnouncedChunk(digests[index], parent, tenant))


class Router:
    def __init__(self, spaces):
        """`spaces` are those of one group's shards."""
        self._spaces = spaces
        self._chunks = {}
        self._media = {}

    def apply(self, announcement):
        """Return a sentence for each rule that it breaks."""
        broken = []
        for description in announcement.descriptions:
            chunk = msgspec.msgpack.decode(description, type=AnnouncedChunk)
            media = self._media.pop(chunk.digest, 0)
            self._chunks.pop(chunk.digest, None)
            if bool(media & announcement.medium) == announcement.is_stored:
                broken.append("announced twice" if announcement.is_stored else "taken back but not announced")
            if announcement.is_stored and chunk.parent and chunk.parent not in self._media:
                broken.append("announced without its parent")
            media = media | announcement.medium if announcement.is_stored else media & ~announcement.medium
            if media:
                self._media[chunk.digest] = media
                self._chunks[chunk.digest] = chunk
        return broken

    def count_outdated(self, store_path):
        """The announced chunks that the store no longer has, or whose being in RAM the router is wrong about."""
        with closing(BlockingClient.connect(store_path)) as store:
            return sum(self._is_outdated(store, chunk) for chunk in self._chunks.values())

    def _is_outdated(self, store, chunk):
        keys = [space + chunk.digest for space in self._spaces]
        with store.lease(NO_REQUEST) as lease:
            is_in_ram = all(lease.add(keys).places)
        if self._media[chunk.digest] & IN_RAM:
            return not is_in_ram
        if is_in_ram:
            # Nothing more is announced of a chunk whose parent is gone.
            return not chunk.parent or chunk.parent in self._media
        return not all(store.lookup(keys, RequestContext(tenant=chunk.tenant), lookback_chunks=[0] * len(keys)))
