"""Timing a cache beside the link and the disk. `kvlift bench`, `kvlift doctor` and `benchmarks/` are built on this."""

from kvlift.tools.bench.link import Link, timed
from kvlift.tools.bench.workload import LLAMA_3_8B, Shape, Workload

__all__ = ["LLAMA_3_8B", "Link", "Shape", "Workload", "timed"]
