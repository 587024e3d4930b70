"""Times a cache against plain copies and the plain disk. `kvlift bench`, `kvlift doctor` and `benchmarks/` use this."""

from kvlift.tools.bench.link import HostLink, timed
from kvlift.tools.bench.workload import LLAMA_3_8B, KVShape, KVWorkload

__all__ = ["LLAMA_3_8B", "HostLink", "KVShape", "KVWorkload", "timed"]
