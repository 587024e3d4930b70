"""What a router has been told of a store's chunks, and what it must be told next. A state machine with no I/O.

The store knows chunks only by their keys, while a router needs their tokens. So an engine *tracks* the chunks of its
requests: it describes each once, and from then on the store's reports decide what is announced. The rules are those
of Dynamo's and llm-d's indexers:

- A chunk is announced only while its parent is, for llm-d drops it otherwise.
- Each announcement is taken back exactly once, for llm-d counts them.
- A chunk in RAM that follows one below RAM is announced below RAM too. Dynamo's match never returns to a faster tier.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec

from kvlift.core.groups import KVGroupSpec
from kvlift.core.residency import BELOW_RAM, IN_RAM, MAX_REPORTED, RESTORABLE, ResidencyReport

MAX_TRACKED_CHUNKS = 1 << 18
MAX_TRACKED_TOKENS = 1 << 24
"""Beyond either limit, the least recently used prefixes are taken back until their next hit."""
CHUNKS_PER_STEP = 512
"""After a reset all is announced again, which must not stall the engine."""
MEDIA = (IN_RAM, BELOW_RAM)

Describe = Callable[[int, int], bytes]
"""Given a group's id and a chunk's index in the prefix, it encodes all that the engine's events say of that chunk."""


class Announcement(NamedTuple):
    """The content of one event."""

    is_stored: bool
    """False for a removal."""
    medium: int
    """One of `MEDIA`."""
    group_id: int
    descriptions: list[bytes]
    """Stored chunks are consecutive, head first."""


# Chunks name each other by key, so that the garbage collector need not visit them.
class _TrackedChunk(msgspec.Struct, gc=False):
    group_id: int
    description: bytes
    parent_key: bytes | None
    child_keys: dict[bytes, None] = {}
    residency: int = 0
    announced_media: int = 0
    is_behind_lower_tier: bool = False
    """Whether it, or a chunk before it, would be loaded from a lower tier."""


class ChunkAnnouncer:
    def __init__(self, groups: Sequence[KVGroupSpec], first_spaces: Sequence[bytes]) -> None:
        """`first_spaces` has the space of each group's first shard."""
        self._first_spaces = first_spaces
        self._full_group_ids = [group_id for group_id, spec in enumerate(groups) if spec.lookback_tokens is None]
        self._max_chunks = min(MAX_TRACKED_CHUNKS, MAX_TRACKED_TOKENS // groups[0].chunk_tokens)
        self._chunks: OrderedDict[bytes, _TrackedChunk] = OrderedDict()
        """By key, the least recently used first. A chunk's ancestors are all here, stored or not."""
        self._unasked: OrderedDict[bytes, None] = OrderedDict()
        self._asked: set[bytes] = set()
        self._due: dict[bytes, None] = {}
        """A stack of the chunks whose announcements may be out of date."""
        self._announcements = _AnnouncementList()

    @property
    def has_questions(self) -> bool:
        return bool(self._unasked)

    @property
    def has_announcements(self) -> bool:
        return bool(self._due or self._announcements.items)

    def track(self, group_id: int, chunks: Sequence[int], digests: Sequence[bytes], describe: Describe) -> None:
        """These chunks, ascending, of the prefix with these digests may be in the store."""
        if not chunks:
            return
        if group_id in self._full_group_ids:
            self._track_chain(group_id, chunks[0], chunks[-1], digests, describe)
        else:
            for chunk in chunks:
                # A window or a state stands alone. Routers learn its place in the prefix from full attention.
                parent_key = None
                if self._full_group_ids:
                    parent_key = self._track_chain(self._full_group_ids[0], chunk, chunk, digests, describe)
                self._track_chunk(group_id, chunk, digests[chunk], parent_key, describe)
        while len(self._chunks) > self._max_chunks:
            self._forget_subtree(next(iter(self._chunks)))

    def track_prefix(self, digests: Sequence[bytes], describe: Describe) -> None:
        """A request has used this prefix, so the store may have all its full attention."""
        for group_id in self._full_group_ids:
            self.track(group_id, range(len(digests)), digests, describe)

    def take_questions(self) -> list[bytes]:
        """The keys to ask the store about. The next report must answer them, or say that it has missed changes."""
        keys = list(islice(self._unasked, MAX_REPORTED))
        for key in keys:
            del self._unasked[key]
        self._asked.update(keys)
        return keys

    def apply(self, report: ResidencyReport) -> None:
        self._asked.clear()
        # Backwards, so that a prefix's head ends up on top of the stack.
        for key, residency in zip(reversed(report.keys), reversed(report.residencies), strict=True):
            if key in self._chunks:
                self._chunks[key].residency = residency
                self._make_due(key)
        if report.missed_changes:
            self._unasked = OrderedDict.fromkeys(self._chunks)

    def on_router_reset(self) -> None:
        """The engine has told routers to forget all, so what the store holds is announced again."""
        self._announcements = _AnnouncementList()
        for key, chunk in reversed(self._chunks.items()):
            chunk.announced_media = 0
            if chunk.parent_key is None:
                self._make_due(key)

    def forget_all(self) -> None:
        """Take back all that was announced: the engine's keys have changed, or its store has gone."""
        for chunk in reversed(self._chunks.values()):
            self._announcements.add_removed(chunk, chunk.announced_media)
        self._chunks.clear()
        self._unasked.clear()
        self._due.clear()

    def take_announcements(self) -> list[Announcement]:
        for _ in range(CHUNKS_PER_STEP):
            if not self._due:
                break
            key, _ = self._due.popitem()
            self._update(key)
        announcements = self._announcements.items
        if announcements:
            self._announcements = _AnnouncementList()
        return announcements.copy()

    def _track_chain(self, group_id: int, first: int, last: int, digests: Sequence[bytes], describe: Describe) -> bytes:
        """Track full attention's chunks from `first` to `last`, and their ancestors. Return the last one's key."""
        space = self._first_spaces[group_id]
        while first > 0 and space + digests[first - 1] not in self._chunks:
            first -= 1
        for chunk in range(first, last + 1):
            parent_key = space + digests[chunk - 1] if chunk else None
            self._track_chunk(group_id, chunk, digests[chunk], parent_key, describe)
        return space + digests[last]

    def _track_chunk(
        self, group_id: int, index: int, digest: bytes, parent_key: bytes | None, describe: Describe
    ) -> None:
        key = self._first_spaces[group_id] + digest
        if key in self._chunks:
            self._chunks.move_to_end(key)
        else:
            self._chunks[key] = _TrackedChunk(group_id, describe(group_id, index), parent_key)
            if parent_key:
                self._chunks[parent_key].child_keys[key] = None
        if not self._chunks[key].residency:
            self._unasked[key] = None

    def _make_due(self, key: bytes) -> None:
        self._due.pop(key, None)
        self._due[key] = None

    def _update(self, key: bytes) -> None:
        """Bring a chunk's announcements in line with its residency and its parent."""
        chunk = self._chunks[key]
        parent = self._chunks[chunk.parent_key] if chunk.parent_key else None
        seen_by_children = (bool(chunk.announced_media), chunk.is_behind_lower_tier)

        media = chunk.residency & ~RESTORABLE
        is_fast = media & IN_RAM and not (parent and parent.is_behind_lower_tier)
        chunk.is_behind_lower_tier = bool(chunk.residency) and not is_fast
        if chunk.is_behind_lower_tier:
            media |= BELOW_RAM
        if parent and not parent.announced_media:
            media &= chunk.announced_media
        # Stores come first, so that a chunk that moves stays known as its children's parent.
        self._announcements.add_stored(key, chunk, media & ~chunk.announced_media)
        self._announcements.add_removed(chunk, chunk.announced_media & ~media)
        chunk.announced_media = media

        if seen_by_children != (bool(media), chunk.is_behind_lower_tier):
            for child_key in chunk.child_keys:
                self._make_due(child_key)
        awaits_answer = key in self._unasked or key in self._asked
        if not (chunk.residency or chunk.child_keys or awaits_answer):
            self._forget_subtree(key)

    def _forget_subtree(self, root_key: bytes) -> None:
        parent_key = self._chunks[root_key].parent_key
        if parent_key:
            del self._chunks[parent_key].child_keys[root_key]
            # It may have been kept only for this child.
            self._make_due(parent_key)
        keys = [root_key]
        while keys:
            key = keys.pop()
            chunk = self._chunks.pop(key)
            keys += chunk.child_keys
            self._unasked.pop(key, None)
            self._due.pop(key, None)
            self._announcements.add_removed(chunk, chunk.announced_media)


class _AnnouncementList:
    """Joins chunks into few announcements, without moving a store across a removal."""

    def __init__(self) -> None:
        self.items: list[Announcement] = []
        self._stores_by_last_key: dict[tuple[bytes | None, int, int], Announcement] = {}
        self._removals: dict[tuple[int, int], Announcement] = {}

    def add_stored(self, key: bytes, chunk: _TrackedChunk, media: int) -> None:
        for medium in MEDIA:
            if not media & medium:
                continue
            self._removals.clear()
            announcement = self._stores_by_last_key.pop((chunk.parent_key, chunk.group_id, medium), None)
            if announcement is None:
                announcement = Announcement(True, medium, chunk.group_id, [])
                self.items.append(announcement)
            announcement.descriptions.append(chunk.description)
            self._stores_by_last_key[key, chunk.group_id, medium] = announcement

    def add_removed(self, chunk: _TrackedChunk, media: int) -> None:
        for medium in MEDIA:
            if not media & medium:
                continue
            self._stores_by_last_key.clear()
            announcement = self._removals.get((chunk.group_id, medium))
            if announcement is None:
                announcement = self._removals[chunk.group_id, medium] = Announcement(False, medium, chunk.group_id, [])
                self.items.append(announcement)
            announcement.descriptions.append(chunk.description)
