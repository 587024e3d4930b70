"""What the store knows of sessions, so that a hint can name one and need not bring its prompt along."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from kvlift.core.context import RequestContext
from kvlift.core.keys import SPACE_BYTES
from kvlift.store.hints.tables import ENTRY_BYTES, unpack_keys

MAX_SPARE_KEYS = 4096
"""The table of owners has room for twice the host's chunks, and for up to so many that are still being written."""
CHECKS_PER_NEW_KEY = 4
MAX_KEYS_PER_SESSION = 1 << 16
"""A session owns only its latest chunks, since the store answers nobody while it erases them."""


class ChunkOwners:
    """A session *owns* the chunks that it was the first to save, until anybody else uses them."""

    def __init__(
        self, is_on_this_host: Callable[[bytes], bool], count_chunks: Callable[[], int], capacity_pages: int
    ) -> None:
        self._is_on_this_host = is_on_this_host
        self._count_chunks = count_chunks
        self._num_spare_keys = min(MAX_SPARE_KEYS, capacity_pages)
        self._session_by_key: OrderedDict[bytes, bytes] = OrderedDict()
        self._keys_by_session: dict[bytes, OrderedDict[bytes, None]] = {}

    def __len__(self) -> int:
        return len(self._session_by_key)

    def keys_of(self, session: bytes) -> list[bytes]:
        """In the order in which they were saved."""
        return list(self._keys_by_session.get(session, ()))

    def owned_among(self, keys: Sequence[bytes], session: bytes) -> list[bytes]:
        return [key for key in keys if self._session_by_key.get(key) == session]

    def on_save(self, keys: Sequence[bytes], contexts: Sequence[RequestContext]) -> None:
        """These chunks are about to be written, each for the request with that context."""
        if not self._session_by_key and not any(context.session for context in contexts):
            return
        for key, context in zip(keys, contexts, strict=False):
            if key in self._session_by_key:
                self.on_use([key], context.session)
            elif context.session and not self._is_on_this_host(key):
                self._add(key, context.session)
        self._drop_evicted(CHECKS_PER_NEW_KEY * len(keys))

    def on_use(self, keys: Sequence[bytes], session: bytes) -> None:
        """A request of this session, or of none, has named these chunks."""
        session_by_key = self._session_by_key
        if session_by_key:
            self.forget([key for key in keys if session_by_key.get(key, session) != session])

    def forget(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            session = self._session_by_key.pop(key, None)
            if session:
                del self._keys_by_session[session][key]
                if not self._keys_by_session[session]:
                    del self._keys_by_session[session]

    def _add(self, key: bytes, session: bytes) -> None:
        self._session_by_key[key] = session
        session_keys = self._keys_by_session.setdefault(session, OrderedDict())
        session_keys[key] = None
        if len(session_keys) > MAX_KEYS_PER_SESSION:
            self.forget([next(iter(session_keys))])

    def _drop_evicted(self, max_checks: int) -> None:
        """Go round the table, a few keys at a time. That spares each eviction, in any tier, a call."""
        max_keys = 2 * self._count_chunks() + self._num_spare_keys
        for _ in range(max_checks):
            if len(self._session_by_key) <= max_keys:
                return
            oldest_key = next(iter(self._session_by_key))
            if self._is_on_this_host(oldest_key):
                self._session_by_key.move_to_end(oldest_key)
            else:
                self.forget([oldest_key])


class _LatestPrefix(NamedTuple):
    parts: list[bytes]
    """Packed keys, with no space in two parts. Each of SGLang's ranks names only its own."""
    prefetched_at: float | None = None
    """When the latest request that has prefetched it began."""


class LatestPrefixes:
    """The prefix that each session or retention has last used. The least recent are forgotten."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._by_name: OrderedDict[bytes, _LatestPrefix] = OrderedDict()

    def keys_of(self, name: bytes) -> list[bytes]:
        if name not in self._by_name:
            return []
        keys_by_part = [unpack_keys(part) for part in self._by_name[name].parts]
        return [key for key in chain.from_iterable(zip_longest(*keys_by_part)) if key]

    def note_prefetch(self, name: bytes, started_at: float | None) -> None:
        """A request may be there only to carry this hint, so its own short prompt must not replace the prefix."""
        if name in self._by_name:
            self._by_name[name] = self._by_name[name]._replace(prefetched_at=started_at)
            self._by_name.move_to_end(name)

    def add(self, name: bytes, keys: Sequence[bytes], started_at: float | None) -> None:
        packed_keys = b"".join(keys)
        former = self._by_name.get(name, _LatestPrefix([]))
        other_parts = [part for part in former.parts if part[:SPACE_BYTES] not in packed_keys]
        replaced_bytes = _bytes_of(former.parts) - _bytes_of(other_parts)
        carried_prefetch = started_at is not None and started_at == former.prefetched_at
        if not keys or (carried_prefetch and _bytes_of([packed_keys]) < replaced_bytes):
            return
        self.forget(name)
        self._by_name[name] = _LatestPrefix([*other_parts, packed_keys])
        self.num_bytes += _bytes_of(self._by_name[name].parts)
        while self.num_bytes > self._max_bytes:
            self.forget(next(iter(self._by_name)))

    def forget(self, name: bytes) -> None:
        if name in self._by_name:
            self.num_bytes -= _bytes_of(self._by_name.pop(name).parts)


def _bytes_of(parts: Sequence[bytes]) -> int:
    return sum(ENTRY_BYTES + len(part) for part in parts)
