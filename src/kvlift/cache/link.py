"""The store as a cache sees it: there or not, and replaced in the background when it has gone."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from kvlift.config import Settings
from kvlift.errors import ConfigError
from kvlift.stats import Counters
from kvlift.store.client import Connection, StoreDown
from kvlift.store.launch import PrivateStore
from kvlift.store.protocol import Expect
from kvlift.transfer.mover import DeviceError, Mover

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.1, 5.0

log = logging.getLogger("kvlift")


@dataclass(frozen=True)
class Attachment:
    store: Connection
    arena: memoryview


class Link:
    def __init__(self, settings: Settings, mover: Mover, counters: Counters) -> None:
        self._mover, self._counters = mover, counters
        self._private: PrivateStore | None = None
        if settings.store:
            self.path = settings.store
        else:
            self._private = PrivateStore(settings.host_size)
            self.path = self._private.path
        self._changed = threading.Condition()
        self._users = 0
        self._closed = False
        self._recovery: threading.Thread | None = None
        try:
            self._attached: Attachment | None = self._attach()
        except (StoreDown, OSError) as problem:
            if self._private:
                raise ConfigError(f"kvlift's store could not start: {problem}") from None
            raise ConfigError(f"store: can't use {str(self.path)!r}: {problem}. Unset it for a private store") from None
        self.capacity = self._attached.store.capacity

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
            self._lose(attached, down)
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

    def close(self) -> None:
        """Nobody may be using the link."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._recovery:
            self._recovery.join()
        if self._attached:
            self._detach(self._attached.store)
            self._attached = None

    def _attach(self) -> Attachment:
        store = None
        try:
            store = self._private.start() if self._private else Connection.to(self.path)
            arena = store.map()
            self._mover.attach(arena)
        except BaseException:
            self._detach(store)
            raise
        return Attachment(store, arena)

    def _detach(self, store: Connection | None) -> None:
        try:
            self._mover.attach(None)
        except DeviceError as error:
            log.warning("kvlift could not unpin its host memory: %s", error)
        if store:
            store.close()
        if self._private:
            self._private.reap()

    def _lose(self, attached: Attachment, down: StoreDown) -> None:
        with self._changed:
            if self._attached is not attached:
                return
            self._attached = None
            self._recovery = threading.Thread(
                target=self._recover, args=(attached.store,), name="kvlift-link", daemon=True
            )
            self._recovery.start()
        self._counters.add(errors=1)
        log.warning("kvlift lost its store (%s). Lookups miss until it is back.", down)

    def _recover(self, lost: Connection) -> None:
        with self._changed:
            # Copies under way finish from the old arena, which their leases still protect.
            self._changed.wait_for(lambda: not self._users)
        self._detach(lost)
        pause = FIRST_RETRY_SECONDS
        while not self._closed:
            try:
                attached = self._attach()
            except (StoreDown, ConfigError, OSError) as problem:
                log.log(
                    logging.WARNING if pause == FIRST_RETRY_SECONDS else logging.DEBUG,
                    "kvlift has no store yet: %s",
                    problem,
                )
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, pause)
                pause = min(2 * pause, LAST_RETRY_SECONDS)
            else:
                self._counters.add(reconnects=1)
                with self._changed:
                    self._attached = attached
                    self._changed.notify_all()
                return
