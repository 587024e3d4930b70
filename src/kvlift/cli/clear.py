"""`kvlift clear`: empty a store, in every tier and for good."""

import json
import sys
from typing import Annotated

import typer

from kvlift.cli.flags import AsJson
from kvlift.cli.stores import UNNAMED, chosen, connected, names_a_store
from kvlift.config import load_settings
from kvlift.errors import KVLiftError, UsageError
from kvlift.namespaces import real_paths
from kvlift.store.protocol import Clear, Report, Survey, Surveyed

ERASED, CLEARS = "cluster_erased_chunks", "cluster_clears"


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
        before = store.ask(Report(), dict[str, int])
        chunks = store.ask(Clear(name, real_paths(model or "")), int)
        durable, left = store.flush(), store.ask(Survey(), Surveyed)
    if not durable or (CLEARS in before and left.gauges[CLEARS] == before[CLEARS]):
        tier, why = "cluster" if durable else "disk", "; ".join(left.problems) or "it is failing"
        raise KVLiftError(f"cleared host memory, but maybe not the {tier}: {why}")
    counts = {"chunks": chunks}
    if ERASED in before:
        counts["cluster_chunks"] = left.gauges[ERASED] - before[ERASED]
    if model is not None and not any(counts.values()):
        others = ", ".join(repr(own or UNNAMED) for own in left.models)
        raise UsageError(f"the store has nothing of {model!r}; it has {others or 'no KV'}")
    pooled = (
        f", and {counts['cluster_chunks']:,} in the cluster, whose SSDs may keep copies" if ERASED in before else ""
    )
    if ERASED not in before and load_settings(settings, source="a flag").cluster_master:
        print("kvlift: the cluster was not cleared: that takes a running store which has joined it", file=sys.stderr)
    print(json.dumps(counts) if as_json else f"Erased {chunks:,} chunks{pooled}.")
