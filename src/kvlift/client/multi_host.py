"""The stores of all of an engine's hosts, as one client. A chunk hits only if all hosts that need it have it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from kvlift import protocol
from kvlift.client.base import StoreClient
from kvlift.client.joined_watch import JoinedWatch
from kvlift.client.nonblocking import NonBlockingClient, PendingLookup
from kvlift.client.relay import RelayedClient
from kvlift.core.context import RequestContext
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.residency import ResidencyReport
from kvlift.core.tiers import slower_tier
from kvlift.metrics.host_reports import HostReports


class _HostLookup(NamedTuple):
    pending: PendingLookup
    shard_indices: list[int]
    """Which of the prefix's shards the host holds."""


@dataclass(eq=False)
class _JoinedLookup(PendingLookup):
    num_chunks: int = 0
    num_probes: int = 0
    lookback_chunks: Sequence[int] = ()
    by_host: list[_HostLookup] = field(default_factory=list)

    @property
    def num_shards(self) -> int:
        return len(self.lookback_chunks)


class MultiHostClient(StoreClient):
    """Its methods mean what `NonBlockingClient`'s do. Each host's store hears only of the keys in its own spaces."""

    def __init__(
        self, local: NonBlockingClient, remote: Sequence[RelayedClient], spaces_by_host: Sequence[set[bytes]]
    ) -> None:
        """`spaces_by_host` starts with those of the local store."""
        self.reports: deque[ResidencyReport] = deque()
        self._local = local
        self._clients: list[NonBlockingClient | RelayedClient] = [local, *remote]
        self._spaces_by_host = spaces_by_host
        self._gauges = HostReports()
        self._watch = JoinedWatch(self._clients, spaces_by_host)

    @property
    def is_connected(self) -> bool:
        return all(client.is_connected for client in self._clients)

    @property
    def is_up(self) -> bool:
        return all(client.is_up for client in self._clients)

    @property
    def has_pending_io(self) -> bool:
        return self._watch.is_open or any(client.has_pending_io for client in self._clients)

    @property
    def lower_tiers(self) -> list[str]:
        return [*dict.fromkeys(tier for client in self._clients for tier in client.lower_tiers)]

    def send(self, request: protocol.AnyRequest) -> None:
        keys = getattr(request, "keys", None)
        for client, spaces in zip(self._clients, self._spaces_by_host, strict=True):
            if not keys:
                client.send(request)
                continue
            own_keys = [key for key in keys if key[:SPACE_BYTES] in spaces]
            # Without any keys, a hint would mean something else.
            if own_keys:
                client.send(replace(request, keys=own_keys))

    def start_lookup(
        self,
        keys: list[bytes],
        context: RequestContext,
        lookback_chunks: Sequence[int] = (0,),
        probe_spaces: Sequence[bytes] = (),
    ) -> PendingLookup:
        """Only the local store is probed: a hit needs that host's shards as much as any other's."""
        num_shards = len(lookback_chunks)
        lookup = _JoinedLookup(
            num_chunks=len(keys) // num_shards,
            num_probes=len(probe_spaces),
            lookback_chunks=lookback_chunks,
        )
        for client, spaces in zip(self._clients, self._spaces_by_host, strict=True):
            shard_indices = [index for index in range(num_shards) if keys[index][:SPACE_BYTES] in spaces]
            own_keys = [b""] * (lookup.num_chunks * len(shard_indices))
            for own_index, index in enumerate(shard_indices):
                own_keys[own_index :: len(shard_indices)] = keys[index::num_shards]
            own_lookbacks = [lookback_chunks[index] for index in shard_indices]
            if client is self._local:
                pending = self._local.start_lookup(own_keys, context, own_lookbacks, probe_spaces)
            else:
                pending = client.start_lookup(own_keys, context, own_lookbacks)
            lookup.by_host.append(_HostLookup(pending, shard_indices))
        return lookup

    def poll_lookup(self, lookup: PendingLookup) -> bytes | None:
        assert isinstance(lookup, _JoinedLookup)
        answers = []
        probe_flags = b""
        for client, host_lookup in zip(self._clients, lookup.by_host, strict=True):
            tier_flags = client.poll_lookup(host_lookup.pending)
            if not tier_flags:
                return tier_flags
            if client is self._local:
                num_keys = len(tier_flags) - lookup.num_probes
                probe_flags = tier_flags[num_keys:]
                tier_flags = tier_flags[:num_keys]
                if not any(tier_flags):
                    # A plain miss need not wait for the other hosts.
                    return bytes(lookup.num_chunks * lookup.num_shards) + probe_flags
            answers.append(tier_flags)
        return _join_answers(lookup, answers) + probe_flags

    def optimistic_answer(self, lookup: PendingLookup) -> bytes | None:
        """What `poll_lookup` will return if the other hosts have the same chunks as this one. No hit can be longer.

        None if this host's store has not answered, if any store is down, or if a kind of layer is only on other hosts.
        """
        assert isinstance(lookup, _JoinedLookup)
        local = lookup.by_host[0]
        local_answer = local.pending.tier_flags
        if not local_answer or not self.is_up:
            return None
        num_keys = len(local_answer) - lookup.num_probes
        flags_by_shard = {}
        flags_by_lookback = {}
        for own_index, index in enumerate(local.shard_indices):
            flags = local_answer[own_index : num_keys : len(local.shard_indices)]
            flags_by_shard[index] = flags
            flags_by_lookback[lookup.lookback_chunks[index]] = flags
        tier_flags = bytearray(lookup.num_chunks * lookup.num_shards)
        for index, lookback in enumerate(lookup.lookback_chunks):
            if lookback not in flags_by_lookback:
                return None
            tier_flags[index :: lookup.num_shards] = flags_by_shard.get(index, flags_by_lookback[lookback])
        return bytes(tier_flags) + local_answer[num_keys:]

    def request_gauges(self) -> None:
        for client in self._clients:
            client.request_gauges()

    def take_gauges(self) -> list[dict[str, int]]:
        joined = []
        for host, client in enumerate(self._clients):
            for report in client.take_gauges():
                self._gauges.add(host, report)
                joined = [self._gauges.joined()]
        return joined

    def watch(self, groups: list[list[bytes]], keys: list[bytes]) -> None:
        self._watch.ask(groups, keys)

    def poll(self) -> None:
        self._local.poll()
        report = self._watch.take_report()
        if report:
            self.reports.append(report)

    def close(self) -> None:
        self._local.close()


SchedulerClient = NonBlockingClient | MultiHostClient


def _join_answers(lookup: _JoinedLookup, answers: Sequence[bytes]) -> bytes:
    """One flag for each of the lookup's keys."""
    flags_by_shard: dict[int, bytes] = {}
    for host_lookup, tier_flags in zip(lookup.by_host, answers, strict=True):
        for own_index, index in enumerate(host_lookup.shard_indices):
            flags = tier_flags[own_index :: len(host_lookup.shard_indices)]
            on_other_hosts = flags_by_shard.get(index, flags)
            if on_other_hosts != flags:
                flags = bytes(map(slower_tier, on_other_hosts, flags))
            flags_by_shard[index] = flags
    joined = bytearray(lookup.num_chunks * lookup.num_shards)
    for index, flags in flags_by_shard.items():
        joined[index :: lookup.num_shards] = flags
    return bytes(joined)
