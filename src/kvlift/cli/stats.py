"""`kvlift stats`: what a store holds, by tier and model."""

import json

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvlift.cli.flags import AsJson
from kvlift.cli.stores import UNNAMED, connected, names_a_store
from kvlift.cli.terminal import one_line
from kvlift.store.protocol import Survey, Surveyed
from kvlift.tiers.cluster.messages import OUTCOMES
from kvlift.units import format_size


@names_a_store
def stats(as_json: AsJson = False, **settings: object) -> None:
    """Show what a store holds, by tier and model."""
    with connected(settings) as store:
        found = store.ask(Survey(), Surveyed)
    tiers: dict[str, dict[str, int]] = {"host": {}}
    for name, value in found.gauges.items():
        tier, _, metric = name.partition("_") if name.startswith(("disk_", "cluster_")) else ("host", "", name)
        tiers.setdefault(tier, {})[metric] = value
    models = {
        model or UNNAMED: {tier: {"chunks": chunks, "stored_bytes": size} for tier, (chunks, size) in own.items()}
        for model, own in sorted(found.models.items())
    }
    if as_json:
        print(json.dumps({"tiers": tiers, "models": models, "problems": found.problems}))
        return

    # What the pool holds is not known to any one host.
    cluster = tiers.pop("cluster", None)
    table = Table()
    table.add_column("model", overflow="fold")
    for tier in tiers:
        table.add_column(f"{tier} chunks", justify="right")
        table.add_column(f"{tier} size", justify="right")
    for model, held in [*models.items(), ("all", tiers)]:
        cells = [held.get(tier, {"chunks": 0, "stored_bytes": 0}) for tier in tiers]
        table.add_row(
            Text(one_line(model)), *(t for c in cells for t in (f"{c['chunks']:,}", format_size(c["stored_bytes"])))
        )
    table.add_section()
    table.add_row("capacity", *(text for own in tiers.values() for text in ("", format_size(own["capacity_bytes"]))))
    Console().print(table)
    for tier, own in (("disk", tiers.get("disk")), ("cluster", cluster)):
        if own:
            print(
                f"{tier}: {format_size(own['read_bytes'])} read, {format_size(own['written_bytes'])} written, "
                f"{own['skipped_chunks']} skipped, {own['damaged_chunks']} damaged, {own['errors']} errors"
            )
    if cluster:
        served = [f"{n} {cluster[f'{n}_chunks']:,} ({format_size(cluster[f'{n}_bytes'])})" for n in OUTCOMES]
        print(f"cluster chunks: {', '.join(served)}")
    for problem in found.problems:
        print(one_line(problem))
