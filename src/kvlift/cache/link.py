"""The store as a cache sees it: there or not, and replaced in the background when it has gone."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from kvlift.cache.herald import Herald
from kvlift.errors import ConfigError
from kvlift.metrics import Recorder
from kvlift.store.client import Connection, StoreDown
from kvlift.store.launch import Launcher, NamedStore
from kvlift.store.protocol import MAX_CLIENTS, Discard, Expect, Place
from kvlift.transfer.chunk import ChunkFormat, Stored
from kvlift.transfer.mover import DeviceError, Mover

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.1, 5.0
WATCH_SECONDS = 0.25
# A load is leased on the thread that runs the model.
ENGINE_DEADLINE_SECONDS = 1.0

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Attachment:
    store: Connection
    arena: memoryview
    metrics: Recorder

    def inspect(self, format: ChunkFormat, place: Place | None, key: bytes) -> Stored | None:
        """A leased chunk, if it is there and fit to load. A damaged one is dropped and counted."""
        if not place:
            return None
        if not (chunk := format.inspect(self.arena, place, key)):
            self.store.tell(Discard(key))
            self.metrics.record("errors", 1)
            log.warning("kvlift could not load a prefix whole: a stored chunk's header is damaged")
        return chunk


class Link:
    def __init__(self, launcher: Launcher, mover: Mover, metrics: Recorder, herald: Herald, for_engine: bool) -> None:
        """An engine has a shorter deadline, and starts without a named store if it has to."""
        self._launcher, self._mover, self._metrics = launcher, mover, metrics
        self._herald, self._for_engine = herald, for_engine
        self.path = launcher.path
        self._changed = threading.Condition()
        self._users = 0
        self._closed, self._alarm = threading.Event(), threading.Event()
        self._attached: Attachment | None = None
        try:
            self._attached = self._attach()
        except (StoreDown, OSError) as problem:
            if not isinstance(launcher, NamedStore):
                raise ConfigError(f"kvlift's store could not start: {problem}") from None
            why = f"can't use {str(self.path)!r}: {problem}"
            if not for_engine:
                raise ConfigError(f"store: {why}. Unset it for a private store") from None
            log.warning("kvlift starts uncached, and keeps trying, since it %s", why)
        first = self._attached and self._attached.store
        self.capacity = first.capacity if first else 0
        self._keeper = threading.Thread(target=self._keep, args=(first,), name="kvlift-link", daemon=True)
        self._keeper.start()

    @property
    def up(self) -> bool:
        return self._attached is not None

    @contextmanager
    def use(self, patience: float = 0) -> Iterator[Attachment]:
        """Keep the connection, and so its leases, and the arena. Raises `StoreDown` if there is none in time."""
        with self._changed:
            if not (attached := self._changed.wait_for(lambda: self._attached, patience)):
                raise StoreDown("not connected")
            self._users += 1
        try:
            yield attached
        except StoreDown as down:
            self._lose(attached.store, down)
            raise
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def wake(self) -> None:
        if attached := self._attached:
            # If the store is down, the job's own first call will find out and start the recovery.
            with suppress(StoreDown):
                attached.store.tell(Expect())

    def flush(self, leaving: bool = False, within: float = float("inf")) -> None:
        """Wait for the lower tiers. One that fails is counted in the store's stats."""
        with suppress(StoreDown), self.use() as attached:
            if attached.store.welcome.layered:
                attached.store.flush(leaving, within)

    def close(self) -> None:
        """Nobody may be using the link."""
        self._closed.set()
        self._alarm.set()
        self._keeper.join()
        if self._attached:
            with suppress(StoreDown):
                self._herald.update(self._attached.store)
            self._detach(self._attached.store)
            self._attached = None

    def _attach(self) -> Attachment:
        store = None
        try:
            store = self._launcher.start()
            if store.welcome.full:
                raise StoreDown(f"it has too many clients, {MAX_CLIENTS}")
            for problem in store.welcome.problems:
                log.warning("kvlift: %s", problem)
            self._herald.greet(store)
            if self._for_engine:
                store.set_deadline(ENGINE_DEADLINE_SECONDS)
            arena = store.map()
            self._mover.attach(arena)
        except BaseException:
            self._detach(store)
            raise
        return Attachment(store, arena, self._metrics)

    def _detach(self, store: Connection | None) -> None:
        try:
            self._mover.attach(None)
        except DeviceError as error:
            log.warning("kvlift could not unpin its host memory: %s", error)
        if store:
            store.close()
        self._launcher.reap()

    def _lose(self, store: Connection, down: StoreDown) -> None:
        with self._changed:
            if not self._attached or self._attached.store is not store:
                return
            self._metrics.record("errors", 1)
            self._attached = None
        self._alarm.set()
        # As text: a handler that keeps the record would keep the traceback, and through it the old arena.
        log.warning("kvlift lost its store (%s). Lookups miss until it is back.", str(down))

    def _keep(self, store: Connection | None) -> None:
        """Watch the store even while idle: a dead one's arena stays in memory until all have let go of it."""
        store = store or self._recover(None)
        while store and not (self._closed.is_set() and self._attached):
            if self._attached is None:
                store = self._recover(store)
            elif store.hung_up:
                self._lose(store, StoreDown("it closed the connection"))
            elif self._alarm.wait(WATCH_SECONDS):
                self._alarm.clear()
            else:
                try:
                    self._herald.update(store)
                except StoreDown as down:
                    self._lose(store, down)

    def _recover(self, lost: Connection | None) -> Connection | None:
        with self._changed:
            # Copies under way finish from the old arena, which their leases still protect.
            self._changed.wait_for(lambda: not self._users)
        self._detach(lost)
        pause = FIRST_RETRY_SECONDS
        while not self._closed.is_set():
            try:
                attached = self._attach()
            except (StoreDown, ConfigError, OSError) as problem:
                level = logging.WARNING if lost and pause == FIRST_RETRY_SECONDS else logging.DEBUG
                log.log(level, "kvlift has no store yet: %s", problem)
                self._closed.wait(pause)
                pause = min(2 * pause, LAST_RETRY_SECONDS)
            else:
                self._metrics.record("reconnects", 1)
                log.info("kvlift has a store at %r", str(self.path))
                with self._changed:
                    self._attached = attached
                    self._changed.notify_all()
                return attached.store
        return None
