"""What the store needs of a tier below host memory.

A tier's methods are called by the store's one thread, and must not wait. Whatever may wait, it returns as an
`Operation`. Threads, deadlines and the handling of faults are `Guard`'s, for all tiers.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from kvlift.core.context import RequestContext
from kvlift.core.keys import SPACE_BYTES
from kvlift.eviction import Verdict

Views = Sequence[memoryview]
"""A chunk's pages in the arena, in order."""


class Chunk(NamedTuple):
    pages: int
    kv_bytes: int
    """0 if only the chunk itself can tell."""
    born: float
    """When its KV was saved, in seconds since 1970 by `clock`."""


class Operation(NamedTuple):
    run: Callable[[], object]
    """Called on another thread. It may wait, and fails by raising."""
    end: Callable[[bool], object] = lambda _: None
    """Called on the store's thread, once `run` has returned or will never be called: did it succeed?"""


class Damaged(Exception):
    """The tier works, but this chunk is not what was written."""


class Missing(Exception):
    """The tier works, but can't give this chunk."""


class Full(Exception):
    """The tier works, but found no room for this chunk. It will make some for the next."""


class Unfinished(Exception):
    """Upkeep has made progress, and needs another round."""


class Tally:
    """Chunks and their pages, by the space that their keys are in."""

    def __init__(self) -> None:
        self.chunks: Counter[bytes] = Counter()
        self.pages: Counter[bytes] = Counter()

    def add(self, key: bytes, pages: int) -> None:
        """Negative `pages` take a chunk away."""
        space = key[:SPACE_BYTES]
        self.chunks[space] += 1 if pages > 0 else -1
        self.pages[space] += pages
        if not self.chunks[space]:
            del self.chunks[space], self.pages[space]


class Tier(Protocol):
    """Keys are given in the order of their prefix, head first."""

    name: str
    """Tiers of one name, such as several drives, share the chunks between them."""
    threads: int
    """How many reads, and how many writes, to run at once."""

    @property
    def pages(self) -> int:
        """Its capacity; 0 while it can't be used."""

    @property
    def problem(self) -> str | None:
        """Why it can't be used, as a sentence for the operator."""

    @property
    def keys(self) -> Collection[bytes]: ...

    def report(self) -> dict[str, int]:
        """Metrics of its own, without its name in front."""

    def describe(self, key: bytes) -> Chunk:
        """It has 0 pages for as long as the tier is finding out."""

    def touch(self, keys: Sequence[bytes]) -> None: ...

    def read(self, key: bytes, into: Views, context: RequestContext) -> Operation:
        """`context` says which request it is for."""

    def write(self, key: bytes, chunk: Chunk, views: Views) -> Operation | None:
        """None if it has no room before writes or erasures have ended. The key is among `keys` once this succeeds."""

    def erase(self, keys: Sequence[bytes]) -> None:
        """Forget these at once, and destroy their bytes by the next upkeep."""

    @property
    def erasing(self) -> bool:
        """Whether room is about to become free."""

    def adopt(self, offers: Mapping[bytes, bytes]) -> None:
        """Give each former space's chunks to the space that it maps to, unless another has taken them before."""

    @property
    def adopting(self) -> bool:
        """Whether upkeep has yet to decide on an offer."""

    def upkeep(self, durable: bool) -> Operation | None:
        """Work of its own, if any is due. With `durable`, it ends with all earlier writes and erasures safe."""


class LocalTier(Tier, Protocol):
    """One that is this store's alone, and so knows all that it holds."""

    @property
    def tally(self) -> Tally: ...

    @property
    def models(self) -> Mapping[bytes, str]:
        """What it has kept of `name_models`."""

    @property
    def takers(self) -> Mapping[bytes, bytes]:
        """The space that has adopted each former one."""

    @property
    def unerased(self) -> bool:
        """Whether bytes of erased chunks are still to be destroyed."""

    def name_models(self, models: Mapping[bytes, str]) -> None:
        """Keep the name of each space's model."""

    def settle(self, prefix: Sequence[bytes], verdict: Verdict) -> None:
        """A request has ended, and the level's policy has judged it."""

    def born_outside(self, earliest: float, latest: float) -> list[bytes]: ...

    def scrub(self) -> None:
        """Destroy, by the next upkeep, whatever is left of chunks that it no longer has."""


class SharedTier(Tier, Protocol):
    """One that other hosts fill too."""

    def find(self, keys: Sequence[bytes]) -> Operation | None:
        """Bring `keys` up to date for these. None if it is already."""

    def wipe(self, spaces: Collection[bytes] | None) -> None:
        """Like `erase`, for all that any host has saved in these spaces, or in any."""
