"""Rows that cross a `Cache`, and ranks that map one host pool."""

import multiprocessing
import threading

import pytest
import torch

import kvlift
from kvlift.sparse import host
from tests.integration.sparse.support import prefill, random_rows, read_all, same, small

BF16 = {"dtype": torch.bfloat16, "row_bytes": 256}
TOKENS = list(range(1000, 1100))


def cache_of(kv, model="sparse", **settings):
    return kvlift.Cache(kv, model=model, **{"host_size": "16MB", "chunk_tokens": 16} | settings)


def test_rows_go_through_a_cache_on_disk_without_becoming_resident(device, tmp_path):
    disk = {"disk_path": [tmp_path], "disk_size": "16MB"}
    with small(device, **BF16) as kv, cache_of(kv.host, **disk) as cache, kv.open(100) as request:
        prefill(kv, request, rows := random_rows(kv, 90))
        assert request.save(cache, TOKENS, salt="a").result().tokens == 80
    with small(device, **BF16) as kv, cache_of(kv.host, **disk) as cache, kv.open(100) as request:
        assert request.fill(cache, TOKENS).result() == request.length == 0
        assert request.fill(cache, TOKENS, salt="a").result() == request.length == 80
        assert (cache.stats().loaded_tokens, kv.stats().resident_bytes) == (80, 0)
        assert cache.stats().disk_read_bytes > rows[:, :80].nbytes / 2
        with pytest.raises(kvlift.UsageError, match="only an empty request"):
            request.fill(cache, TOKENS, salt="a")
        prefill(kv, request, rows[:, 80:])
        assert same(read_all(kv, request), rows)
        assert kv.stats().misses == 2 * 80


def test_a_prefill_done_elsewhere_lands_packed(device):
    pages = torch.randn(2, 8, 16, 128, dtype=torch.bfloat16, device=device)
    hashes, blocks = kvlift.Hashes([bytes([n]) for n in range(6)], 16), [5, 2, 7, 0, 3, 1]
    with cache_of(kvlift.PagedKV(pages, axes="block token dim"), packing="on") as cache, small(device, **BF16) as kv:
        cache.save(hashes, blocks).result()
        assert cache.stats().raw_chunks == 0
        request = kv.open(70)
        request.fill(cache, hashes)
        assert same(read_all(kv, request), pages[:, blocks[:4]].flatten(1, 2))


def test_pages_that_are_still_resident_are_read_in_place_until_they_are_needed(device):
    with small(device, resident_pages=12, **BF16) as kv, cache_of(kv.host) as cache:
        with kv.open(40) as first:
            prefill(kv, first, rows := random_rows(kv, 34))
            saving = first.save(cache, TOKENS)
            with pytest.raises(kvlift.UsageError, match="call `begin` first"):
                kv.append(0, rows[0])
        saving.result()
        second, third = kv.open(40), kv.open(40)
        for request in (second, third):
            assert request.fill(cache, TOKENS).result() == 32
            assert same(read_all(kv, request), rows[:, :32])
        assert (kv.stats().misses, kv.stats().resident_bytes) == (0, rows[:, :32].nbytes)

        with kv.open(48) as other:
            prefill(kv, other, random_rows(kv, 48, seed=1))
        for request in (second, third):
            assert same(read_all(kv, request), rows[:, :32])
        assert kv.stats().misses > 0
        with kv.open(40) as late:
            late.fill(cache, TOKENS)
            assert same(read_all(kv, late), rows[:, :32])


def test_another_models_resident_pages_are_not_taken_for_the_same_tokens(device):
    with (
        small(device, resident_pages=12, **BF16) as kv,
        cache_of(kv.host) as cache,
        cache_of(kv.host, "adapted") as adapted,
    ):
        for seed, target in enumerate((cache, adapted)):
            with kv.open(16) as request:
                prefill(kv, request, random_rows(kv, 16, seed))
                request.save(target, TOKENS).result()
        for seed, target in enumerate((cache, adapted)):
            with kv.open(16) as request:
                request.fill(target, TOKENS)
                assert same(read_all(kv, request), random_rows(kv, 16, seed))


def test_host_pages_are_not_given_out_while_a_closed_requests_save_reads_them(monkeypatch):
    with small("cpu", host_pages=25, **BF16) as kv, cache_of(kv.host) as cache:
        mover, go = cache._worker._mover, threading.Event()
        stage = mover.stage
        monkeypatch.setattr(mover, "stage", lambda *arguments, **more: go.wait() and stage(*arguments, **more))
        with kv.open(100) as request:
            prefill(kv, request, rows := random_rows(kv, 96))
            saving = request.save(cache, TOKENS)
        threading.Timer(0.2, go.set).start()
        with kv.open(100) as request:
            prefill(kv, request, random_rows(kv, 96, seed=1))
        saving.result()
        with kv.open(100) as request:
            request.fill(cache, TOKENS)
            assert same(read_all(kv, request), rows)


def serve(kv, cache, collective):
    """What each rank does. Returns what it read, and what it wrote to the host."""
    rows, read = random_rows(kv, 96), []
    with kv.open(100) as request:
        prefill(kv, request, rows)
        read.append(read_all(kv, request))
        request.save(cache, TOKENS).result()
        collective()
    with kv.open(100) as request:
        assert request.fill(cache, TOKENS[:70]).result() == 64
        read.append(read_all(kv, request))
        collective()
    assert kv.stats().misses > 200
    return same(read[0], rows), same(read[1], rows[:, :64]), kv.stats().mirrored_bytes, cache.stats().loaded_tokens


def second_rank(device, pool, store, barrier, results):
    with small(device, pool=pool, **BF16) as kv, cache_of(kv.host, store=store) as cache:
        barrier.wait()
        results.put(serve(kv, cache, barrier.wait))


def test_two_processes_read_one_pool_that_the_first_writes(device):
    context = multiprocessing.get_context("spawn")
    barrier, results = context.Barrier(2, timeout=120), context.Queue()
    with small(device, **BF16) as kv, cache_of(kv.host) as cache:
        rank = context.Process(target=second_rank, args=(device, kv.pool, cache.store, barrier, results), daemon=True)
        rank.start()
        barrier.wait()
        # Behind the reader, which must not spill what the host doesn't have yet.
        threading.Event().wait(0.2)
        assert serve(kv, cache, barrier.wait) == (True, True, 2 * 96 * 256, 64)
        assert results.get(timeout=60) == (True, True, 0, 0)
        rank.join()


def test_a_reader_that_lags_gets_the_result_of_each_fill():
    with (
        small("cpu", **BF16) as writer,
        small("cpu", pool=writer.pool, **BF16) as reader,
        cache_of(writer.host) as cache,
    ):
        for kv in (writer, reader):
            with kv.open(100) as request:
                prefill(kv, request, random_rows(kv, 64))
                request.save(cache, TOKENS).result()
            for tokens in (64, 32, 0):
                with kv.open(100) as request:
                    assert request.fill(cache, TOKENS[:tokens]).result() == tokens


def test_a_reader_gives_up_on_a_writer_that_has_stopped(monkeypatch):
    monkeypatch.setattr(host, "WRITER_SECONDS", 0.05)
    with small("cpu") as writer, small("cpu", pool=writer.pool) as kv:
        with pytest.raises(kvlift.KVLiftError, match="has not kept up"):
            prefill(kv, request := kv.open(100), random_rows(kv, 100))
        assert request.length == 12
        with pytest.raises(kvlift.UsageError, match="call `begin` first"):
            kv.append(0, random_rows(kv, 12)[0])


def test_a_pool_of_another_shape_or_that_has_gone_is_refused():
    with small("cpu") as writer:
        pool = writer.pool
        with pytest.raises(kvlift.ConfigError, match="made with other arguments"):
            small("cpu", resident_pages=9, pool=pool)
    with small("cpu"), pytest.raises(kvlift.ConfigError, match="can't open the pool"):
        small("cpu", pool=pool)
