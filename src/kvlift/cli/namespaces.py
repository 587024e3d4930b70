"""Namespaces as `kvlift stats` and `top` explain them: what each is made of, and what keeps two from sharing KV."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvlift.cli.snapshots import StoreSnapshot
from kvlift.cli.stores import UNNAMED_MODEL
from kvlift.core.namespaces import differing_fields
from kvlift.core.status import NamespaceStatus
from kvlift.tools.doctor import round_trip

MAX_SHOWN_DIFFERENCES = 6
"""Two models differ in dozens of fields."""
_UNSET_VALUES = (["null"], ["false"], ["[]"], ["{}"])


def namespace_report(
    namespace: NamespaceStatus, snapshot: StoreSnapshot, all_namespaces: list[NamespaceStatus]
) -> dict[str, Any]:
    """A namespace as JSON, with the fields in which it differs from each other one."""
    others = [other for other in all_namespaces if other.id != namespace.id]
    return {
        "id": namespace.id,
        "model": namespace.model or UNNAMED_MODEL,
        "chunks": namespace.chunks,
        "clients": _count_clients(namespace, snapshot),
        "fields": namespace.fields,
        "differs": {other.id: differing_fields(namespace.fields, other.fields) for other in others},
    }


def namespace_heading(namespace: NamespaceStatus, snapshot: StoreSnapshot) -> str:
    chunks = ", ".join(f"{tier} {count:,}" for tier, count in namespace.chunks.items())
    return f"namespace {_title(namespace)} (clients: {_count_clients(namespace, snapshot)}; chunks: {chunks})"


def field_texts(namespace: NamespaceStatus, every_field: bool) -> list[str]:
    """Each field as `name=value`. Without `every_field`, those that are unset or of a model's config are left out."""
    texts = []
    for name, values in namespace.fields.items():
        is_detail = values in _UNSET_VALUES or "config." in name
        if every_field or not is_detail:
            texts.append(f"{name}={_format_values(values)}")
    num_hidden = len(namespace.fields) - len(texts)
    if num_hidden:
        texts.append(f"({num_hidden} more with --namespaces)")
    return texts


def reasons_not_shared(snapshots: Mapping[Path, StoreSnapshot]) -> Iterator[str]:
    """Lines that say why engines don't share KV.

    Each namespace is compared with the earlier one that is most like it. One that is in two stores is named too,
    unless both have joined a cluster.
    """
    earlier: list[NamespaceStatus] = []
    is_in_cluster: dict[str, bool] = {}  # For each earlier namespace's id, as for the first store that had it.
    for snapshot in snapshots.values():
        has_cluster = "cluster_up" in snapshot.contents.gauges
        for namespace in snapshot.activity.namespaces:
            # No engine was meant to share the chunks of `kvlift doctor`.
            if namespace.model == round_trip.MODEL:
                continue
            if namespace.id in is_in_cluster:
                if not (has_cluster and is_in_cluster[namespace.id]):
                    yield f"{namespace.id} is in two stores, which share nothing: give its engines the same `store`"
                continue
            if earlier:
                yield _describe_difference(namespace, _most_similar(namespace, earlier))
            earlier.append(namespace)
            is_in_cluster[namespace.id] = has_cluster


def epoch_changes(snapshot: StoreSnapshot) -> Iterator[str]:
    """Lines that say what has cut a running engine off from the KV that it saved before."""
    for namespace in snapshot.activity.namespaces:
        if not _count_clients(namespace, snapshot):
            continue
        epochs = namespace.fields.get("epoch", [])
        if any(epoch.startswith("weights") for epoch in epochs):
            yield f"{_title(namespace)} has changed its weights: KV hits only under the weights that made it"
        if any(epoch.startswith("private") for epoch in epochs):
            yield f"{_title(namespace)} was reset: its earlier KV misses, and it shares with no other engine"


def _most_similar(namespace: NamespaceStatus, others: list[NamespaceStatus]) -> NamespaceStatus:
    return min(others, key=lambda other: len(differing_fields(namespace.fields, other.fields)))


def _describe_difference(namespace: NamespaceStatus, other: NamespaceStatus) -> str:
    if namespace.fields.get("engine") != other.fields.get("engine"):
        names = ["engine"]
    else:
        # An engine's own settings come first. They say more than the nested fields that follow from them.
        names = sorted(differing_fields(namespace.fields, other.fields), key=lambda name: "." in name)
    differences = []
    for name in names[:MAX_SHOWN_DIFFERENCES]:
        ours = _format_values(namespace.fields.get(name))
        theirs = _format_values(other.fields.get(name))
        differences.append(f"{name} ({ours} against {theirs})")
    if len(names) > MAX_SHOWN_DIFFERENCES:
        differences.append(f"and {len(names) - MAX_SHOWN_DIFFERENCES} more")
    return f"{namespace.id} differs from {other.id} in {', '.join(differences)}"


def _title(namespace: NamespaceStatus) -> str:
    return f"{namespace.id} of {namespace.model or UNNAMED_MODEL}"


def _count_clients(namespace: NamespaceStatus, snapshot: StoreSnapshot) -> int:
    return sum(client.namespace == namespace.id for client in snapshot.activity.clients)


def _format_values(values: list[str] | None) -> str:
    return "|".join(values) if values else "none"
