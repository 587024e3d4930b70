"""The chart of transfer.py's results. Run alone, it draws a results file again: chart.py JSON SVG."""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

LABELS = {
    "packed": "kvlift",
    "packed, MLA": "kvlift, MLA",
    "packed, layer by layer": "kvlift, layer by layer",
    "raw": "kvlift, packing off",
    "LMCache 0.5.3": "LMCache 0.5.3, bare kernel",
    "SGLang 0.5.23": "SGLang 0.5.23, bare kernel",
}


def colour_of(name):
    if name.startswith("packed"):
        return "#1f6feb"
    if name == "raw":
        return "#8fb8f6"
    return "#9aa0a6"


def draw(results, path):
    rows = {row["name"]: row for row in results["rows"]}
    names = [name for name in LABELS if name in rows]
    labels = [LABELS[name] for name in names]
    colours = [colour_of(name) for name in names]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    figure.suptitle(f"{results['bytes'] / 2**30:g} GiB of real bf16 KV at random blocks, {results['device']}")
    for axes, direction in zip(figure.subplots(1, 2, sharey=True), ("load", "save"), strict=True):
        ratios = [rows[name][f"{direction}_to_link"] for name in names]
        bars = axes.barh(labels, ratios, color=colours)
        axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white", fontweight="bold")
        axes.axvline(1, color="black", linestyle="--", linewidth=1)
        axes.set(xlabel=f"{direction} speed / the PCIe link's", xlim=(0, 1.5), ylim=(len(names) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvlift"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
