"""On SIGUSR1, a store writes the sizes of its tables to the file that SOAK_TABLES names."""

import json
import os
from pathlib import Path


def write_sizes(_signal, frame):
    while frame.f_code.co_qualname != "StoreServer.serve":
        frame = frame.f_back
    server = frame.f_locals["self"]
    sizes = {
        "must_be_empty": _sizes_of_work_in_progress(server),
        "watchers": len(server._tiering.residency._watchers),
        "pooled_threads": len(server._tiering.shared_tiers[-1]._objects.threads._threads),
    }
    path = Path(os.environ["SOAK_TABLES"])
    path.with_suffix(".draft").write_text(json.dumps(sizes))
    path.with_suffix(".draft").replace(path)


def _sizes_of_work_in_progress(server):
    tiering = server._tiering
    index = tiering.index
    retentions = server._handler.hints.retentions
    objects = tiering.shared_tiers[-1]
    return {
        "pins": index.num_pins,
        "referenced chunks": len(index._ref_counts),
        "chunks to zero": len(index.zero_when_free),
        "pages of no tenant": abs(index.capacity_pages - index.free_pages - sum(index.order.shares.pages.values())),
        "evicted chunks with a source": len(tiering.prefetcher.source_tiers.keys() - index.keys),
        "pages being read": tiering.prefetcher.reading_pages,
        "pending writes": sum(len(writer._pending) + len(writer._batches) for writer in tiering.writers.values()),
        "retentions": len(retentions.by_name),
        "retained chunks": len(retentions.retained) + len(retentions._ref_counts),
        "retained pages": retentions.num_pages,
        "prefetches": len(server._handler.hints.prefetches),
        "bytes of objects being written": objects._writing_bytes,
        "objects to delete": len(objects._upkeep.tenants_to_erase),
        "clears of the bucket": len(objects._upkeep.wipes),
    }
