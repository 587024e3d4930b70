"""The store's client for ranks and commands, which wait for each reply."""

import time
from collections.abc import Mapping, Sequence

from kvlift import protocol
from kvlift.client.base import StoreClient
from kvlift.client.connection import Connection
from kvlift.client.lease import Lease
from kvlift.core.context import RequestContext
from kvlift.core.hints import HintAction
from kvlift.core.namespaces import MAX_ALIASES
from kvlift.core.status import StoreActivity, StoreContents

POLL_SECONDS = 0.002
"""The store answers at once, so a client polls for whatever takes time."""


class BlockingClient(Connection, StoreClient):
    """Safe to use from several threads. Any call may raise `StoreDown`."""

    def lookup(
        self, keys: list[bytes], context: RequestContext, spin: bool = True, lookback_chunks: Sequence[int] = (0,)
    ) -> bytes:
        """For each key, `ABSENT` or the flag of the tier that has its chunk."""
        return self.ask(protocol.LookupRequest(keys, context, [*lookback_chunks]), bytes, spin=spin)

    def lease(self, context: RequestContext, spin: bool = True) -> Lease:
        """A new lease, which holds nothing yet."""
        return Lease(self, context, spin)

    def prepare(self, room: int = 0) -> None:
        """Wake the store for a call that follows at once, and have it start to evict for `room` bytes."""
        self.send(protocol.PrepareRequest(room))

    def discard(self, key: bytes) -> None:
        """Have the store forget a damaged chunk."""
        self.send(protocol.DiscardRequest(key))

    def hint(self, action: HintAction, name: bytes, keys: list[bytes], context: RequestContext, seconds: float) -> int:
        """Apply a `protocol.HintRequest`, and return how many of the leading keys are retained."""
        return self.ask(protocol.HintRequest(action, name, context, keys, seconds, wants_reply=True), int)

    def flush(self, leaving: bool = False, seconds: float = float("inf")) -> bool:
        """Wait until the lower tiers have all that was committed, and return whether that worked in time.

        The tiers have deadlines of their own, so this ends. `leaving` says that the store is about to exit.
        """
        deadline = time.monotonic() + seconds
        ticket = self.ask(protocol.FlushRequest(leaving), int)
        while True:
            status = self.ask(protocol.FlushStatusRequest(ticket), list[bool])
            if status or time.monotonic() >= deadline:
                return status == [True]
            time.sleep(POLL_SECONDS)

    def name_model(self, spaces: Sequence[bytes], model: str, aliases: Sequence[str] = ()) -> None:
        """Say which model the keys in these spaces are of, and by which other names `kvlift clear` finds it."""
        self.send(protocol.ModelNameRequest([*spaces], model, [*aliases[:MAX_ALIASES]]))

    def adopt(self, new_spaces: Mapping[bytes, bytes], seconds: float) -> None:
        """Have the chunks of each former space served under its new one. Wait for all tiers, or for `seconds`."""
        deadline = time.monotonic() + seconds
        request = protocol.AdoptRequest(dict(new_spaces))
        while not self.ask(request, bool) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def gauges(self) -> dict[str, int]:
        return self.ask(protocol.GaugesRequest(), dict[str, int])

    def contents(self) -> StoreContents:
        return self.ask(protocol.ContentsRequest(), StoreContents)

    def activity(self) -> StoreActivity:
        return self.ask(protocol.ActivityRequest(), StoreActivity)

    def count_unknown_tenant(self, model: str | None, aliases: Sequence[str] = ()) -> dict[str, int | None]:
        """The chunks whose tenant isn't known: under "host" with the disk's, and in each shared tier if it can tell."""
        on_this_host = self.ask(protocol.CountUnknownTenantRequest(model, [*aliases]), int)
        self.flush()
        return {"host": on_this_host, **self.contents().unknown_tenant_chunks}

    def clear(self, model: str | None, aliases: Sequence[str] = (), tenants: list[bytes] | None = None) -> int:
        """Erase the chunks of one model, of some tenants, or all. Return their number. A `flush` makes it durable."""
        return self.ask(protocol.ClearRequest(model, [*aliases], tenants), int)
