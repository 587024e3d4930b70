"""Watching the stores of several hosts: a chunk is in a tier only as far as it is there on all of them.

Each round asks all hosts about the same chunks. A change that only some hosts report is asked about in a later round,
so that no host's answers need to be kept.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import islice
from operator import and_

from kvlift.client.nonblocking import NonBlockingClient
from kvlift.client.relay import RelayedClient
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.residency import MAX_REPORTED, ResidencyReport

MAX_UNASKED = 1 << 18
"""With more changes than this waiting, the caller is told to ask again about all that it follows."""


class JoinedWatch:
    def __init__(
        self, clients: Sequence[NonBlockingClient | RelayedClient], spaces_by_host: Sequence[set[bytes]]
    ) -> None:
        self.is_open = False
        """Whether a round awaits its report."""
        self._clients = clients
        self._spaces_by_host = spaces_by_host
        self._first_spaces: dict[bytes, bytes] = {}
        """For each space, that of its group's first shard over all hosts."""
        self._num_hosts: dict[bytes, int] = {}
        """By a group's first space: how many hosts hold a shard of it."""
        self._unasked: dict[bytes, None] = {}
        self._missed_changes = False

    def ask(self, groups: list[list[bytes]], keys: list[bytes]) -> None:
        """Begin a round, with the arguments of a `protocol.WatchRequest`."""
        keys = [*keys, *islice(self._unasked, MAX_REPORTED - len(keys))]
        self._first_spaces = {space: group[0] for group in groups for space in group}
        self._num_hosts = {group[0]: 0 for group in groups}
        for client, spaces in zip(self._clients, self._spaces_by_host, strict=True):
            if client.reports:
                # It has come too late for its round.
                client.reports.clear()
                self._missed_changes = True
            own_groups = {}
            for group in groups:
                if not spaces.isdisjoint(group):
                    own_groups[group[0]] = [space for space in group if space in spaces]
                    self._num_hosts[group[0]] += 1
            held_keys = [key for key in keys if key[:SPACE_BYTES] in own_groups]
            own_keys = [own_groups[key[:SPACE_BYTES]][0] + key[SPACE_BYTES:] for key in held_keys]
            client.watch([*own_groups.values()], own_keys)
        self.is_open = True

    def take_report(self) -> ResidencyReport | None:
        """End the round, once no more answers are to come."""
        if not self.is_open or any(client.has_pending_io for client in self._clients):
            return None
        self.is_open = False
        report = ResidencyReport([], b"", missed_changes=self._missed_changes)
        self._missed_changes = False
        residencies_by_key: dict[bytes, dict[int, int]] = {}
        for host, client in enumerate(self._clients):
            report.missed_changes |= not client.reports
            for host_report in client.reports:
                report.missed_changes |= host_report.missed_changes
                report.has_more |= host_report.has_more
                for own_key, residency in zip(host_report.keys, host_report.residencies, strict=True):
                    key = self._first_spaces[own_key[:SPACE_BYTES]] + own_key[SPACE_BYTES:]
                    residencies_by_key.setdefault(key, {})[host] = residency
            client.reports.clear()
        self._add_settled(report, residencies_by_key)
        if len(self._unasked) > MAX_UNASKED:
            report.missed_changes = True
        if report.missed_changes:
            self._unasked.clear()
        report.has_more |= bool(self._unasked)
        return report

    def _add_settled(self, report: ResidencyReport, residencies_by_key: dict[bytes, dict[int, int]]) -> None:
        """Add the chunks whose residency is known to the report, and leave the others for a later round."""
        residencies = bytearray()
        for key, residency_by_host in residencies_by_key.items():
            residency = reduce(and_, residency_by_host.values())
            if residency and len(residency_by_host) < self._num_hosts[key[:SPACE_BYTES]]:
                self._unasked[key] = None
                continue
            self._unasked.pop(key, None)
            report.keys.append(key)
            residencies.append(residency)
        report.residencies = bytes(residencies)
