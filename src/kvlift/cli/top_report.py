"""The figures of `kvlift top`, worked out from a store's snapshot. The fields' names are the keys of its --json."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from kvlift.cli.namespaces import epoch_changes
from kvlift.cli.snapshots import FailedSnapshot, StoreSnapshot
from kvlift.core.status import NodeStatus, StoreActivity, TenantStatus

_Counters = Mapping[str, float]
"""Sums by a metric's name and label, as in "missed_tokens absent"."""


@dataclass(frozen=True)
class TransferFigures:
    bytes: int
    bytes_per_second: float
    mean_seconds: float | None


@dataclass(frozen=True)
class TierFigures:
    loaded_tokens: int
    hit_ratio: float | None
    read: TransferFigures
    write: TransferFigures


@dataclass(frozen=True)
class PeriodFigures:
    """What has happened over some seconds. A ratio or a mean is None if there is nothing to divide by."""

    seconds: float
    hit_ratio: float | None
    tiers: dict[str, TierFigures]
    engine_tokens: int
    missed_tokens: dict[str, int]
    """By reason, the largest first."""
    dropped_chunks: dict[str, int]
    """By reason, the largest first."""
    evicted_chunks: int


@dataclass(frozen=True)
class TierFill:
    """All None for a cluster, since no host knows how full its pool is. An object tier counts no chunks."""

    capacity_bytes: int | None
    stored_bytes: int | None
    chunks: int | None


@dataclass(frozen=True)
class StoreReport:
    store: str
    tiers: dict[str, TierFill]
    nodes: list[NodeStatus]
    packing_ratio: float | None
    recent: PeriodFigures
    total: PeriodFigures
    breakers: dict[str, str]
    clients: list[dict[str, Any]]
    """Each client's engine, and the fields of its `ClientStatus`."""
    tenants: list[TenantStatus]
    miss_causes: list[str]
    problems: list[str]


@dataclass(frozen=True)
class FailedStoreReport:
    store: str
    problems: list[str]


def make_report(path: Path, snapshot: StoreSnapshot | FailedSnapshot) -> StoreReport | FailedStoreReport:
    if isinstance(snapshot, FailedSnapshot):
        return FailedStoreReport(str(path), [snapshot.reason])
    activity = snapshot.activity
    tiers = {
        tier: TierFill(gauges.get("capacity_bytes"), gauges.get("stored_bytes"), gauges.get("chunks"))
        for tier, gauges in snapshot.gauges_by_tier().items()
    }
    return StoreReport(
        store=str(path),
        tiers=tiers,
        nodes=activity.nodes,
        packing_ratio=_packing_ratio(snapshot),
        recent=_period_figures(activity.recent, activity.recent_seconds, tiers),
        total=_period_figures(activity.totals, activity.age, tiers),
        breakers={name: _breaker_state(drives_up) for name, drives_up in activity.breakers.items()},
        clients=_clients(activity),
        tenants=activity.tenants,
        miss_causes=list(epoch_changes(snapshot)),
        problems=snapshot.contents.problems,
    )


def _packing_ratio(snapshot: StoreSnapshot) -> float | None:
    # The gauge `stored_bytes` won't do: it includes room that is reserved for saves under way, which has no KV yet.
    stored_bytes = 0
    for by_tier in snapshot.contents.models.values():
        _, num_bytes = by_tier.get("host", (0, 0))
        stored_bytes += num_bytes
    return _ratio(snapshot.contents.gauges["kv_bytes"], stored_bytes)


def _breaker_state(drives_up: list[bool]) -> str:
    if all(drives_up):
        return "closed"
    if any(drives_up):
        return "partly open"
    return "open"


def _clients(activity: StoreActivity) -> list[dict[str, Any]]:
    engine_by_namespace: dict[str | None, str] = {
        namespace.id: "".join(namespace.fields.get("engine", [])) for namespace in activity.namespaces
    }
    return [
        {"engine": engine_by_namespace.get(client.namespace, ""), **msgspec.structs.asdict(client)}
        for client in activity.clients
    ]


def _period_figures(counters: _Counters, seconds: float, tiers: Iterable[str]) -> PeriodFigures:
    loaded_by_tier = _by_label(counters, "loaded_tokens")
    missed_by_reason = _by_label(counters, "missed_tokens")
    loaded_tokens = sum(loaded_by_tier.values())
    requested_tokens = loaded_tokens + sum(missed_by_reason.values())

    tier_figures = {}
    for tier in tiers:
        # Clients time what goes between host memory and the device, and the store times the lower tiers.
        if tier == "host":
            read = _transfer_figures(counters, seconds, "load")
            write = _transfer_figures(counters, seconds, "save")
        else:
            read = _transfer_figures(counters, seconds, f"{tier}_read")
            write = _transfer_figures(counters, seconds, f"{tier}_write")
        tier_tokens = loaded_by_tier.get(tier, 0)
        tier_figures[tier] = TierFigures(tier_tokens, _ratio(tier_tokens, requested_tokens), read, write)

    return PeriodFigures(
        seconds=seconds,
        hit_ratio=_ratio(loaded_tokens, requested_tokens),
        tiers=tier_figures,
        engine_tokens=int(counters.get("engine_tokens", 0)),
        missed_tokens=missed_by_reason,
        dropped_chunks=_by_label(counters, "dropped_chunks"),
        evicted_chunks=int(counters.get("evicted_chunks", 0)),
    )


def _transfer_figures(counters: _Counters, seconds: float, direction: str) -> TransferFigures:
    num_bytes = counters.get(f"moved_bytes {direction}", 0)
    busy_seconds = counters.get(f"transfer_seconds {direction}", 0)
    num_transfers = counters.get(f"transfers {direction}", 0)
    return TransferFigures(int(num_bytes), num_bytes / seconds, _ratio(busy_seconds, num_transfers))


def _by_label(counters: _Counters, metric: str) -> dict[str, int]:
    """One metric's sum for each of its labels, the largest first."""
    prefix = f"{metric} "
    largest_first = sorted(counters.items(), key=lambda item: item[1], reverse=True)
    return {name.removeprefix(prefix): int(value) for name, value in largest_first if name.startswith(prefix)}


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
