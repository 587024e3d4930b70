"""Killed, frozen and failing parts cost misses, and leave nothing behind."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from kvlift import UsageError
from kvlift.client import connection as client
from kvlift.transfer.cpu import CpuMover
from kvlift.transfer.mover import DeviceError
from kvlift.worker.signals import deferred_signals
from tests.support import ROOT
from tests.support.kv import Pool, alive, keys_of, store_process
from tests.support.waiting import eventually

TOKENS = range(256)


def arenas(process, besides=()):
    """The inode of each of its mappings and descriptors of any arena. Other tests' stores may have left some."""
    proc = Path(f"/proc/{process.pid}")
    opened = [own.stat().st_ino for own in (proc / "fd").iterdir() if "kvlift-arena" in os.path.realpath(own)]
    mapped = {int(line.split()[4]) for line in (proc / "maps").read_text().splitlines() if "kvlift-arena" in line}
    return [inode for inode in [*opened, *mapped] if inode not in besides]


def start_client(body, *arguments):
    script = f"import os, sys, time\nfrom tests.support.kv import Pool\npool = Pool()\n{body}\nsys.stdin.read()"
    root = ROOT
    return subprocess.Popen([sys.executable, "-uc", script, *arguments], stdin=-1, stdout=-1, text=True, cwd=root)


def threads():
    """Earlier tests' stores may have left their tiers' threads here, which replace themselves."""
    tier_names = ("kvlift disk", "kvlift cluster", "kvlift object")
    return [thread for thread in threading.enumerate() if not thread.name.startswith(tier_names)]


def test_close_leaves_no_process_socket_memory_or_thread(pool):
    before = threads(), arenas(psutil.Process())
    with pool.cache() as cache:
        store = store_process(cache)
        cache.save(TOKENS, range(16)).result()
        pool.assert_restores(cache, TOKENS, pool[range(16)])
    assert not store.is_running()
    assert not cache.store.exists()
    assert (threads(), arenas(psutil.Process(), before[1])) == (before[0], [])


def test_a_forgotten_cache_closes_itself():
    cache = Pool().cache()
    store = store_process(cache)
    del cache
    gc.collect()
    eventually(lambda: not store.is_running())


def test_a_killed_client_takes_its_store_along_even_if_it_has_forked():
    body = "cache = pool.cache()\nif child := os.fork(): print(child, cache.store)"
    with start_client(body) as owner:
        child, path = owner.stdout.readline().split()
        (store,) = (found for found in psutil.Process(owner.pid).children() if found.pid != int(child))
        owner.kill()
        eventually(lambda: not alive(store))
        assert not Path(path).exists()
        assert arenas(psutil.Process(int(child))) == []


def test_a_cache_is_refused_in_a_forked_child(monkeypatch):
    with Pool().cache() as cache, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(UsageError, match="across a fork"):
            cache.lookup(TOKENS)


def test_another_process_hits_and_when_killed_leaves_no_lease_or_reservation():
    body = """
from kvlift.client import Lease
cache = pool.cache(store=sys.argv[1])
pool.assert_restores(cache, range(256), pool[range(16)])
cache.save(range(256), range(16), "guest").result()
Lease.commit = lambda holding, **_options: (print("stuck"), time.sleep(600))
cache.save(range(256), range(16), "torn")
"""
    pool = Pool()
    with pool.cache() as cache:
        cache.save(TOKENS, range(16)).result()
        with start_client(body, cache.store) as guest:
            assert guest.stdout.readline() == "stuck\n"
            during = cache.stats()
            guest.kill()
        eventually(lambda: cache.stats().leases == 0)
        assert (during.leases, during.stored_bytes) == (1, cache.stats().stored_bytes * 3 // 2)
        pool.assert_restores(cache, TOKENS, pool[range(16)], "guest")
        pool.assert_restores(cache, TOKENS, pool[[]], "torn")


@pytest.mark.parametrize("fault", ["kill", "suspend"])
@pytest.mark.parametrize("first_call", ["lookup", "load", "save"])
def test_a_lost_store_costs_misses_and_is_replaced(pool, monkeypatch, fault, first_call):
    monkeypatch.setattr(client, "DEADLINE_SECONDS", 1.0)
    monkeypatch.setattr("kvlift.client.launch.EXIT_SECONDS", 0.1)
    before = arenas(psutil.Process())
    with pool.cache() as cache:
        cache.save(TOKENS, range(16)).result()
        store = store_process(cache)
        getattr(store, fault)()
        if first_call == "lookup":
            assert cache.lookup(TOKENS) == 0
        elif first_call == "load":
            pool.assert_restores(cache, TOKENS, pool[[]])
        assert cache.save(TOKENS, range(16, 32)).result().tokens == 256
        pool.assert_restores(cache, TOKENS, pool[range(16, 32)])
        assert (cache.stats().errors, cache.stats().reconnects) == (1, 1)
        assert not store.is_running()
        assert len(arenas(psutil.Process(), before)) == 2


def test_a_load_under_way_outlives_the_store(monkeypatch):
    pool, go_on, load = Pool(), threading.Event(), CpuMover._load
    with pool.cache() as cache:
        cache.save(TOKENS, range(16)).result()
        monkeypatch.setattr(CpuMover, "_load", lambda *arguments: (go_on.wait(), load(*arguments)))
        loading = cache.load(TOKENS, range(16, 32))
        store_process(cache).kill()
        eventually(lambda: cache.lookup(TOKENS) == 0)
        go_on.set()
        assert loading.result().by_tier == {"host": 256}
        assert torch.equal(pool[range(16, 32)], pool[range(16)])


def test_a_guest_rejoins_when_the_owner_has_replaced_the_store():
    pool = Pool()
    with pool.cache() as owner, pool.cache(store=owner.store) as guest:
        store_process(owner).kill()
        eventually(lambda: owner.save(TOKENS, range(16)).result().tokens)
        eventually(lambda: guest.lookup(TOKENS))
        pool.assert_restores(guest, TOKENS, pool[range(16)])


def test_a_damaged_header_ends_the_hit_there_and_the_next_save_heals_it(pool):
    with pool.cache() as cache:
        cache.save(TOKENS, range(16)).result()
        arena = cache._worker._session._store.arena
        arena[bytes(arena).index(keys_of(cache, TOKENS, None)[:3][2])] ^= 1
        pool.assert_restores(cache, TOKENS, pool[range(8)])
        assert (cache.lookup(TOKENS), cache.stats().errors) == (128, 1)
        cache.save(TOKENS, range(16)).result()
        pool.assert_restores(cache, TOKENS, pool[range(16)])


@pytest.mark.parametrize("method", ["stage", "load", "_load"])
def test_a_failed_copy_costs_its_job_and_a_counter(monkeypatch, method):
    def fail(*_):
        raise DeviceError("injected")

    pool = Pool()
    with pool.cache() as cache:
        cache.save(TOKENS[:64], range(4)).result()
        with monkeypatch.context() as patch:
            patch.setattr(CpuMover, method, fail)
            assert (cache.save if method == "stage" else cache.load)(TOKENS, range(16, 32)).result().tokens == 0
        assert (cache.stats().errors, cache.stats().leases, cache.stats().chunks) == (1, 0, 1)
        cache.save(TOKENS, range(16)).result()
        pool.assert_restores(cache, TOKENS, pool[range(16)])


def test_ctrl_c_at_any_moment_loses_nothing_and_blocks_nothing():
    # A shell starts its background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pool, chance = Pool(), random.Random(0)
    with pool.cache(packing="on") as cache:
        cache.save(TOKENS, range(16)).result()
        for _ in range(150):
            timer = threading.Timer(chance.uniform(0.001, 0.01), os.kill, (os.getpid(), signal.SIGINT))
            with suppress(KeyboardInterrupt):
                with deferred_signals:  # `Thread.start` is itself not safe to interrupt.
                    timer.start()
                while True:
                    cache.lookup(TOKENS)
                    cache.load(TOKENS[:64], range(16, 20)).result()
                    cache.save(TOKENS, range(16)).result()
            timer.join()
        eventually(lambda: cache.stats().leases == 0)
        pool.assert_restores(cache, TOKENS, pool[range(16)])
        assert cache.stats().errors == 0


@pytest.mark.parametrize("call", ["flush", "close"])
def test_a_jobs_callback_may_flush_or_close(monkeypatch, call):
    go_on, stage, cache = threading.Event(), CpuMover.stage, Pool().cache()
    store = store_process(cache)
    monkeypatch.setattr(CpuMover, "stage", lambda *arguments: go_on.wait() and stage(*arguments))
    first, second = (cache.save(TOKENS, range(16), salt) for salt in "ab")
    first.add_done_callback(lambda _: getattr(cache, call)())
    go_on.set()
    assert second.result(20).tokens == 256
    cache.close()
    assert not store.is_running()


def test_the_deadline_holds_under_a_profilers_signals(monkeypatch):
    monkeypatch.setattr(client, "DEADLINE_SECONDS", 0.5)
    monkeypatch.setattr("kvlift.client.launch.EXIT_SECONDS", 0.1)
    main, stop, old = threading.get_ident(), threading.Event(), signal.signal(signal.SIGPROF, lambda *_: None)

    def sample():
        while not stop.wait(0.05):
            signal.pthread_kill(main, signal.SIGPROF)

    sampler = threading.Thread(target=sample)
    with Pool().cache() as cache:
        store_process(cache).suspend()
        sampler.start()
        try:
            assert (cache.lookup(TOKENS), cache.stats().errors) == (0, 1)
        finally:
            stop.set()
            sampler.join()
            signal.signal(signal.SIGPROF, old)
