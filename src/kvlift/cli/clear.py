"""`kvlift clear`: empty a store, in every tier and for good."""

import json
import sys
import time
from typing import Annotated

import typer

from kvlift.cli.flags import AsJson
from kvlift.cli.stores import UNNAMED_MODEL, connect, select_stores, takes_store_flags
from kvlift.client import BlockingClient
from kvlift.config import Settings, load_settings
from kvlift.core.namespaces import real_paths
from kvlift.core.status import PendingErasure, StoreContents
from kvlift.core.tenants import UNKNOWN_TENANT, tenant_of
from kvlift.errors import KVLiftError, UsageError
from kvlift.tiers.object_store.upkeep import KEEPS_VERSIONS

PATIENCE_SECONDS = 10.0
"""How long an erasure may go without progress, as it does while copies that were under way hold their chunks."""
POLL_SECONDS = 0.02

_PLACES = {"host": "on this host", "cluster": "in the cluster", "object": "in the object tier"}
_SHARED_TIERS = {
    "cluster": ("the cluster", "its master is failing, or no owner is up to record the clear"),
    "object": ("the object tier", "the service is failing; a running store goes on trying"),
}
"""What each is called, and the usual reason why its clear fails."""
_OBJECT_URL_CHECK = "that object_url is the same as on the hosts that saved it, down to its prefix"


@takes_store_flags
def clear(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this model: its name in `stats`, path or served name.")
    ] = None,
    salt: Annotated[
        str | None, typer.Option("--salt", metavar="SALT", help="Only this tenant: the cache salt of its requests.")
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="With --salt, erase the chunks whose tenant isn't known without asking.")
    ] = False,
    as_json: AsJson = False,
    **settings: object,
) -> None:
    """Erase all of a store's KV, or one model's or tenant's, from every tier."""
    if salt == "":
        raise UsageError("--salt is empty: give the tenant's cache salt")
    launchers = select_stores(settings, with_shared_tiers=salt is not None)
    if len(launchers) > 1:
        paths = ", ".join(str(launcher.path) for launcher in launchers)
        raise UsageError(f"choose one of your stores with --store: {paths}")
    name = _name_in_store(model)
    aliases = real_paths(model or "")
    # Any chunk whose tenant isn't known may be this one's.
    tenants = None if salt is None else [tenant_of(salt), UNKNOWN_TENANT]
    with connect(launchers[0]) as client:
        if tenants and not yes:
            _confirm_unknown_tenant(client.count_unknown_tenant(name, aliases))
        gauges_before = client.gauges()
        num_chunks = client.clear(name, aliases, tenants)
        is_synced, contents = _wait_for_erasure(client)
    _check_host_is_erased(is_synced, contents)
    counts = {"chunks": num_chunks}
    counts |= _check_shared_tiers(gauges_before, contents, load_settings(settings, source="a flag"), num_chunks)

    if not any(counts.values()):
        if model is not None and salt is None:
            raise _unknown_model_error(model, contents, counts)
        # This is no error, so that a clear can be repeated, and run on every host.
        print(f"kvlift: {_nothing_matched(model, salt, counts)}", file=sys.stderr)
    if model and "" in contents.models:
        print(f"kvlift: chunks of unknown models are left, which --model '{UNNAMED_MODEL}' erases", file=sys.stderr)
    _print_counts(counts, as_json)


def _name_in_store(model: str | None) -> str | None:
    """None stands for all models, and the empty name for the chunks of unknown models."""
    if model is None:
        return None
    if model == UNNAMED_MODEL:
        return ""
    return model.encode(errors="replace").decode()


def _confirm_unknown_tenant(counts_by_tier: dict[str, int | None]) -> None:
    """Ask before erasing chunks that may be other tenants'. A count of None is one that a tier couldn't give."""
    places = []
    for tier, count in counts_by_tier.items():
        if count != 0:
            places.append(f"{'an unknown number' if count is None else format(count, ',')} {_PLACES[tier]}")
    if not places:
        return
    print(f"Some chunks' tenant isn't known, so they must go too: {', '.join(places)}.", file=sys.stderr)
    print("Erase them as well? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was erased: answer yes, or pass --yes")


def _wait_for_erasure(client: BlockingClient) -> tuple[bool, StoreContents]:
    """Wait until nothing is left to destroy, or until that has stalled.

    Return whether the disk has synced, and the store's contents by then.
    """
    is_synced = client.flush()
    contents = client.contents()
    needs_second_flush = False
    deadline = time.monotonic() + PATIENCE_SECONDS
    while contents.unerased != PendingErasure() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        pending_before = contents.unerased
        contents = client.contents()
        if pending_before.folders:
            needs_second_flush = True
        if contents.unerased.host_blocks < pending_before.host_blocks:
            deadline = time.monotonic() + PATIENCE_SECONDS
    if is_synced and needs_second_flush:
        is_synced = client.flush()
    return is_synced, contents


def _check_host_is_erased(is_synced: bool, contents: StoreContents) -> None:
    if not is_synced or contents.unerased.folders:
        why = "; ".join(contents.problems) or "it is failing"
        raise KVLiftError(f"cleared host memory, but maybe not the disk: {why}")
    num_held = contents.unerased.held_chunks
    if num_held:
        raise KVLiftError(
            f"{num_held:,} chunks can still be read in host memory, since a stopped client or a stuck drive holds "
            "them. They are erased once it lets go: `kvlift top` shows each client's leases"
        )


def _check_shared_tiers(
    gauges_before: dict[str, int], contents: StoreContents, settings: Settings, num_chunks: int
) -> dict[str, int]:
    """Raise unless all shared tiers are cleared too. Return the number of chunks erased in each, by its JSON key."""
    gauges = contents.gauges
    counts = {}
    for tier, (title, usual_cause) in _SHARED_TIERS.items():
        if f"{tier}_clears" not in gauges:
            continue
        if gauges[f"{tier}_clears"] == gauges_before[f"{tier}_clears"]:
            raise KVLiftError(
                f"cleared this host, but maybe not {title}: {'; '.join(contents.problems) or usual_cause}"
            )
        counts[f"{tier}_chunks"] = gauges[f"{tier}_erased_chunks"] - gauges_before[f"{tier}_erased_chunks"]
    if gauges.get("object_keeps_versions"):
        raise KVLiftError(f"cleared this host, but not the object tier: {KEEPS_VERSIONS}, and empty this one by hand")
    erased = f"erased {num_chunks:,} chunks"
    if settings.cluster_master and "cluster_chunks" not in counts:
        raise KVLiftError(f"{erased}, but not the cluster's: name a running store which has joined it")
    if settings.object_url and "object_chunks" not in counts:
        raise KVLiftError(f"{erased}, but not the object tier's: name it with --object-url, or pass --object-url off")
    return counts


def _unknown_model_error(model: str, contents: StoreContents, counts: dict[str, int]) -> UsageError:
    other_models = ", ".join(repr(name or UNNAMED_MODEL) for name in contents.models)
    message = f"the store has nothing of {model!r}; it has {other_models or 'no KV'}"
    if "object_chunks" in counts:
        message += f". Nothing in the object tier matched either: check {_OBJECT_URL_CHECK}"
    return UsageError(message)


def _nothing_matched(model: str | None, salt: str | None, counts: dict[str, int]) -> str:
    """What to check, since a mistyped name looks like KV that is gone already. It must not show the salt."""
    checks = []
    if salt is not None:
        checks.append("that --salt is exactly the requests' cache salt")
    if model is not None:
        checks.append("that --model is a name in `kvlift stats`")
    if "object_chunks" in counts:
        checks.append(_OBJECT_URL_CHECK)
    checks.append("that the engines use this store or folder")
    return f"nothing matched, so nothing was erased. If you expected KV here, check {', and '.join(checks)}"


def _print_counts(counts: dict[str, int], as_json: bool) -> None:
    if as_json:
        print(json.dumps(counts))
        return
    line = f"Erased {counts['chunks']:,} chunks"
    if "object_chunks" in counts:
        line += f", and {counts['object_chunks']:,} in the object tier"
    if "cluster_chunks" in counts:
        line += f", and {counts['cluster_chunks']:,} in the cluster, whose owners may keep copies in RAM and on SSD"
    print(f"{line}.")
