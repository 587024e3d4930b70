"""`Cache`, which checks each call and hands it to the loader or the saver."""

import logging
import sys
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

from kvlift.cache.jobs import Jobs
from kvlift.cache.link import Link
from kvlift.cache.loading import Loader, Loading
from kvlift.cache.prefix import Geometry
from kvlift.cache.saving import Saved, Saver
from kvlift.cache.signals import guard
from kvlift.config import load_settings
from kvlift.errors import ConfigError, UsageError
from kvlift.keys import Hashes
from kvlift.layout import PagedKV
from kvlift.stats import Counters, Stats
from kvlift.store.client import StoreDown
from kvlift.store.protocol import PAGE, Probe, Promise, Report
from kvlift.transfer import mover_for, selfcheck
from kvlift.transfer.chunk import round_up
from kvlift.transfer.codec import Array
from kvlift.units import format_size

if TYPE_CHECKING:
    from torch import Tensor

Integers: TypeAlias = "Sequence[int] | Array | Tensor"

log = logging.getLogger("kvlift")


class Cache:
    """Saves the KV of prefixes from `kv`'s blocks, and restores it into others. Safe to call from several threads.

    `model` must name everything besides the tokens that decides the KV: weights, revision, adapter.
    `settings` are those of `docs/settings.md`. A miss or a dropped save is a result, and never raises.

    On a GPU, a job is ordered after the work already queued on the caller's current stream. Its blocks
    are the cache's until its future is done.
    """

    def __init__(self, kv: PagedKV, model: str, **settings: object) -> None:
        config = load_settings(settings)
        self._geometry = geometry = Geometry(kv, model, config.chunk_tokens)
        self._counters = Counters()
        self._jobs = Jobs()
        pack = config.packing == "on" or (config.packing == "auto" and kv.device.type == "cuda")
        with ExitStack() as parts:
            mover = mover_for(kv.device, config.pin_memory)
            parts.callback(mover.close)
            for track in geometry.tracks:
                selfcheck.run(mover, kv.groups[track.name], geometry.chunk_tokens, pack)
                mover.prepare(kv.groups[track.name], track.format)
            self._link = Link(config, mover, self._counters)
            parts.callback(self._link.close)
            self._announce(pack)
            self._loader = Loader(self._link, mover, self._counters)
            parts.callback(self._loader.close)
            self._saver = Saver(self._link, mover, self._counters, pack)
            parts.callback(self._saver.close)
            self._jobs.on_close = parts.pop_all().close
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
        """How many leading tokens can be restored. They are kept from eviction for a few seconds."""
        with guard, self._jobs:
            prefix = self._geometry.prefix(tokens, salt, self._geometry.kv)
            self._counters.add(lookups=1)
            with suppress(StoreDown), self._link.use() as attached:
                keys = prefix.keys(prefix.chunks)
                if hit := prefix.hit(attached.store.ask(Probe(keys), bytes)):
                    attached.store.tell(Promise([keys[at] for at in sorted(chain(*prefix.needed(hit)))]))
                return hit * self.chunk_tokens
            return 0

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
            return self._jobs.follow(self._loader.start(prefix, pages, layers))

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
            return self._jobs.follow(self._saver.start(prefix, pages))

    def flush(self) -> None:
        """Wait for all saves started so far."""
        with guard, self._jobs:
            self._saver.flush()

    def stats(self) -> Stats:
        """Still answers after `close`, with the counters alone."""
        gauges = {}
        with guard, suppress(StoreDown, UsageError), self._jobs, self._link.use() as attached:
            gauges = attached.store.ask(Report(), dict[str, int])
        return self._counters.snapshot(gauges)

    def close(self) -> None:
        """Finish all jobs, and wait until a private store has gone. Calling it again does nothing."""
        self._finalizer.detach()
        self._jobs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _announce(self, pack: bool) -> None:
        capacity = self._link.capacity
        each = sum(round_up(track.format.raw_size, PAGE) for track in self._geometry.tracks)
        if each > capacity:
            raise ConfigError(
                f"host_size is {format_size(capacity)}, but one chunk of {self.chunk_tokens} tokens takes "
                f"{format_size(each)}: raise host_size or lower chunk_tokens"
            )
        tokens = capacity // each * self.chunk_tokens
        line = f"kvlift: {format_size(capacity)} of host memory holds {tokens:,} tokens{' before packing' * pack}"
        # Worth seeing by default, so it gets through unless the program has said otherwise about our logger.
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
        if log.hasHandlers():
            log.info(line)
        elif log.isEnabledFor(logging.INFO):
            print(line, file=sys.stderr)
