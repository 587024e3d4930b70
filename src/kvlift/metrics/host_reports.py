"""Joining the reports of several hosts' stores into one, as if from a single store."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from kvlift.metrics.declarations import METRICS

_JOINED_BY: Mapping[str, Callable[[Iterable[int]], int]] = {
    "cluster_up": min,
    "object_up": min,
    "object_capacity_bytes": max,
    "object_stored_bytes": max,
    "object_keeps_versions": max,
}
"""The gauges that are not summed, since they describe a tier that the hosts share."""


class HostReports:
    def __init__(self) -> None:
        self._latest_by_host: dict[int, Mapping[str, int]] = {}
        self._of_ended_stores = Counter[str]()
        """What the counters of stores that have been replaced had reached."""

    def add(self, host: int, report: Mapping[str, int]) -> None:
        for name, previous in self._latest_by_host.get(host, {}).items():
            # A counter that has fallen belongs to a new store.
            if name in METRICS and METRICS[name].kind == "counter" and report.get(name, 0) < previous:
                self._of_ended_stores[name] += previous
        self._latest_by_host[host] = report

    def joined(self) -> dict[str, int]:
        """Its counters never fall."""
        values_by_name: dict[str, list[int]] = {}
        for report in (self._of_ended_stores, *self._latest_by_host.values()):
            for name, value in report.items():
                values_by_name.setdefault(name, []).append(value)
        return {name: _JOINED_BY.get(name, sum)(values) for name, values in values_by_name.items()}
