"""`Cache`, which checks each call's arguments and hands it to an `OffloadWorker`."""

import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

from kvlift.cache.arguments import CacheLayout
from kvlift.cache.hints import PrefixHints
from kvlift.cache.hit_counter import HitCounter
from kvlift.cache.open_jobs import OpenJobs
from kvlift.client.launch import NamedStore, PrivateStore
from kvlift.config import load_settings
from kvlift.core.context import RequestContext
from kvlift.core.hints import DEFAULT_RETAIN_SECONDS, MAX_RETAIN_SECONDS
from kvlift.core.keys import Hashes
from kvlift.core.namespaces import EngineIdentity
from kvlift.core.tenants import tenant_of
from kvlift.errors import UsageError
from kvlift.layout import PagedKV
from kvlift.logs import announce
from kvlift.stats import Stats
from kvlift.transfer.codec import Array
from kvlift.worker.loading import Loading
from kvlift.worker.saver import Saved
from kvlift.worker.signals import deferred_signals
from kvlift.worker.worker import OffloadWorker, describe_capacity

if TYPE_CHECKING:
    from torch import Tensor

Integers: TypeAlias = "Sequence[int] | Array | Tensor"

SAVE_WAIT_SECONDS = 5.0
"""How long a save waits for a store, or for room in it."""
_COUNTERS = ("lookups", "loaded_tokens", "saved_chunks", "dropped_chunks", "errors", "reconnects")


class Cache:
    """Saves the KV of prefixes from `kv`'s blocks, and restores it into others. Safe to call from several threads.

    `model` must name everything besides the tokens that decides the KV: weights, revision, adapter.
    `settings` are those of `docs/settings.md`. A miss or a dropped save is a result, and never raises.

    On a GPU, a job is ordered after the work already queued on the caller's current stream. Its blocks
    are the cache's until its future is done.
    """

    _identity: EngineIdentity | None = None
    """For an adapter that knows more of its model than a name."""

    def __init__(self, kv: PagedKV, model: str, **settings: object) -> None:
        config = load_settings(settings)
        self._layout = CacheLayout(kv, model, config.chunk_tokens)
        launcher = NamedStore(config.store) if config.store else PrivateStore(config)
        shown_name = model.encode(errors="replace").decode()
        identity = self._identity or EngineIdentity("Cache", "", {"model": model})
        self._worker = worker = OffloadWorker(self._layout.shards, config, launcher, shown_name, identity)
        try:
            chunk_bytes = sum(shard.max_chunk_bytes for shard in worker.shards)
            announce(describe_capacity(worker.store_capacity, chunk_bytes, self.chunk_tokens, worker.packs))
        except BaseException:
            worker.close()
            raise
        self._hit_counter = HitCounter(worker.metrics, config.log_requests)
        self._open_jobs = OpenJobs(on_close=worker.close)
        self._finalizer = weakref.finalize(self, self._open_jobs.close_in_background)
        # At exit there is nothing to do: the store ends with our connection.
        self._finalizer.atexit = False

    @property
    def chunk_tokens(self) -> int:
        """The tokens in a chunk, and so the step in which hits grow."""
        return self._layout.chunk_tokens

    @property
    def store(self) -> Path:
        """The store's socket. Another cache that is given it as the setting `store` shares the store."""
        return self._worker.store_path

    def lookup(self, tokens: "Integers | Hashes", salt: str | None = None) -> int:
        """How many leading tokens can be restored. They are kept for a few seconds, or start to come from disk."""
        with deferred_signals, self._open_jobs:
            checked = self._layout.check_tokens(tokens, salt, self._layout.kv)
            match = self._worker.lookup(checked.prefix, checked.num_chunks, self._context(salt))
            self._hit_counter.count_lookup(checked.num_tokens, match)
            return match.num_tokens

    def load(
        self,
        tokens: "Integers | Hashes",
        blocks: "Integers | Mapping[str, Integers]",
        salt: str | None = None,
        *,
        layers: range | None = None,
        kv: PagedKV | None = None,
    ) -> Loading:
        """Restore the longest stored prefix of `tokens` into `blocks`, which hold it from its first token.

        With `layers`, only those are loaded, one after another: see `Loading.wait_layer`. `kv` names other
        tensors of the cache's geometry, for this job alone.
        """
        with deferred_signals, self._open_jobs:
            self._worker.wake_store()
            kv = self._layout.check_kv(kv)
            checked = self._layout.check_tokens(tokens, salt, kv)
            targets = self._layout.check_blocks(blocks, checked.num_chunks, kv)
            self._layout.check_layers(layers)
            context = self._context(salt)
            loading = self._worker.load(checked.prefix, targets, context, self._worker.fence(), layers=layers)
            self._hit_counter.count_load(checked.num_tokens, checked.prefix, loading, self._worker.store_is_up)
            self._open_jobs.add(loading)
            return loading

    def save(
        self,
        tokens: "Integers | Hashes",
        blocks: "Integers | Mapping[str, Integers]",
        salt: str | None = None,
        *,
        kv: PagedKV | None = None,
    ) -> Future[Saved]:
        """Store each whole chunk of `tokens` that isn't stored yet. Once done, it is visible to lookups."""
        with deferred_signals, self._open_jobs:
            self._worker.wake_store()
            kv = self._layout.check_kv(kv)
            checked = self._layout.check_tokens(tokens, salt, kv)
            sources = self._layout.check_blocks(blocks, checked.num_chunks, kv)
            context = self._context(salt)
            saving = self._worker.save(checked.prefix, sources, context, self._worker.fence(), SAVE_WAIT_SECONDS)
            self._open_jobs.add(saving)
            return saving

    def retain(
        self, tokens: "Integers | Hashes", seconds: float = DEFAULT_RETAIN_SECONDS, salt: str | None = None
    ) -> int:
        """Keep the stored prefix of `tokens` in RAM for `seconds`, at most an hour. Return how many tokens are kept.

        They are fewer than are stored if the store's room for retained chunks runs out.
        """
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
            raise UsageError(f"seconds must be a number above 0, not {seconds!r}")
        with deferred_signals, self._open_jobs:
            return self._hints_for(tokens, salt).retain(float(min(seconds, MAX_RETAIN_SECONDS)))

    def release(self, tokens: "Integers | Hashes", salt: str | None = None) -> None:
        """End the retention of these same tokens, and make their chunks the first to be evicted."""
        with deferred_signals, self._open_jobs:
            self._hints_for(tokens, salt).release()

    def invalidate(self, tokens: "Integers | Hashes", salt: str | None = None) -> bool:
        """Erase all chunks of `tokens` from every tier, retained or not. False if the store is down."""
        with deferred_signals, self._open_jobs:
            return self._hints_for(tokens, salt).invalidate()

    def prefetch(self, tokens: "Integers | Hashes", salt: str | None = None) -> int:
        """Start to bring the stored prefix of `tokens` up to RAM. Return how many tokens are stored."""
        with deferred_signals, self._open_jobs:
            return self._hints_for(tokens, salt).prefetch()

    def flush(self) -> None:
        """Wait for all saves started so far, and until the lower tiers have them."""
        with deferred_signals, self._open_jobs:
            self._worker.flush()

    def stats(self) -> Stats:
        """Still answers after `close`, with the counters alone."""
        gauges = {}
        with deferred_signals, suppress(UsageError), self._open_jobs:
            gauges = self._worker.store_gauges()
        values = {field.name: gauges[field.name] for field in fields(Stats) if field.name in gauges}
        values |= {name: self._worker.metrics.total(name) for name in _COUNTERS}
        values["raw_chunks"] = self._worker.metrics.total("saved_chunks", "raw")
        return Stats(**values)

    def close(self) -> None:
        """Finish all jobs, and wait until a private store has gone. Calling it again does nothing."""
        self._finalizer.detach()
        self._open_jobs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hints_for(self, tokens: "Integers | Hashes", salt: str | None) -> PrefixHints:
        checked = self._layout.check_tokens(tokens, salt, self._layout.kv)
        return PrefixHints(self._worker, checked.prefix, checked.num_chunks, self._context(salt))

    def _context(self, salt: str | None) -> RequestContext:
        return RequestContext.for_request("", tenant_of(salt))
