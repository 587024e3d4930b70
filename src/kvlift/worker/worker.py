"""`OffloadWorker`: all that moves one device's KV to and from the store."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

from kvlift.client import LeaseRefused, StoreDown
from kvlift.client.hints import count_hints, send_hints_on_arrival, send_hints_on_finish
from kvlift.client.launch import EngineStore, NamedStore, PrivateStore, StoreLauncher
from kvlift.config import Settings
from kvlift.core.context import RequestContext
from kvlift.core.hints import HintAction, RequestHints
from kvlift.core.match import MatchResult, match_prefix
from kvlift.core.namespaces import EngineIdentity
from kvlift.core.prefix import PrefixKeys
from kvlift.errors import ConfigError
from kvlift.metrics import MetricsRecorder
from kvlift.transfer import mover_for, selfcheck
from kvlift.transfer.mover import ChunkBatch
from kvlift.units import format_size
from kvlift.worker.batches import KeyedBatch
from kvlift.worker.copies import DeviceCopies
from kvlift.worker.loader import Loader, LockedHit
from kvlift.worker.loading import Loading
from kvlift.worker.locked_prefix import LockedPrefix
from kvlift.worker.prefix_load import PrefixLoad
from kvlift.worker.reporter import StatsReporter
from kvlift.worker.saver import Saved, Saver
from kvlift.worker.session import StoreSession
from kvlift.worker.shards import DeviceShard

ENGINE_FLUSH_SECONDS = 3.0
"""An engine that is told to stop is soon killed. Its store finishes the writes by itself."""
_STORE_SETTINGS = ("disk_path", "max_age", "cluster_master", "object_url", "encryption_key_file", "trace_path")

log = logging.getLogger("kvlift")


class AcquiredPrefix(NamedTuple):
    locked: LockedPrefix | None
    """None if there is no hit. Otherwise it is the caller's to load or to close."""
    match: MatchResult
    """Of the locked chunks."""
    stored_chunks: int = 0
    """The length of the hit that all tiers together have, if the lower ones were asked."""


class OffloadWorker:
    """Safe to call from several threads. A fault at run time is a miss or a dropped save, and never raises.

    Loads and saves take a `fence` from the method of that name, and touch the device only after it.
    """

    def __init__(
        self,
        shards: Sequence[DeviceShard],
        settings: Settings,
        launcher: StoreLauncher,
        model: str,
        identity: EngineIdentity | None = None,
        *,
        for_engine: bool = False,
        other_sizes: Mapping[int, Sequence[DeviceShard]] | None = None,
    ) -> None:
        """Check the kernels on the shards' layouts, and connect to the store. Operators see `model` and `identity`.

        `other_sizes` has, by tensor-parallel size, the shards of other engines that hold this rank's heads.
        """
        self.shards = shards
        self.other_sizes = other_sizes or {}
        other_shards = [shard for size_shards in self.other_sizes.values() for shard in size_shards]
        self.device = shards[0].device
        self.packs = settings.packing == "on" or (settings.packing == "auto" and self.device.type == "cuda")
        # Only an engine takes the samples of a histogram. Elsewhere they would pile up.
        self.metrics = MetricsRecorder(keeps_samples=for_engine)
        self._reporter = StatsReporter(shards, model, identity, self.metrics, other_shards)
        ignored = [key for key in _STORE_SETTINGS if settings.store and getattr(settings, key)]
        if ignored:
            log.warning("kvlift ignores %s beside `store`: give them to that store instead", " and ".join(ignored))
        with ExitStack() as cleanup:
            self._mover = mover_for(self.device, settings.pin_memory)
            cleanup.callback(self._mover.close)
            for shard in shards:
                selfcheck.run(self._mover, shard.group, shard.format.tokens, self.packs)
            for shard in [*shards, *other_shards]:
                self._mover.prepare(shard.group, shard.format)
            new_spaces = {shard.former_space: shard.space for shard in shards if shard.former_space}
            self._session = StoreSession(launcher, self._mover, self.metrics, self._reporter, new_spaces, for_engine)
            cleanup.callback(self._session.close)
            flush_seconds = ENGINE_FLUSH_SECONDS if for_engine else float("inf")
            cleanup.callback(self._flush_store, isinstance(launcher, PrivateStore), flush_seconds)
            self._loader = Loader(self.metrics, counts_tokens=not for_engine)
            cleanup.callback(self._loader.close)
            self._saver = Saver(self._session, self._mover, self.metrics, self.packs)
            cleanup.callback(self._saver.close)
            self._cleanup = cleanup.pop_all()

    @classmethod
    def for_rank(
        cls,
        shards: Sequence[DeviceShard],
        settings: Settings,
        engine: str,
        model: str,
        identity: EngineIdentity | None = None,
        num_ranks: int = 1,
        other_sizes: Mapping[int, Sequence[DeviceShard]] | None = None,
    ) -> Self:
        """The worker of one rank. The `num_ranks` on this host that give the same `engine` name share a store."""
        launcher = NamedStore(settings.store) if settings.store else EngineStore(engine, settings, num_ranks)
        return cls(shards, settings, launcher, model, identity, for_engine=True, other_sizes=other_sizes)

    @property
    def store_path(self) -> Path:
        return self._session.path

    @property
    def store_capacity(self) -> int:
        """The arena's size in bytes. 0 if the store was not there at start."""
        return self._session.capacity

    @property
    def store_is_up(self) -> bool:
        return self._session.is_up

    @property
    def loads_beside_model(self) -> bool:
        """Whether a load by layer can run beside the model without slowing it."""
        return self._mover.loads_beside_model

    def enqueue_layers_in_background(self) -> None:
        """For a caller that sleeps right after it has started a load by layer, and so leaves the GIL to a thread."""
        self._mover.enqueues_layers_in_background = True

    def fence(self) -> object:
        """A mark behind all the work that the calling thread has queued on the device."""
        return self._mover.fence()

    def wake_store(self) -> None:
        """Have the store wake up while the caller prepares a load or a save."""
        self._session.wake_store()

    def lookup(
        self, prefix: PrefixKeys, num_chunks: int, context: RequestContext, spin: bool = True, promises: bool = True
    ) -> MatchResult:
        """Find the longest hit in any tier. If it `promises`, the store keeps it briefly, and starts to prefetch it."""
        self.metrics.record("lookups", 1)
        with suppress(StoreDown), self._session.use() as client:
            tier_flags = client.lookup(prefix.keys(num_chunks), context, spin, prefix.lookback_chunks)
            match = match_prefix(prefix, tier_flags)
            if match.num_chunks and promises:
                client.promise(prefix.needed_keys(match.num_chunks), context)
            return match
        return match_prefix(prefix, b"")

    def acquire(
        self, prefix: PrefixKeys, num_chunks: int, context: RequestContext, deadline: float | None, num_ranks: int = 1
    ) -> AcquiredPrefix:
        """Look up a prefix of all our shards for an engine that can't recompute a failed load: the hit is locked.

        Given a `deadline`, wait until then for the lower tiers. So many ranks do the same for one request.
        """
        self.metrics.record("lookups", 1)
        formats = [shard.format for shard in self.shards]
        with suppress(StoreDown, LeaseRefused), ExitStack() as cleanup:
            locked = cleanup.enter_context(LockedPrefix(self._session, self.metrics, prefix, formats, context))
            locked.lock(range(num_chunks * len(self.shards)))
            stored_chunks = 0
            if deadline is not None and locked.has_lower_tiers:
                stored_chunks = locked.fetch_longest_hit(num_chunks, deadline, num_ranks)
            match = locked.match(num_chunks)
            if not match.num_chunks:
                return AcquiredPrefix(None, match, stored_chunks)
            cleanup.pop_all()
            return AcquiredPrefix(locked, match, stored_chunks)
        return AcquiredPrefix(None, match_prefix(prefix, b""))

    def load(
        self,
        prefix: PrefixKeys,
        targets: Sequence[ChunkBatch],
        context: RequestContext,
        fence: object,
        *,
        layers: range | None = None,
        all_or_nothing: bool = False,
    ) -> Loading:
        """Start to load the longest hit. Each shard has a target, with a row of blocks for each of the prefix's chunks.

        Given `layers`, only those are loaded, one after another. With `all_or_nothing`, a shorter hit is a miss and
        the store is never asked for a lookup, which might have to wait for a cluster.
        """
        copies = DeviceCopies(self._mover, fence, layers)
        load = PrefixLoad(self._session, self.metrics, copies, prefix, targets, context, all_or_nothing)
        return self._loader.load(load)

    def load_locked(
        self, hits: Sequence[LockedHit], targets: Sequence[Sequence[ChunkBatch]], fence: object, layers: range
    ) -> Loading:
        """Start to load hits from `acquire` together, layer by layer. They are unlocked when the copy ends.

        Each hit has a target for each shard, with a row of blocks for each chunk that the hit needs.
        """
        return self._loader.load_locked(hits, targets, DeviceCopies(self._mover, fence, layers))

    def save(
        self,
        prefix: PrefixKeys,
        sources: Sequence[ChunkBatch],
        context: RequestContext,
        fence: object,
        wait_seconds: float,
    ) -> Future[Saved]:
        """Start to save what the store lacks of a whole prefix. It waits up to `wait_seconds` for a store and room."""
        return self._saver.save_prefix(prefix, sources, context, fence, wait_seconds)

    def save_chunks(
        self, batches: Sequence[KeyedBatch], context: RequestContext, fence: object, *, blocking: bool = False
    ) -> Future[bool]:
        """Start to save chunks that an engine has picked, or drop them at once. The result is whether all are stored.

        A `blocking` save ends on the calling thread, as soon as can be. It busy-waits, which slows other threads.
        """
        return self._saver.save_chunks(batches, context, fence, blocking)

    def touch(self, keys: list[bytes], context: RequestContext) -> None:
        """Tell eviction that a prefix was used. The keys go chunk by chunk, head first."""
        with suppress(StoreDown), self._session.use() as client:
            client.touch(keys, context)

    def hint(
        self, action: HintAction, name: bytes, keys: list[bytes], context: RequestContext, seconds: float
    ) -> int | None:
        """Apply a `protocol.HintRequest`. Return how many leading keys are retained, or None if the store is down."""
        with suppress(StoreDown), self._session.use() as client:
            return client.hint(action, name, keys, context, seconds)
        return None

    def hints_on_arrival(self, hints: RequestHints, context: RequestContext) -> None:
        """Count a request's hints, and apply those that come before its lookup."""
        count_hints(self.metrics, hints)
        with suppress(StoreDown), self._session.use() as client:
            send_hints_on_arrival(client, hints, context)

    def hints_on_finish(self, hints: RequestHints, keys: list[bytes], context: RequestContext) -> None:
        """Apply the rest, once the request's saves have ended. `keys` are those of its last `touch`."""
        with suppress(StoreDown), self._session.use() as client:
            send_hints_on_finish(client, hints, keys, context)

    def store_gauges(self) -> dict[str, int]:
        """Empty while the store is down."""
        with suppress(StoreDown), self._session.use() as client:
            return client.gauges()
        return {}

    def set_identity(self, identity: EngineIdentity) -> None:
        """The store hears of it within a moment."""
        self._reporter.identity = identity

    def flush(self) -> None:
        """Wait for all saves started so far, and until the lower tiers have them."""
        self._saver.flush()
        self._flush_store()

    def close(self) -> None:
        """Finish all loads and saves, and leave the store. Calling it again does nothing."""
        self._cleanup.close()

    def _flush_store(self, leaving: bool = False, seconds: float = float("inf")) -> None:
        # A tier that fails is counted in the store's gauges.
        with suppress(StoreDown), self._session.use() as client:
            if client.lower_tiers:
                client.flush(leaving, seconds)


def describe_capacity(capacity: int, chunk_bytes: int, chunk_tokens: int, packs: bool) -> str:
    """Say how many tokens a store holds, for the start-up line. Raises `ConfigError` if it holds none."""
    if chunk_bytes > capacity:
        raise ConfigError(
            f"host_size is {format_size(capacity)}, but one chunk of {chunk_tokens} tokens takes "
            f"{format_size(chunk_bytes)}: raise host_size or lower chunk_tokens"
        )
    num_tokens = capacity // chunk_bytes * chunk_tokens
    line = f"{format_size(capacity)} of host memory holds {num_tokens:,} tokens"
    return f"{line} before packing" if packs else line
