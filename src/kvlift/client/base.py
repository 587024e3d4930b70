"""The store's client. It has two transports: ranks and commands can wait for a reply, but a scheduler never may."""

import select
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from kvlift import protocol
from kvlift.core.context import RequestContext
from kvlift.core.namespaces import EngineIdentity, digest
from kvlift.core.tiers import DeviceState
from kvlift.errors import ConfigError


class StoreDown(Exception):
    """The store died, missed a deadline or can't be understood."""


class ProtocolMismatch(StoreDown):
    """The store runs, but is of another release of kvlift."""

    def __init__(self, store_version: int) -> None:
        super().__init__(
            f"it speaks protocol {store_version}, and this kvlift {protocol.VERSION}: "
            "install one release of kvlift for the store and its clients, and restart them"
        )


class LeaseRefused(Exception):
    """This client holds as much as the store allows. The connection and its other leases are unharmed."""

    def __init__(self) -> None:
        super().__init__("too many chunks are being loaded or saved at once")


class StoreClient(ABC):
    """The calls that have no reply, and so are the same on `BlockingClient` and `NonBlockingClient`.

    Keys are always given in the order of their prefix, head first.
    """

    @abstractmethod
    def send(self, request: protocol.AnyRequest) -> None:
        """Send a request that has no reply."""

    def promise(self, keys: list[bytes], context: RequestContext, is_renewal: bool = False) -> None:
        """Keep these chunks from eviction for a load that is about to start, and prefetch those in lower tiers."""
        self.send(protocol.PromiseRequest(keys, context, is_renewal))

    def touch(self, keys: list[bytes], context: RequestContext, finished: bool | None = None) -> None:
        """Tell eviction that a request has used this prefix, and whether it has `finished`, if that is known."""
        self.send(protocol.TouchRequest(keys, finished, context))

    def report_device_chunks(self, state: DeviceState, keys: list[bytes]) -> None:
        """Send a `protocol.DeviceChunksRequest`."""
        self.send(protocol.DeviceChunksRequest(state, keys))

    def introduce(
        self, identity: EngineIdentity, role: str, layouts: Iterable[Mapping[str, object]] = (), node: int | None = None
    ) -> None:
        """Say who this client is, for `kvlift stats`. Its saves take room on the NUMA `node` first."""
        run = digest(identity.run) if identity.run else ""
        self.send(protocol.IntroduceRequest(run, role, identity.fields(layouts), node))

    def report_counters(self, counters: dict[str, float]) -> None:
        """Add to the counters that `kvlift top` shows."""
        if counters:
            self.send(protocol.CountersRequest(counters))


def store_has_hung_up(sock: socket.socket) -> bool:
    """Whether the store has closed its end, as it does when it dies."""
    watch = select.poll()
    watch.register(sock, select.POLLRDHUP)
    return bool(watch.poll(0))


def check_welcome(welcome: protocol.Welcome) -> None:
    """Raise unless this client can work with the store that sent it."""
    if welcome.version != protocol.VERSION:
        raise ProtocolMismatch(welcome.version)
    if welcome.refusal:
        raise ConfigError(welcome.refusal)
