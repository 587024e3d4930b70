"""`kvlift clear`: empty a store, in every tier and for good."""

import json
import sys
import time
from typing import Annotated

import typer

from kvlift.cli.flags import AsJson
from kvlift.cli.stores import UNNAMED, chosen, connected, names_a_store
from kvlift.client import BlockingClient
from kvlift.config import load_settings
from kvlift.core.namespaces import real_paths
from kvlift.core.status import PendingErasure, StoreContents
from kvlift.errors import KVLiftError, UsageError

ERASED, CLEARS = "cluster_erased_chunks", "cluster_clears"
PATIENCE_SECONDS, POLL_SECONDS = 10.0, 0.02
"""For copies that were under way."""


@names_a_store
def clear(
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this model: its name in `stats`, path or served name.")
    ] = None,
    as_json: AsJson = False,
    **settings: object,
) -> None:
    """Erase all of a store's KV, or one model's, from every tier."""
    launcher, *more = chosen(settings)
    if more:
        raise UsageError(
            f"choose one of your stores with --store: {', '.join(str(own.path) for own in (launcher, *more))}"
        )
    with connected(launcher) as store:
        name = "" if model == UNNAMED else model and model.encode(errors="replace").decode()
        before = store.gauges()
        chunks = store.clear(name, real_paths(model or ""))
        durable, left = _await_erasure(store)
    if not durable or left.unerased.folders:
        why = "; ".join(left.problems) or "it is failing"
        raise KVLiftError(f"cleared host memory, but maybe not the disk: {why}")
    if held := left.unerased.held_chunks:
        raise KVLiftError(
            f"{held:,} chunks can still be read in host memory, since a stopped client or a stuck drive holds them. "
            "They are erased once it lets go: `kvlift top` shows each client's leases"
        )
    if CLEARS in before and left.gauges[CLEARS] == before[CLEARS]:
        why = "; ".join(left.problems) or "its master is failing, or no owner is up to record the clear"
        raise KVLiftError(f"cleared this host, but maybe not the cluster: {why}")
    if ERASED not in before and load_settings(settings, source="a flag").cluster_master:
        raise KVLiftError(f"erased {chunks:,} chunks, but not the cluster's: name a running store which has joined it")
    counts = {"chunks": chunks}
    if ERASED in before:
        counts["cluster_chunks"] = left.gauges[ERASED] - before[ERASED]
    if model is not None and not any(counts.values()):
        others = ", ".join(repr(own or UNNAMED) for own in left.models)
        raise UsageError(f"the store has nothing of {model!r}; it has {others or 'no KV'}")
    if model and "" in left.models:
        print(f"kvlift: chunks of unknown models are left, which --model '{UNNAMED}' erases", file=sys.stderr)
    pooled = (
        f", and {counts['cluster_chunks']:,} in the cluster, whose owners may keep copies in RAM and on SSD"
        if ERASED in before
        else ""
    )
    print(json.dumps(counts) if as_json else f"Erased {chunks:,} chunks{pooled}.")


def _await_erasure(store: BlockingClient) -> tuple[bool, StoreContents]:
    """Whether the disk has synced, and the store as it is once nothing is left to destroy, or that has stalled."""
    durable, left = store.flush(), store.contents()
    deadline, unsynced = time.monotonic() + PATIENCE_SECONDS, False
    while left.unerased != PendingErasure() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        before, left = left.unerased, store.contents()
        unsynced |= bool(before.folders)
        if left.unerased.host_blocks < before.host_blocks:
            deadline = time.monotonic() + PATIENCE_SECONDS
    return durable and (not unsynced or store.flush()), left
