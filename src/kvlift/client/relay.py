"""Reaching the store of another host through one of the engine's workers there, so that no port is opened.

scheduler: RelayedClient ── RelayMessage, with a step ──▶ worker: StoreRelay ── socket ── that host's store
                         ◀─ RelayReply, with its output ─
"""

import time
from collections import deque
from collections.abc import Sequence
from itertools import count
from math import inf
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from kvlift import protocol
from kvlift.client.base import StoreClient
from kvlift.client.nonblocking import SILENCE_SECONDS, NonBlockingClient, PendingLookup
from kvlift.core.context import RequestContext
from kvlift.core.host_clock import HostClock
from kvlift.core.namespaces import digest
from kvlift.core.residency import ResidencyReport

SILENT_STEPS = 16
"""A relay is given up once it has owed a reply for so many steps, and for `SILENCE_SECONDS`. Steps overlap."""


class RelayMessage(NamedTuple):
    sent_at: float
    """By the scheduler's clock."""
    requests: dict[int, protocol.AnyRequest]
    """In order, by their serial numbers."""


class RelayStatus(NamedTuple):
    is_up: bool
    is_busy: bool
    """Whether the relay needs further steps, to send the store a request or to hear its answer."""
    lower_tiers: list[str]


class RelayReply(NamedTuple):
    sent_at: float
    """That of the latest message."""
    received_at: float
    """When that message arrived, by the relay's clock."""
    status: RelayStatus
    tier_flags: dict[int, bytes]
    """The answers to lookups, by their serial numbers."""
    first_open_lookup: int
    """No later reply will answer a lookup with a lower serial number."""
    gauges: list[dict[str, int]]
    reports: list[ResidencyReport]


class RelayedClient(StoreClient):
    """The scheduler's end. Its methods mean what `NonBlockingClient`'s do, but all I/O waits for the engine's steps."""

    def __init__(self, clock: HostClock) -> None:
        self.reports: deque[ResidencyReport] = deque()
        self._clock = clock
        self._status = RelayStatus(is_up=True, is_busy=False, lower_tiers=[])
        self._serial_numbers = count()
        self._unsent: dict[int, protocol.AnyRequest] = {}
        self._lookups: dict[int, PendingLookup] = {}
        self._gauges: list[dict[str, int]] = []
        self._unanswered_at: float | None = None
        """The time of the latest message, until its reply has come."""
        self._silent_steps = 0
        self._silent_since = 0.0

    @property
    def is_up(self) -> bool:
        """As of the latest step."""
        return self._status.is_up

    is_connected = is_up

    @property
    def lower_tiers(self) -> list[str]:
        return self._status.lower_tiers

    @property
    def has_pending_io(self) -> bool:
        return bool(self._unsent) or self._awaits_reply

    def send(self, request: protocol.AnyRequest) -> None:
        self._enqueue(request)

    def start_lookup(
        self, keys: list[bytes], context: RequestContext, lookback_chunks: Sequence[int] = (0,)
    ) -> PendingLookup:
        serial_number = self._enqueue(protocol.LookupRequest(keys, context, [*lookback_chunks]))
        lookup = self._lookups[serial_number] = PendingLookup()
        return lookup

    def poll_lookup(self, lookup: PendingLookup) -> bytes | None:
        return lookup.tier_flags

    def request_gauges(self) -> None:
        self._enqueue(protocol.GaugesRequest())

    def take_gauges(self) -> list[dict[str, int]]:
        gauges = self._gauges
        self._gauges = []
        return gauges

    def watch(self, groups: list[list[bytes]], keys: list[bytes]) -> None:
        self._enqueue(protocol.WatchRequest(groups, keys))

    def take_message(self) -> RelayMessage | None:
        """Call it once for each step of the engine."""
        now = time.monotonic()
        if not self._awaits_reply:
            self._restart_silence(now)
        self._silent_steps += 1
        if self._silent_steps > SILENT_STEPS and now > self._silent_since + SILENCE_SECONDS:
            self._give_up()
            self._restart_silence(now)
        if not self._unsent:
            return None
        message = RelayMessage(now, self._unsent)
        self._unsent = {}
        self._unanswered_at = now
        return message

    def accept(self, reply: RelayReply) -> None:
        now = time.monotonic()
        self._restart_silence(now)
        self._clock.adjust(reply.sent_at, reply.received_at, now)
        if reply.sent_at == self._unanswered_at:
            self._unanswered_at = None
        self._status = reply.status
        for serial_number in [*self._lookups]:
            if serial_number in reply.tier_flags:
                self._lookups.pop(serial_number).resolve(reply.tier_flags[serial_number])
            elif serial_number < reply.first_open_lookup:
                # The engine has lost the step with the lookup, or the output with its answer.
                self._lookups.pop(serial_number).resolve(b"")
        self._gauges += reply.gauges
        self.reports += reply.reports

    @property
    def _awaits_reply(self) -> bool:
        return self._unanswered_at is not None or self._status.is_busy or bool(self._lookups)

    def _enqueue(self, request: protocol.AnyRequest) -> int:
        context = getattr(request, "context", None)
        if context:
            request = replace(request, context=self._clock.translate_context(context))
        serial_number = next(self._serial_numbers)
        self._unsent[serial_number] = request
        return serial_number

    def _restart_silence(self, now: float) -> None:
        self._silent_steps = 0
        self._silent_since = now

    def _give_up(self) -> None:
        """The engine has lost a step or its output, as it may when it recovers from a fault."""
        self._status = self._status._replace(is_up=False, is_busy=False)
        self._unanswered_at = None
        for lookup in self._lookups.values():
            lookup.resolve(b"")
        self._lookups.clear()


class StoreRelay:
    """The worker's end. It never raises, and waits no longer than a `NonBlockingClient` does."""

    def __init__(self, store_path: Path, run: str) -> None:
        """`run` is the name that this host's workers have for the engine's run."""
        self._client = NonBlockingClient(store_path)
        self._run = run
        self._lookups: dict[int, PendingLookup] = {}
        self._next_serial_number = 0
        self._sent_at = -inf
        self._received_at = -inf
        self._reported_status: RelayStatus | None = None
        """None while a message awaits its reply."""

    def forward(self, message: RelayMessage) -> None:
        """Call it as a step begins, so that the store works beside the model."""
        self._next_serial_number = max(message.requests) + 1
        self._sent_at = message.sent_at
        self._received_at = time.monotonic()
        self._reported_status = None
        client = self._client
        for serial_number, request in message.requests.items():
            match request:
                case protocol.LookupRequest(keys, context, lookback_chunks):
                    self._lookups[serial_number] = client.start_lookup(keys, context, lookback_chunks)
                case protocol.GaugesRequest():
                    client.request_gauges()
                case protocol.WatchRequest(groups, keys):
                    client.watch(groups, keys)
                case protocol.IntroduceRequest():
                    client.send(replace(request, run=digest(self._run)))
                case _:
                    client.send(request)
        client.poll()

    def take_reply(self) -> RelayReply | None:
        """Call it as each step ends. None if there is nothing to tell."""
        client = self._client
        client.poll()
        answers = {}
        for serial_number, lookup in [*self._lookups.items()]:
            tier_flags = client.poll_lookup(lookup)
            if tier_flags is not None:
                answers[serial_number] = tier_flags
                del self._lookups[serial_number]
        status = RelayStatus(client.is_up, client.has_pending_io or bool(self._lookups), client.lower_tiers)
        gauges = client.take_gauges()
        reports = [*client.reports]
        client.reports.clear()
        if status == self._reported_status and not (status.is_busy or answers or gauges or reports):
            return None
        self._reported_status = status
        first_open_lookup = min(self._lookups, default=self._next_serial_number)
        return RelayReply(self._sent_at, self._received_at, status, answers, first_open_lookup, gauges, reports)

    def close(self) -> None:
        self._client.close()
