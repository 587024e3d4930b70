"""One look at a store, worked out into what `kvlift top` shows. `docs/serve.md` names each figure."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from kvlift.cli.namespaces import new_epochs
from kvlift.cli.stats import tiers_of
from kvlift.cli.stores import Sight

Sums = Mapping[str, float]

TOO_OLD = "it is an earlier kvlift, which counts no hits, rates or clients: restart it"


def reading(path: Path, sight: Sight | str) -> dict[str, Any]:
    if isinstance(sight, str):
        return {"store": str(path), "problems": [sight]}
    seen, tiers = sight.observed, tiers_of(sight.surveyed)
    host, engines = tiers["host"], {own.id: own.fields.get("engine", [""]) for own in seen.namespaces}
    return {
        "store": str(path),
        "tiers": {
            name: {gauge: own.get(gauge) for gauge in ("capacity_bytes", "stored_bytes", "chunks")}
            for name, own in tiers.items()
        },
        "nodes": msgspec.to_builtins(seen.nodes),
        # Room that is reserved for a save under way counts as stored, and has no KV yet.
        "packing_ratio": _ratio(
            host["kv_bytes"], sum(own.get("host", (0, 0))[1] for own in sight.surveyed.models.values())
        ),
        "recent": _period(seen.recent, seen.recent_seconds, [*tiers]),
        "total": _period(seen.totals, seen.age, [*tiers]),
        "breakers": {
            name: "closed" if all(up) else "partly open" if any(up) else "open" for name, up in seen.breakers.items()
        },
        "clients": [
            {"engine": "".join(engines.get(own.namespace or "", ())), **msgspec.to_builtins(own)}
            for own in seen.clients
        ],
        "miss_causes": [*new_epochs(sight)],
        "problems": sight.surveyed.problems + [TOO_OLD] * (not seen.age),
    }


def _period(sums: Sums, seconds: float, tiers: list[str]) -> dict[str, Any]:
    loaded, missed = _by_label(sums, "loaded_tokens"), _by_label(sums, "missed_tokens")
    asked = sum(loaded.values()) + sum(missed.values())
    # What goes between host memory and the device is timed by the clients, and the rest by the store.
    labels = {tier: ("load", "save") if tier == "host" else (f"{tier}_read", f"{tier}_write") for tier in tiers}
    return {
        "seconds": seconds,
        "hit_ratio": _ratio(sum(loaded.values()), asked),
        "tiers": {
            tier: {
                "loaded_tokens": loaded.get(tier, 0),
                "hit_ratio": _ratio(loaded.get(tier, 0), asked),
                "read": _transfers(sums, seconds, read),
                "write": _transfers(sums, seconds, write),
            }
            for tier, (read, write) in labels.items()
        },
        "engine_tokens": int(sums.get("engine_tokens", 0)),
        "missed_tokens": missed,
        "dropped_chunks": _by_label(sums, "dropped_chunks"),
        "evicted_chunks": int(sums.get("evicted_chunks", 0)),
    }


def _transfers(sums: Sums, seconds: float, label: str) -> dict[str, float | None]:
    size = sums.get(f"moved_bytes {label}", 0)
    return {
        "bytes": int(size),
        "bytes_per_second": _ratio(size, seconds),
        "mean_seconds": _ratio(sums.get(f"transfer_seconds {label}", 0), sums.get(f"transfers {label}", 0)),
    }


def _by_label(sums: Sums, metric: str) -> dict[str, int]:
    """The largest first."""
    ordered = sorted(sums.items(), key=lambda item: -item[1])
    return {name.partition(" ")[2]: int(value) for name, value in ordered if name.startswith(f"{metric} ")}


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
