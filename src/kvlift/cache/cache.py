"""`Cache`, which checks each call and hands it to the loader or the saver."""

import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

from kvlift.cache.accounts import Accounts
from kvlift.cache.crew import Crew, holds
from kvlift.cache.jobs import Jobs
from kvlift.cache.loading import Loading
from kvlift.cache.prefix import Geometry
from kvlift.cache.saving import Saved
from kvlift.cache.signals import guard
from kvlift.config import load_settings
from kvlift.errors import UsageError
from kvlift.keys import Hashes
from kvlift.layout import PagedKV
from kvlift.logs import announce
from kvlift.namespaces import Origin
from kvlift.stats import Stats
from kvlift.store.client import StoreDown
from kvlift.store.launch import NamedStore, PrivateStore
from kvlift.store.protocol import Name, Probe, Promise, Report
from kvlift.transfer.codec import Array

if TYPE_CHECKING:
    from torch import Tensor

Integers: TypeAlias = "Sequence[int] | Array | Tensor"


class Cache:
    """Saves the KV of prefixes from `kv`'s blocks, and restores it into others. Safe to call from several threads.

    `model` must name everything besides the tokens that decides the KV: weights, revision, adapter.
    `settings` are those of `docs/settings.md`. A miss or a dropped save is a result, and never raises.

    On a GPU, a job is ordered after the work already queued on the caller's current stream. Its blocks
    are the cache's until its future is done.
    """

    _origin: Origin | None = None
    """For an adapter that knows more of its model than a name."""

    def __init__(self, kv: PagedKV, model: str, **settings: object) -> None:
        config = load_settings(settings)
        self._geometry = geometry = Geometry(kv, model, config.chunk_tokens)
        self._jobs = Jobs()
        launcher = NamedStore(config.store) if config.store else PrivateStore(config)
        name = Name([track.space for track in geometry.tracks], model.encode(errors="replace").decode())
        groups = [(kv.groups[track.name], track.format) for track in geometry.tracks]
        origin = self._origin or Origin("Cache", "", {"model": model})
        crew = Crew(kv.device, groups, config, launcher, name, origin, [track.layout for track in geometry.tracks])
        self._herald, self._accounts = crew.herald, Accounts(crew.metrics, config.log_requests, self.chunk_tokens)
        self._metrics, self._link, self._loader, self._saver = crew.metrics, crew.link, crew.loader, crew.saver
        try:
            announce(holds(crew.link.capacity, crew.chunk_bytes, self.chunk_tokens, crew.packs))
        except BaseException:
            crew.close()
            raise
        self._jobs.on_close = crew.close
        # At exit there is nothing to do: the store ends with our connection.
        self._finalizer = weakref.finalize(self, self._jobs.abandon)
        self._finalizer.atexit = False

    @property
    def chunk_tokens(self) -> int:
        """The tokens in a chunk, and so the step in which hits grow."""
        return self._geometry.chunk_tokens

    @property
    def store(self) -> Path:
        """The store's socket. Another cache that is given it as the setting `store` shares the store."""
        return self._link.path

    def lookup(self, tokens: "Integers | Hashes", salt: str | None = None) -> int:
        """How many leading tokens can be restored. They are kept for a few seconds, or start to come from disk."""
        with guard, self._jobs:
            prefix = self._geometry.prefix(tokens, salt, self._geometry.kv)
            self._metrics.record("lookups", 1)
            try:
                with self._link.use() as attached:
                    keys = prefix.keys(prefix.chunks)
                    flags: bytes | None = attached.store.ask(Probe(keys), bytes)
                    if hit := prefix.hit(flags or b""):
                        attached.store.tell(Promise([keys[at] for at in sorted(chain(*prefix.needed(hit)))]))
            except StoreDown:
                hit, flags = 0, None
            self._accounts.lookup(prefix, hit, flags)
            return hit * self.chunk_tokens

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
        with guard, self._jobs:
            self._link.wake()
            kv = self._geometry.accept(kv)
            prefix = self._geometry.prefix(tokens, salt, kv)
            pages = self._geometry.pages(blocks, prefix.chunks, kv)
            self._geometry.check_layers(layers)
            started, loading = time.monotonic(), self._loader.start(prefix, pages, layers)
            self._accounts.load(prefix, layers, started, self._link.up, loading)
            return self._jobs.follow(loading)

    def save(
        self,
        tokens: "Integers | Hashes",
        blocks: "Integers | Mapping[str, Integers]",
        salt: str | None = None,
        *,
        kv: PagedKV | None = None,
    ) -> Future[Saved]:
        """Store each whole chunk of `tokens` that isn't stored yet. Once done, it is visible to lookups."""
        with guard, self._jobs:
            self._link.wake()
            kv = self._geometry.accept(kv)
            prefix = self._geometry.prefix(tokens, salt, kv)
            pages = self._geometry.pages(blocks, prefix.chunks, kv)
            started, saving = time.monotonic(), self._saver.start(prefix, pages)
            self._accounts.save(started, saving)
            return self._jobs.follow(saving)

    def flush(self) -> None:
        """Wait for all saves started so far, and until the lower tiers have them."""
        with guard, self._jobs:
            self._saver.flush()
            self._link.flush()

    def stats(self) -> Stats:
        """Still answers after `close`, with the counters alone."""
        gauges = {}
        with guard, suppress(StoreDown, UsageError), self._jobs, self._link.use() as attached:
            gauges = attached.store.ask(Report(), dict[str, int])
        total = self._metrics.total
        counted = ("lookups", "loaded_tokens", "saved_chunks", "dropped_chunks", "errors", "reconnects")
        return Stats(**{name: total(name) for name in counted}, raw_chunks=total("saved_chunks", "raw"), **gauges)

    def close(self) -> None:
        """Finish all jobs, and wait until a private store has gone. Calling it again does nothing."""
        self._finalizer.detach()
        self._jobs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
