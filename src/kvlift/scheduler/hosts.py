"""An engine's hosts, each with a store of its own, and what travels between them with the engine's steps.

The scheduler is on host 0, whose store it reaches directly. On each other host, one worker relays for it.
"""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from kvlift.client import NonBlockingClient
from kvlift.client.multi_host import MultiHostClient, SchedulerClient
from kvlift.client.relay import RelayedClient, RelayMessage, RelayReply, StoreRelay
from kvlift.core.host_clock import HostClock
from kvlift.core.jobs import SaveJob


class HostInfo(NamedTuple):
    store_path: Path
    spaces: set[bytes]
    """Those of its ranks' shards."""
    monotonic_time: float
    """A recent reading of its clock."""


class HostMessage(NamedTuple):
    """From the scheduler to one host's workers, with one step."""

    relayed: dict[int, RelayMessage]
    """By the id of the scheduler's connection."""
    start_times: dict[float, float]
    """When each request in the step's save began: by the scheduler's clock, and by this host's."""


class HostReply(NamedTuple):
    host: int
    connection_id: int
    reply: RelayReply


class EngineHosts:
    """The scheduler's side. With one host, it has nothing to do at a step."""

    def __init__(self, hosts: Sequence[HostInfo]) -> None:
        self._hosts = hosts
        self._clocks = {index: HostClock(host.monotonic_time) for index, host in enumerate(hosts) if index}
        self._connection_ids = count()
        self._relayed: dict[int, dict[int, RelayedClient]] = {host: {} for host in self._clocks}
        """By host, and then by the connection's id."""

    @property
    def needs_steps(self) -> bool:
        return any(client.has_pending_io for clients in self._relayed.values() for client in clients.values())

    def connect(self) -> SchedulerClient:
        """A new connection to all stores."""
        local = NonBlockingClient(self._hosts[0].store_path)
        if not self._relayed:
            return local
        connection_id = next(self._connection_ids)
        for host, clients in self._relayed.items():
            clients[connection_id] = RelayedClient(self._clocks[host])
        remote = [clients[connection_id] for clients in self._relayed.values()]
        return MultiHostClient(local, remote, [host.spaces for host in self._hosts])

    def take_messages(self, save: SaveJob | None) -> dict[int, HostMessage]:
        """Call it once for each step, with the save that starts then. Hosts that get no message are left out."""
        messages = {}
        for host, clients in self._relayed.items():
            message = HostMessage({}, {})
            for connection_id, client in clients.items():
                relayed = client.take_message()
                if relayed:
                    message.relayed[connection_id] = relayed
            for group in save.groups if save else ():
                started_at = group.context.started_at
                if started_at is not None:
                    message.start_times[started_at] = self._clocks[host].translate(started_at)
            if message.relayed or message.start_times:
                messages[host] = message
        return messages

    def accept(self, replies: Sequence[HostReply]) -> None:
        for host, connection_id, reply in replies:
            self._relayed[host][connection_id].accept(reply)


class HostRelay:
    """The side of the worker that relays on one host."""

    def __init__(self, host: int, store_path: Path, run: str) -> None:
        self._host = host
        self._store_path = store_path
        self._run = run
        self._relays: dict[int, StoreRelay] = {}

    def forward(self, message: HostMessage) -> None:
        for connection_id, relayed in message.relayed.items():
            if connection_id not in self._relays:
                self._relays[connection_id] = StoreRelay(self._store_path, self._run)
            self._relays[connection_id].forward(relayed)

    def take_replies(self) -> list[HostReply]:
        replies = []
        for connection_id, relay in self._relays.items():
            reply = relay.take_reply()
            if reply:
                replies.append(HostReply(self._host, connection_id, reply))
        return replies

    def close(self) -> None:
        for relay in self._relays.values():
            relay.close()


def with_host_times(save: SaveJob, message: HostMessage) -> SaveJob:
    """The step's save as the ranks on the message's host must run it."""
    groups = []
    for group in save.groups:
        context = group.context
        if context.started_at is not None:
            context = replace(context, started_at=message.start_times[context.started_at])
        groups.append(group._replace(context=context))
    return save._replace(groups=groups)
