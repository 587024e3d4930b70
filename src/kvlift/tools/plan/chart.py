"""A sweep as a chart. Importing this needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from kvlift.tools.plan.sweep import Row
from kvlift.units import format_size

_COLOURS = {"learned": "#1f6feb", "lru": "#d1242f", "optimum": "#9aa0a6"}


def draw(rows: Sequence[Row], ceiling: float, title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes, blocks = figure.subplots(), [row.capacity_blocks for row in rows]
    for policy in rows[0].hit_ratios:
        colour = _COLOURS[policy]
        axes.plot(blocks, [100 * row.hit_ratios[policy] for row in rows], "o-", color=colour, label=policy)
        if rows[0].packed_hit_ratios:
            packed = [100 * row.packed_hit_ratios[policy] for row in rows]
            axes.plot(blocks, packed, ".--", color=colour, label=f"{policy}, packed")
    axes.axhline(100 * ceiling, color="black", linestyle=":", linewidth=1, label="room for all")
    axes.set_xscale("log")
    labels = [format_size(row.capacity_bytes) if row.capacity_bytes else f"{row.capacity_blocks:,}" for row in rows]
    axes.set_xticks(blocks, labels)
    axes.minorticks_off()
    axes.set(xlabel="capacity" if rows[0].capacity_bytes else "capacity in blocks", ylabel="blocks hit, %", ylim=0)
    axes.set_title(title, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvlift"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)
