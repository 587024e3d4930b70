"""Namespaces as `kvlift stats` and `top` explain them: what each is made of, and what keeps two from sharing KV."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kvlift.cli.stores import UNNAMED, Sight
from kvlift.core.namespaces import differing
from kvlift.core.status import NamespaceStatus
from kvlift.tools.doctor import trip

MAX_NAMED = 6
"""Of the fields in which two differ. Two models differ in dozens."""
_UNSET = (["null"], ["false"], ["[]"], ["{}"])


def as_json(sight: Sight, others: list[NamespaceStatus]) -> list[dict[str, Any]]:
    """Each of a store's namespaces, with how it differs from each of the `others`."""
    return [
        {
            "id": own.id,
            "model": own.model or UNNAMED,
            "chunks": own.chunks,
            "clients": _clients(sight, own),
            "fields": own.fields,
            "differs": {other.id: differing(own.fields, other.fields) for other in others if other.id != own.id},
        }
        for own in sight.observed.namespaces
    ]


def described(sight: Sight, every_field: bool) -> Iterator[tuple[str, list[str]]]:
    """A heading and the fields of each namespace. In short, without what is unset, or is of a model's config."""
    for own in sight.observed.namespaces:
        chunks = ", ".join(f"{tier} {count:,}" for tier, count in own.chunks.items())
        shown = {
            name: values
            for name, values in own.fields.items()
            if every_field or not (values in _UNSET or "config." in name)
        }
        fields = [f"{name}={_text(values)}" for name, values in shown.items()]
        if hidden := len(own.fields) - len(shown):
            fields.append(f"({hidden} more with --namespaces)")
        yield (
            f"namespace {own.id} of {own.model or UNNAMED} (clients: {_clients(sight, own)}; chunks: {chunks})",
            fields,
        )


def divisions(sights: Mapping[Path, Sight]) -> Iterator[str]:
    """Why KV isn't shared: each namespace against the earlier one that is most like it, and stores against stores."""
    earlier: dict[str, tuple[NamespaceStatus, Path]] = {}
    for path, sight in sights.items():
        for own in sight.observed.namespaces:
            # No engine was meant to share with it.
            if own.model == trip.MODEL:
                continue
            if own.id in earlier:
                if not all("cluster_up" in sights[store].surveyed.gauges for store in (path, earlier[own.id][1])):
                    yield f"{own.id} is in two stores, which share nothing: give its engines the same `store`"
                continue
            if earlier:
                other = min(
                    (other for other, _ in earlier.values()), key=lambda o: len(differing(own.fields, o.fields))
                )
                yield _difference(own, other)
            earlier[own.id] = own, path


def new_epochs(sight: Sight) -> Iterator[str]:
    """What has cut a running engine off from the KV that it saved before."""
    for own in sight.observed.namespaces:
        if not _clients(sight, own):
            continue
        epochs, engine = own.fields.get("epoch", ()), f"{own.id} of {own.model or UNNAMED}"
        if any(epoch.startswith("weights") for epoch in epochs):
            yield f"{engine} has changed its weights: KV hits only under the weights that made it"
        if any(epoch.startswith("private") for epoch in epochs):
            yield f"{engine} was reset: its earlier KV misses, and it shares with no other engine"


def _difference(own: NamespaceStatus, other: NamespaceStatus) -> str:
    if own.fields.get("engine") != other.fields.get("engine"):
        names = ["engine"]
    else:
        # An engine's own settings say more than what follows from them.
        names = sorted(differing(own.fields, other.fields), key=lambda name: "." in name)
    named = [f"{name} ({_text(own.fields.get(name))} against {_text(other.fields.get(name))})" for name in names]
    more = f", and {len(named) - MAX_NAMED} more" * (len(named) > MAX_NAMED)
    return f"{own.id} differs from {other.id} in {', '.join(named[:MAX_NAMED])}{more}"


def _clients(sight: Sight, namespace: NamespaceStatus) -> int:
    return sum(client.namespace == namespace.id for client in sight.observed.clients)


def _text(values: list[str] | None) -> str:
    return "|".join(values) if values else "none"
