"""The rounds in which a lower tier is timed beside plain I/O, and the figures that are reported of them."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple


class TierRound(NamedTuple):
    """The rates are in stored bytes a second."""

    read_rate: float
    plain_read_rate: float
    write_rate: float
    plain_write_rate: float
    packing_ratio: float


def median_figures(rounds: Sequence[TierRound], baseline: str) -> dict[str, float]:
    """`baseline` is what the report's keys call the plain I/O."""
    medians = TierRound(*map(median, zip(*rounds, strict=True)))
    return {
        "read_gbps": medians.read_rate / 1e9,
        "write_gbps": medians.write_rate / 1e9,
        f"read_to_{baseline}": medians.read_rate / medians.plain_read_rate,
        f"write_to_{baseline}": medians.write_rate / medians.plain_write_rate,
        "packing": medians.packing_ratio,
    }
