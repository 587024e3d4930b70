"""Times the object tier against plain parallel GETs and PUTs of the same objects, by the same client.

All of it happens under a new prefix, which is removed again. The stores that it starts see only that prefix, so they
never list or evict a chunk of the real tier.
"""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from kvlift.cache import Cache
from kvlift.errors import KVLiftError
from kvlift.store.prefetcher import MAX_WINDOW_BYTES
from kvlift.tiers.object_store import ObjectOptions, ObjectTier
from kvlift.tiers.object_store.bucket import Bucket, BucketRefused
from kvlift.tiers.object_store.names import CHUNKS
from kvlift.tiers.object_store.s3 import AUTOMATIC_QUOTA
from kvlift.tools.bench.link import timed
from kvlift.tools.bench.rounds import TierRound, median_figures
from kvlift.tools.bench.workload import CHUNK_TOKENS, LLAMA_3_8B, KVWorkload
from kvlift.units import MIB

PLAIN = "plain"
"""The folder of the plain PUTs."""


def measure_objects(size: int, device: torch.device, url: str, repeats: int = 3) -> dict[str, float]:
    """Measure stored bytes a second, from a save's call to the end of its flush, and over another host's load."""
    workload = KVWorkload(LLAMA_3_8B, size, device)
    with _scratch_url(url) as scratch_url:
        settings = {
            "chunk_tokens": CHUNK_TOKENS,
            "cluster_master": "off",
            "object_url": scratch_url,
            # A small quota would hold writes back.
            "object_size": AUTOMATIC_QUOTA,
            "object_loads": "always",
        }
        with (
            Cache(workload.kv, "bench", host_size=workload.size + 16 * MIB, **settings) as writer,
            # A store reads ahead by a quarter of its RAM at most, and plain GETs have all of theirs under way.
            Cache(workload.kv, "bench", host_size=4 * min(workload.size, MAX_WINDOW_BYTES) + MIB, **settings) as reader,
        ):
            rounds = [_run_round(workload, writer, reader, scratch_url) for _ in range(1 + repeats)]
    # The first round has opened the connections, and touched the stores' memory.
    return median_figures(rounds[1:], baseline="plain")


@contextmanager
def _scratch_url(url: str) -> Iterator[str]:
    if url.startswith("file://"):
        folder = Path(url.removeprefix("file://"))
        if not folder.exists():
            folder = folder.parent
        with tempfile.TemporaryDirectory(prefix="kvlift-bench-", dir=folder) as scratch:
            yield f"file://{scratch}"
        return
    scratch_url = f"{url}/kvlift-bench-{secrets.token_hex(4)}"
    bucket = ObjectOptions(scratch_url).open_bucket()
    bucket.check_access()
    if bucket.keeps_versions():
        raise BucketRefused("the bucket keeps versions, so these objects would stay: use one that never had versioning")
    try:
        yield scratch_url
    finally:
        try:
            _delete_all(bucket, "")
        except OSError as error:
            raise OSError(f"{error}, so objects are left: delete {scratch_url}") from None


def _run_round(workload: KVWorkload, writer: Cache, reader: Cache, url: str) -> TierRound:
    """Save a new prefix and load it into another store. Then move as much without kvlift, and delete it all."""
    bucket = ObjectOptions(url).open_bucket()
    salts = []
    load_seconds = []

    def save_and_flush() -> None:
        salts.append(workload.save(writer))
        writer.flush()

    def load() -> None:
        load_seconds.append(timed(partial(workload.load, reader, salts[0])))

    write_seconds = timed(save_and_flush)
    # Random, so that the pages are touched before they are timed.
    buffers = {info.name: memoryview(bytearray(os.urandom(info.size))) for info in bucket.list(CHUNKS)}
    stored_bytes = sum(map(len, buffers.values()))
    if len(buffers) < len(workload.tokens) // CHUNK_TOKENS:
        raise KVLiftError(f"only {len(buffers)} chunks were written: run `kvlift doctor` with the same settings")
    _drop_page_cache(url)
    workload.check(load)

    def get(name: str) -> None:
        if not bucket.read_into(name, [buffers[name]]):
            raise OSError("an object that was just written is not there")

    def put(name: str) -> None:
        bucket.write(f"{PLAIN}/{name}", [buffers[name]])

    # The stores have their connections open by now, so these get theirs first.
    _time_in_parallel(bucket.head, list(buffers))
    _drop_page_cache(url)
    plain_read_seconds = _time_in_parallel(get, list(buffers))
    plain_write_seconds = _time_in_parallel(put, list(buffers))
    _delete_all(bucket, CHUNKS)
    _delete_all(bucket, PLAIN)
    return TierRound(
        read_rate=stored_bytes / load_seconds[0],
        plain_read_rate=stored_bytes / plain_read_seconds,
        write_rate=stored_bytes / write_seconds,
        plain_write_rate=stored_bytes / plain_write_seconds,
        packing_ratio=workload.size / stored_bytes,
    )


def _time_in_parallel(call: Callable[[str], object], names: list[str]) -> float:
    with ThreadPoolExecutor(ObjectTier.num_threads) as pool:
        # Taking the results raises any thread's error here.
        return timed(lambda: list(pool.map(call, names)))


def _drop_page_cache(url: str) -> None:
    """Another host wouldn't have a folder's files in its memory."""
    if not url.startswith("file://"):
        return
    for path in Path(url.removeprefix("file://")).glob(f"*/{CHUNKS}/*/*/*"):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _delete_all(bucket: Bucket, folder: str) -> None:
    bucket.delete([info.name for info in bucket.list(folder)])
