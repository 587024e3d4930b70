"""A load whose head is in host memory and whose rest is on disk is still one load, to the store and to its promises."""

import threading

import torch

import kvlift
from kvlift.worker import prefix_load
from kvlift.worker.jobs import Job
from tests.support.kv import AXES, Pool, bits, gaussian
from tests.support.waiting import eventually

TOKENS = range(256)


def test_a_disk_hit_and_its_save_are_one_request_in_the_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(prefix_load, "HEAD_BYTES", 1)
    pool = Pool()
    with pool.cache(disk_path=tmp_path / "disk") as cache:
        cache.save(TOKENS[:192], range(12)).result()
    with pool.cache(disk_path=tmp_path / "disk", trace_path=tmp_path / "trace") as cache:
        pool.assert_restores(cache, TOKENS, pool[range(12)], tier="disk")
        cache.save(TOKENS, range(16)).result()
    assert len((tmp_path / "trace").read_text().splitlines()) == 1


def test_a_load_that_waits_for_its_turn_keeps_what_its_lookup_was_promised(tmp_path):
    """A quarter of the arena is prefetched at the lookup. With a window, none of that is copied before the rest."""
    tensors = gaussian((2, 1, 2, 128, 16, 2, 64))
    kv = kvlift.PagedKV({"full": kvlift.Group(tensors[0], AXES), "window": kvlift.Group(tensors[1], AXES, window=64)})
    tokens = range(1024)
    with kvlift.Cache(kv, "model", host_size="8MB", disk_path=tmp_path) as cache:
        cache.save(tokens, dict.fromkeys(kv.groups, range(64))).result()
    with kvlift.Cache(kv, "model", host_size="1MB", disk_path=tmp_path) as cache:
        assert cache.lookup(tokens) == 1024
        eventually(lambda: not cache.stats().prefetching_bytes)
        promised = cache.stats().promised_bytes
        earlier_load = threading.Event()
        cache._worker._loader._stream_thread.add(Job(lambda _: earlier_load.wait(), False))
        try:
            loading = cache.load(tokens, dict.fromkeys(kv.groups, range(64, 128)))
            eventually(lambda: not cache.stats().leases)
            assert cache.stats().promised_bytes == promised > 0
        finally:
            earlier_load.set()
        assert loading.result().by_tier == {"disk": 1024}
    assert torch.equal(bits(tensors[0, :, :, :64]), bits(tensors[0, :, :, 64:]))
