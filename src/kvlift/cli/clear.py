"""`kvlift clear`: empty a store, in every tier and for good."""

import json
import sys
import time
from typing import Annotated

import typer

from kvlift.cli.flags import AsJson
from kvlift.cli.stores import UNNAMED_MODEL, connect, select_stores, takes_store_flags
from kvlift.client import BlockingClient
from kvlift.config import load_settings
from kvlift.core.namespaces import real_paths
from kvlift.core.status import PendingErasure, StoreContents
from kvlift.errors import KVLiftError, UsageError

PATIENCE_SECONDS = 10.0
"""How long an erasure may go without progress, as it does while copies that were under way hold their chunks."""
POLL_SECONDS = 0.02


@takes_store_flags
def clear(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this model: its name in `stats`, path or served name.")
    ] = None,
    as_json: AsJson = False,
    **settings: object,
) -> None:
    """Erase all of a store's KV, or one model's, from every tier."""
    launchers = select_stores(settings)
    if len(launchers) > 1:
        paths = ", ".join(str(launcher.path) for launcher in launchers)
        raise UsageError(f"choose one of your stores with --store: {paths}")
    with connect(launchers[0]) as client:
        gauges_before = client.gauges()
        num_chunks = client.clear(_name_in_store(model), real_paths(model or ""))
        is_synced, contents = _wait_for_erasure(client)
    _check_host_is_erased(is_synced, contents)

    counts = {"chunks": num_chunks}
    has_cluster = "cluster_clears" in gauges_before
    if has_cluster:
        if contents.gauges["cluster_clears"] == gauges_before["cluster_clears"]:
            why = "; ".join(contents.problems) or "its master is failing, or no owner is up to record the clear"
            raise KVLiftError(f"cleared this host, but maybe not the cluster: {why}")
        counts["cluster_chunks"] = contents.gauges["cluster_erased_chunks"] - gauges_before["cluster_erased_chunks"]
    elif load_settings(settings, source="a flag").cluster_master:
        raise KVLiftError(
            f"erased {num_chunks:,} chunks, but not the cluster's: name a running store which has joined it"
        )

    if model is not None and not any(counts.values()):
        other_models = ", ".join(repr(name or UNNAMED_MODEL) for name in contents.models)
        raise UsageError(f"the store has nothing of {model!r}; it has {other_models or 'no KV'}")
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


def _print_counts(counts: dict[str, int], as_json: bool) -> None:
    if as_json:
        print(json.dumps(counts))
        return
    line = f"Erased {counts['chunks']:,} chunks"
    if "cluster_chunks" in counts:
        line += f", and {counts['cluster_chunks']:,} in the cluster, whose owners may keep copies in RAM and on SSD"
    print(f"{line}.")
