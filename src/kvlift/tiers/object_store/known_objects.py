"""What a store last heard of the chunks in a bucket, which other hosts fill and evict too."""

import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container
from typing import NamedTuple

from kvlift.core.keys import SPACE_BYTES
from kvlift.tiers.object_store.names import MAX_DEPTH

MAX_KNOWN = 1 << 18
MAX_HOLES = 4096
MAX_SPACES = 4096
SIZES_PER_SPACE = 32


class KnownObject(NamedTuple):
    """Times are by `time.monotonic`."""

    key_hash: str
    tenant: bytes
    num_pages: int
    """0 if a search has only taken it to be there."""
    written_at: float
    heard_at: float


class KnownObjectCache:
    """Only the store's thread may use it."""

    def __init__(self, on_change: Callable[[bytes, bool], object]) -> None:
        self.by_key: OrderedDict[bytes, KnownObject] = OrderedDict()
        """What was heard of longest ago comes first."""
        self.holes: OrderedDict[bytes, None] = OrderedDict()
        """The chunks that a load has missed in the middle of a prefix."""
        self._on_change = on_change
        self._keys_by_folder: dict[str, set[bytes]] = defaultdict(set)
        self._recent_pages_by_space: dict[bytes, deque[int]] = defaultdict(lambda: deque(maxlen=SIZES_PER_SPACE))

    def remember(self, key: bytes, key_hash: str, tenant: bytes, num_pages: int = 0, written_at: float = 0.0) -> None:
        """Without `num_pages`, what was known of the object's size and age is kept."""
        now = time.monotonic()
        known = self.by_key.pop(key, None)
        if known and not num_pages:
            self.by_key[key] = known._replace(heard_at=now)
            return
        self.by_key[key] = KnownObject(key_hash, tenant, num_pages, written_at if num_pages else now, now)
        if num_pages:
            self.holes.pop(key, None)
            if len(self._recent_pages_by_space) > MAX_SPACES:
                self._recent_pages_by_space.clear()
            self._recent_pages_by_space[key[:SPACE_BYTES]].append(num_pages)
        if not known:
            self._keys_by_folder[key_hash[:MAX_DEPTH]].add(key)
            self._on_change(key, True)
        if len(self.by_key) > MAX_KNOWN:
            self.forget(next(iter(self.by_key)))

    def pages_to_read(self, key: bytes) -> int:
        """The chunk's size if that is known, or else most likely enough room. Asking would double the requests."""
        num_pages = self.by_key[key].num_pages
        if num_pages:
            return num_pages
        recent_pages = self._recent_pages_by_space.get(key[:SPACE_BYTES]) or [1]
        largest = max(recent_pages)
        # Raw chunks are all of one size, and packed ones differ by a few percent.
        if len(recent_pages) > 1 and min(recent_pages) == largest:
            return largest
        return largest + largest // 32 + 1

    def forget(self, key: bytes) -> None:
        known = self.by_key.pop(key, None)
        if known:
            self._keys_by_folder[known.key_hash[:MAX_DEPTH]].remove(key)
            self._on_change(key, False)

    def forget_if(self, is_gone: Callable[[bytes, bytes], bool]) -> None:
        """`is_gone` gets each chunk's key and tenant."""
        for key in [key for key, known in self.by_key.items() if is_gone(key, known.tenant)]:
            self.forget(key)

    def forget_unlisted(self, digits: str, key_hashes: Container[str], listed_at: float) -> None:
        """A listing of the chunks whose hashes start with `digits` has found only `key_hashes`."""
        for folder, keys in self._keys_by_folder.items():
            if not folder.startswith(digits):
                continue
            for key in list(keys):
                known = self.by_key[key]
                if known.key_hash not in key_hashes and known.heard_at < listed_at:
                    self.forget(key)

    def note_hole(self, key: bytes) -> None:
        self.forget(key)
        self.holes[key] = None
        if len(self.holes) > MAX_HOLES:
            self.holes.popitem(last=False)
