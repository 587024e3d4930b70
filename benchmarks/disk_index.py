"""How the disk tier's index scales: restart time, memory and lookups at up to a million chunks of one page.

Usage: python benchmarks/disk_index.py [FOLDER]. It writes 4 GB there, and removes them.
"""

import logging
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import torch

import kvlift
from kvlift.tiers.disk import DiskTier
from kvlift.tools.bench import timed
from kvlift.units import GIB

CHUNKS_EACH = 1000
QUOTA = 5 * GIB


def main(parent):
    logging.getLogger("kvlift").setLevel(logging.WARNING)
    kv = kvlift.PagedKV(torch.randn(1, CHUNKS_EACH, 16, 8), "block token dim")
    tokens, saved = np.arange(16 * CHUNKS_EACH), 0
    print("| chunks | restart, s | lookup, ms | index, bytes a chunk | the store's RSS, MiB |")
    with tempfile.TemporaryDirectory(dir=parent) as folder:

        def start():
            return kvlift.Cache(kv, "m", host_size="8MB", disk_path=[folder], disk_size=QUOTA, chunk_tokens=16)

        for chunks in (10_000, 100_000, 1_000_000):
            with start() as cache:
                for number in range(saved, saved := chunks // CHUNKS_EACH):
                    cache.save(tokens, range(CHUNKS_EACH), str(number)).result()
            began = time.perf_counter()
            with start() as cache:
                restart, lookups = time.perf_counter() - began, []
                assert cache.stats().disk_chunks == chunks
                memory = psutil.Process(cache._worker._session._launcher._process.pid).memory_info().rss
                for number in np.random.default_rng(0).integers(saved, size=30):
                    lookups.append(timed(lambda salt=str(number): cache.lookup(tokens, salt)))
                    # Its prefetch is not the next one's cost.
                    while cache.stats().prefetching_bytes:
                        time.sleep(0.005)
            tracemalloc.start()
            tier = DiskTier(Path(folder), QUOTA)
            each = tracemalloc.get_traced_memory()[0] / len(tier.keys)
            tracemalloc.stop()
            del tier
            lookup = 1000 * statistics.median(lookups)
            print(
                f"| {chunks:,} | {restart:.2f} | {lookup:.2f} | {each:.0f} | {memory >> 20} |",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else ".")
