"""What the store needs of a tier below host memory.

A tier's methods are called by the store's one thread, and must not wait. Whatever may wait, the tier returns as a
`TierOperation`. `TierExecutor` runs those for all tiers, and takes care of threads, deadlines and faults.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from kvlift.core.context import RequestContext
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.eviction import PrefixTTLs, TenantShares

Views = Sequence[memoryview]
"""A chunk's pages in the arena, in order."""

T = TypeVar("T")


class ChunkInfo(NamedTuple):
    num_pages: int
    kv_bytes: int
    """Its size on the device. 0 if only the chunk's header can tell."""
    saved_at: float
    """When its KV was saved, in seconds since 1970 by `AgeClock`."""
    tenant: bytes = UNKNOWN_TENANT


class LookupQuery(NamedTuple):
    """A lookup, as a shared tier gets it."""

    keys: Sequence[bytes]
    """All of the prefix: chunk by chunk, with one for each shard."""
    missing_positions: Sequence[int]
    """Among `keys`, of the chunks that this host lacks."""
    lookback_chunks: Sequence[int]
    """For each shard: how many chunks before a hit's end it needs, or 0 if it needs them all."""
    context: RequestContext
    probe_keys: Sequence[bytes] = ()
    """A few more to ask about in the same round trip. Each is of another prefix."""

    @property
    def missing_keys(self) -> list[bytes]:
        return [self.keys[position] for position in self.missing_positions]


class ClearScope(NamedTuple):
    """What a clear erases: the chunks that are in one of `spaces` and of one of `tenants`. None stands for any."""

    spaces: frozenset[bytes] | None = None
    tenants: frozenset[bytes] | None = None
    models: frozenset[str] = frozenset()
    """The names that `spaces` were found by. A shared tier may know more spaces of those models."""

    def covers(self, key: bytes, tenant: bytes) -> bool:
        is_in_spaces = self.spaces is None or key[:SPACE_BYTES] in self.spaces
        return is_in_spaces and (self.tenants is None or tenant in self.tenants)


class TierOperation(NamedTuple):
    run: Callable[[], object]
    """Called on another thread. It may wait, and fails by raising."""
    end: Callable[[bool], object] = lambda _: None
    """Called on the store's thread, once `run` has returned or will never be called, with whether it succeeded."""


def operation_with_result(run: Callable[[], T], on_result: Callable[[T], object]) -> TierOperation:
    """An operation that hands what `run` returns to `on_result`, on the store's thread, unless it fails."""
    results: list[T] = []

    def run_and_keep() -> None:
        results.append(run())

    def end(succeeded: bool) -> None:
        if succeeded:
            on_result(results.pop())

    return TierOperation(run_and_keep, end)


class ChunkDamaged(Exception):
    """The tier works, but this chunk is not what was written."""


class ChunkMissing(Exception):
    """The tier works, but can't give this chunk."""


class ChunkLarger(ChunkMissing):
    """The tier had guessed the chunk's size too low. It knows that now, so the next read will have room."""


class TierFull(Exception):
    """The tier works, but found no room for this chunk. It will make some for the next."""


class UpkeepUnfinished(Exception):
    """Upkeep has made progress, and needs another round."""


def _pause_upkeep() -> None:
    time.sleep(0.01)
    raise UpkeepUnfinished


PAUSED_UPKEEP = TierOperation(_pause_upkeep)
"""For upkeep that must wait for writes to end. The tier is asked again in a moment."""


class SpaceTally:
    """The number of chunks and of their pages, by the space that their keys are in."""

    def __init__(self) -> None:
        self.chunks: Counter[bytes] = Counter()
        self.pages: Counter[bytes] = Counter()

    def add(self, key: bytes, num_pages: int) -> None:
        space = key[:SPACE_BYTES]
        self.chunks[space] += 1
        self.pages[space] += num_pages

    def remove(self, key: bytes, num_pages: int) -> None:
        space = key[:SPACE_BYTES]
        self.chunks[space] -= 1
        self.pages[space] -= num_pages
        if not self.chunks[space]:
            del self.chunks[space]
            del self.pages[space]


class Tier(Protocol):
    """Keys are given in the order of their prefix, head first."""

    name: str
    """Tiers of one name, such as several drives, divide the chunks between them."""
    num_threads: int
    """How many reads, and how many writes, to run at once."""
    on_change: Callable[[bytes, bool], object]
    """The store sets it. The tier calls it with a key and whether it holds that chunk, whenever it learns so anew."""

    @property
    def capacity_pages(self) -> int:
        """0 while the tier can't be used."""

    @property
    def problem(self) -> str | None:
        """Why the tier can't be used, as a sentence for the operator."""

    @property
    def keys(self) -> Collection[bytes]: ...

    def gauges(self) -> dict[str, int]:
        """The tier's metrics, without its name in front."""

    def describe(self, key: bytes) -> ChunkInfo:
        """The chunk has 0 pages for as long as the tier is finding out its size."""

    def touch(self, keys: Sequence[bytes]) -> None: ...

    def read(self, key: bytes, into: Views, context: RequestContext) -> TierOperation:
        """`context` says which request the chunk is for."""

    def write(self, key: bytes, chunk: ChunkInfo, views: Views) -> TierOperation | None:
        """None if there is no room before writes or erasures have ended. On success, the key is among `keys`."""

    def erase(self, keys: Sequence[bytes], tenant: bytes = UNKNOWN_TENANT) -> None:
        """Forget these chunks at once, and destroy their bytes by the next upkeep. A shared tier needs the `tenant`."""

    @property
    def is_erasing(self) -> bool:
        """Whether room is about to become free."""

    def adopt(self, offers: Mapping[bytes, bytes]) -> None:
        """Give each former space's chunks to the space that it maps to, unless another has adopted them before."""

    @property
    def is_adopting(self) -> bool:
        """Whether upkeep has yet to decide on an offer."""

    def upkeep(self, durable: bool) -> TierOperation | None:
        """The tier's background work, if any is due. With `durable`, it makes all earlier writes and erasures safe."""


class LocalTier(Tier, Protocol):
    """A tier that is this store's alone, and so knows all that it holds."""

    @property
    def tally(self) -> SpaceTally: ...

    @property
    def model_names(self) -> Mapping[bytes, str]:
        """What the tier has kept of `set_model_names`, also over a restart."""

    @property
    def adopters(self) -> Mapping[bytes, bytes]:
        """The space that has adopted each former one."""

    @property
    def is_locked(self) -> bool:
        """Whether its `problem` is that it holds chunks of another key. They can only be counted and erased."""

    @property
    def has_unerased_bytes(self) -> bool:
        """Whether bytes of erased chunks are still to be destroyed."""

    def set_model_names(self, model_names: Mapping[bytes, str]) -> None:
        """Keep the name of each space's model."""

    def apply_ttls(self, prefix: Sequence[bytes], prefix_ttls: PrefixTTLs) -> None:
        """Place a prefix in the order of eviction, as the policy has decided at the end of its request."""

    @property
    def shares(self) -> TenantShares: ...

    def set_tenant_share(self, share: float) -> None:
        """Above this fraction of the tier, a tenant's own chunks are evicted first."""

    def demote(self, keys: Sequence[bytes]) -> None:
        """Make these chunks the first to be evicted, until they are used again."""

    def saved_outside(self, earliest: float, latest: float) -> list[bytes]:
        """The keys of the chunks that were saved before `earliest` or after `latest`."""

    def keys_in(self, scope: ClearScope) -> list[bytes]: ...

    def scrub(self) -> None:
        """Destroy, by the next upkeep, whatever is left of chunks that the tier no longer has."""


class SharedTier(Tier, Protocol):
    """A tier that other hosts fill too."""

    num_lookup_threads: int

    @property
    def num_unknown_tenant(self) -> int | None:
        """The result of `count_unknown_tenant`. None if that has failed, or if the tier can't count."""

    def is_worth_asking(self, query: LookupQuery) -> bool:
        """False if the engine would compute the missing chunks sooner than this tier would deliver them."""

    def is_worth_reading(self, key: bytes, context: RequestContext) -> bool:
        """False if a load that is under way had better be given up, and the rest computed."""

    def worth_writing(self, keys: set[bytes], describe: Callable[[bytes], ChunkInfo]) -> set[bytes]:
        """Those of host memory's chunks that the tier needs, for the first time or again."""

    def chunk_as_read(self, key: bytes, expected: ChunkInfo) -> ChunkInfo | None:
        """A chunk that has just been read may be smaller or older than `describe` had said. None if it is of no use."""

    def set_model(self, spaces: Sequence[bytes], names: Collection[str]) -> None:
        """Note what these spaces' model is called, if the tier can, so that any host can clear it by name."""

    def find(self, query: LookupQuery) -> TierOperation | None:
        """Bring `keys` up to date for the missing chunks. None if it is already."""

    def wipe(self, scope: ClearScope) -> None:
        """Erase all such chunks, whichever host has saved them."""

    def count_unknown_tenant(self, scope: ClearScope) -> None:
        """Count, by the next durable upkeep, the chunks in the scope's spaces whose tenant isn't known."""
