"""A sweep as a chart. Importing this needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from kvlift.tools.plan.sweep import CapacityResult
from kvlift.units import format_size

_COLOURS = {"learned": "#1f6feb", "lru": "#d1242f", "optimum": "#9aa0a6"}


def draw(rows: Sequence[CapacityResult], ceiling: float, title: str, path: Path) -> None:
    """Plot each policy's hit ratio by capacity. `ceiling` is the hit ratio with room for everything."""
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    capacities = [row.capacity_blocks for row in rows]
    for policy in rows[0].hit_ratios:
        colour = _COLOURS[policy]
        percentages = [100 * row.hit_ratios[policy] for row in rows]
        axes.plot(capacities, percentages, "o-", color=colour, label=policy)
        if rows[0].packed_hit_ratios:
            packed_percentages = [100 * row.packed_hit_ratios[policy] for row in rows]
            axes.plot(capacities, packed_percentages, ".--", color=colour, label=f"{policy}, packed")
    axes.axhline(100 * ceiling, color="black", linestyle=":", linewidth=1, label="room for all")

    axes.set_xscale("log")
    axes.set_xticks(capacities, [_capacity_label(row) for row in rows])
    axes.minorticks_off()
    x_label = "capacity" if rows[0].capacity_bytes else "capacity in blocks"
    axes.set(xlabel=x_label, ylabel="blocks hit, %", ylim=0)
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)

    # With a fixed salt and no date, the same sweep gives the same SVG.
    metadata = {"Date": None} if path.suffix.lower() == ".svg" else None
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvlift"}):
        figure.savefig(path, metadata=metadata)


def _capacity_label(row: CapacityResult) -> str:
    if row.capacity_bytes:
        return format_size(row.capacity_bytes)
    return f"{row.capacity_blocks:,}"
