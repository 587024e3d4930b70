"""A worker's connection to its store, which is replaced in the background when it is lost."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kvlift.client import BlockingClient, StoreDown
from kvlift.client.launch import NamedStore, PrivateStore, StoreLauncher
from kvlift.errors import ConfigError
from kvlift.metrics import MetricsRecorder
from kvlift.transfer.mover import DeviceError, Mover
from kvlift.worker.reporter import StatsReporter

FIRST_RETRY_SECONDS = 0.1
MAX_RETRY_SECONDS = 5.0
WATCH_SECONDS = 0.25
ENGINE_DEADLINE_SECONDS = 1.0
"""For each call to the store. It is short because an engine leases a load on the thread that runs the model."""
ADOPT_SECONDS = 15.0
"""How long a worker waits for the tiers to adopt its former spaces. They go on trying after that."""

log = logging.getLogger("kvlift")


class AttachedStore(NamedTuple):
    client: BlockingClient
    arena: memoryview
    """The store's memory, mapped into this process."""


class StoreSession:
    """Safe to use from several threads."""

    def __init__(
        self,
        launcher: StoreLauncher,
        mover: Mover,
        metrics: MetricsRecorder,
        reporter: StatsReporter,
        new_spaces: Mapping[bytes, bytes],
        for_engine: bool,
    ) -> None:
        """Each store is asked to serve the chunks of the former spaces in `new_spaces` under the new ones.

        An engine has a shorter deadline, and starts even if the store that its settings name is not there yet.
        """
        self.path = launcher.path
        self._launcher = launcher
        self._mover = mover
        self._metrics = metrics
        self._reporter = reporter
        self._new_spaces = new_spaces
        self._for_engine = for_engine
        self._changed = threading.Condition()
        self._num_users = 0
        self._closed = threading.Event()
        self._wake_watcher = threading.Event()
        self._lost_client: BlockingClient | None = None
        self._store = self._attach_at_start()
        self.capacity = self._store.client.capacity if self._store else 0
        """Of the first store. 0 if that was not there."""
        self._watcher = threading.Thread(target=self._watch, name="kvlift-session", daemon=True)
        self._watcher.start()

    @property
    def is_up(self) -> bool:
        return self._store is not None

    def hold(self, wait_seconds: float = 0) -> AttachedStore:
        """Keep the connection, and so its leases, and the arena, until `release`. Raises `StoreDown` without one."""
        with self._changed:
            store = self._store or self._changed.wait_for(lambda: self._store, wait_seconds)
            if not store:
                raise StoreDown("not connected")
            self._num_users += 1
            return store

    def release(self, store: AttachedStore) -> None:
        if store.client.failure:
            self._mark_lost(store, store.client.failure)
        with self._changed:
            self._num_users -= 1
            if not self._num_users:
                self._changed.notify_all()

    @contextmanager
    def use(self, wait_seconds: float = 0) -> Iterator[BlockingClient]:
        """`hold` the store for the length of a `with` block."""
        store = self.hold(wait_seconds)
        try:
            yield store.client
        finally:
            self.release(store)

    def wake_store(self) -> None:
        """Have the store wake up while the caller prepares its next call."""
        store = self._store
        if store:
            # If the store is down, that next call will find out.
            with suppress(StoreDown):
                store.client.prepare()

    def close(self) -> None:
        """Nobody may be holding the store."""
        self._closed.set()
        self._wake_watcher.set()
        self._watcher.join()
        if self._store:
            with suppress(StoreDown):
                self._reporter.report_changes(self._store.client)
            self._lost_client = self._store.client
            self._store = None
        self._unpin_arena()
        self._close_lost_client()

    def _attach_at_start(self) -> AttachedStore | None:
        try:
            return self._attach()
        except (StoreDown, OSError) as problem:
            if not isinstance(self._launcher, NamedStore):
                raise ConfigError(f"kvlift's store could not start: {problem}") from None
            why = f"can't use {str(self.path)!r}: {problem}"
            if not self._for_engine:
                raise ConfigError(f"store: {why}. Unset it for a private store") from None
            log.warning("kvlift starts uncached, and keeps trying, since it %s", why)
            return None

    def _attach(self) -> AttachedStore:
        client = None
        try:
            client = self._launcher.start()
            if client.is_full:
                # The old connection may be what fills it.
                self._close_lost_client()
                raise StoreDown("it has too many clients")
            for problem in client.problems:
                log.warning("kvlift: %s", problem)
            self._reporter.report_all(client)
            if self._new_spaces:
                # Waiting here lets the engine's first lookup find those chunks.
                client.adopt(self._new_spaces, ADOPT_SECONDS)
            if self._for_engine:
                client.set_deadline(ENGINE_DEADLINE_SECONDS)
            arena = client.map_arena()
            self._mover.attach(arena)
        except BaseException:
            self._unpin_arena()
            if client:
                client.close()
            self._launcher.reap()
            raise
        self._close_lost_client()
        return AttachedStore(client, arena)

    def _unpin_arena(self) -> None:
        try:
            self._mover.attach(None)
        except DeviceError as error:
            log.warning("kvlift could not unpin its host memory: %s", error)

    def _close_lost_client(self) -> None:
        if self._lost_client:
            self._lost_client.close()
            self._lost_client = None
            self._launcher.reap()

    def _mark_lost(self, store: AttachedStore, reason: str) -> None:
        with self._changed:
            if self._store is not store:
                return
            self._metrics.record("errors", 1)
            self._lost_client = store.client
            self._store = None
        self._wake_watcher.set()
        log.warning("kvlift lost its store (%s). Lookups miss until it is back.", reason)

    def _watch(self) -> None:
        """Watch the store even while idle: a dead one's arena stays in memory until all have let go of it."""
        while not self._closed.is_set():
            if self._store is None:
                self._reconnect()
            elif self._wake_watcher.wait(WATCH_SECONDS):
                self._wake_watcher.clear()
            else:
                self._check_store()

    def _check_store(self) -> None:
        store = self._store
        if not store:
            return
        if store.client.has_hung_up:
            self._mark_lost(store, "it closed the connection")
            return
        try:
            self._reporter.report_changes(store.client)
        except StoreDown as down:
            self._mark_lost(store, str(down))

    def _reconnect(self) -> None:
        with self._changed:
            # Copies under way finish from the old arena, which their leases still protect.
            self._changed.wait_for(lambda: not self._num_users)
        self._unpin_arena()
        log_level = logging.WARNING if self._lost_client else logging.DEBUG
        pause = FIRST_RETRY_SECONDS
        while not self._closed.is_set():
            # An engine's store exits with its last client. If it only missed a deadline, the old connection must keep
            # it and its KV alive until there is a new one. A dead or private store must first give back its memory.
            if self._lost_client and (self._lost_client.has_hung_up or isinstance(self._launcher, PrivateStore)):
                self._close_lost_client()
            try:
                store = self._attach()
            except (StoreDown, ConfigError, OSError) as problem:
                log.log(log_level, "kvlift has no store yet: %s", problem)
                log_level = logging.DEBUG
                self._closed.wait(pause)
                pause = min(2 * pause, MAX_RETRY_SECONDS)
                continue
            self._metrics.record("reconnects", 1)
            log.info("kvlift has a store at %r", str(self.path))
            with self._changed:
                self._store = store
                self._changed.notify_all()
            return
