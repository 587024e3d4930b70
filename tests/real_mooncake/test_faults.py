"""Whatever dies or freezes, a load gives exact bytes or a miss in time, and hits resume without a restart."""

import signal
import time
from contextlib import contextmanager

import pytest

from kvlift.tiers.cluster.process import SILENCE_SECONDS
from tests.real_mooncake.hosts import BLOCKS, TOKENS, mooncake_children, publish
from tests.real_mooncake.servers import CLIENT_TTL, MIB
from tests.support.waiting import eventually

DEADLINE = SILENCE_SECONDS + 3


@contextmanager
def within(seconds):
    started = time.monotonic()
    yield
    assert time.monotonic() - started < seconds


def assert_exact_or_miss(pool, cache, salt):
    pool.tensor[:, :, 128:192] = 0
    blocks = cache.load(TOKENS, range(128, 192), salt).result().tokens // 16
    assert pool[range(128, 128 + blocks)].equal(pool[range(blocks)])
    assert not pool[range(128 + blocks, 192)].any()
    return blocks


def assert_hits_resume(pool, saver, loader):
    publish(saver, "after")
    eventually(lambda: saver.save(TOKENS, BLOCKS, "after").result() and loader.lookup(TOKENS, "after") == 1024, 90)
    pool.assert_restores(loader, TOKENS, pool[BLOCKS], "after", tier="cluster")


@pytest.mark.parametrize("fault", ["killed", "frozen"])
@pytest.mark.parametrize("victim", ["master", "owner"])
def test_a_server_fails_between_lookup_and_load(cluster, host, pool, victim, fault):
    owner = cluster.owner(64 * MIB)
    server = cluster.master if victim == "master" else owner
    # Its RAM is too small for a lookup to fetch more than the head.
    saver, loader = host(), host("4MB")
    publish(saver)
    publish(saver, "untouched")
    loader.save(TOKENS[:128], BLOCKS, "local").result()
    assert loader.lookup(TOKENS) == 1024
    server.kill() if fault == "killed" else server.process.send_signal(signal.SIGSTOP)

    with within(DEADLINE):
        assert assert_exact_or_miss(pool, loader, None) < 64
    assert loader.stats().cluster_errors
    with within(DEADLINE):
        assert assert_exact_or_miss(pool, loader, "untouched") == 0
    with within(2):
        for _ in range(20):
            assert loader.lookup(TOKENS, "untouched") == 0
    pool.assert_restores(loader, TOKENS[:128], pool[range(8)], "local")

    if fault == "frozen":
        server.process.send_signal(signal.SIGCONT)
    else:
        time.sleep(CLIENT_TTL + 1 if victim == "owner" else 0)
        server.start()
    # What a thawed owner still sends must not land in pages that hold something else by now.
    loader.save(TOKENS[:512], BLOCKS, "late").result()
    assert_hits_resume(pool, saver, loader)
    assert_exact_or_miss(pool, loader, "late")
    assert loader.stats().reconnects == 0


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP], ids=lambda own: own.name)
def test_the_clients_own_failure_spares_the_store_and_the_segment(cluster, host, pool, fault):
    embedded = host("4MB", cluster_segment_size="64MB")
    publish(saver := host())
    mooncake_children(embedded)[0].send_signal(fault)
    with within(DEADLINE):
        assert_exact_or_miss(pool, embedded, None)
    assert_hits_resume(pool, saver, embedded)
    assert (embedded.stats().cluster_restarts, embedded.stats().reconnects) == (1, 0)
    pool.assert_restores(host(), TOKENS, pool[BLOCKS], tier="cluster")


# The master must not give the owner up, which would also forget the unfinished puts.
@pytest.mark.parametrize("cluster", [["--client_ttl=60", "--put_start_discard_timeout_sec=15"]], indirect=True)
def test_a_save_that_a_frozen_owner_cut_short_arrives_in_the_end(cluster, host, pool):
    owner = cluster.owner(64 * MIB)
    saver, loader = host(), host()
    owner.process.send_signal(signal.SIGSTOP)
    publish(saver)
    owner.process.send_signal(signal.SIGCONT)
    assert saver.stats().cluster_written_bytes == 0
    eventually(lambda: loader.lookup(TOKENS) == 1024, 60)
    pool.assert_restores(loader, TOKENS, pool[BLOCKS], tier="cluster")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda own: own.name)
def test_a_segment_that_failed_is_given_again(cluster, host, pool, fault):
    embedded, loader = host(cluster_segment_size="64MB"), host()
    mooncake_children(embedded)[1].send_signal(fault)
    eventually(lambda: embedded.stats().cluster_restarts == 1, 40)
    cluster.wait_for("master_total_capacity_bytes", lambda size: not size)
    cluster.wait_for("master_total_capacity_bytes", bool)
    assert_hits_resume(pool, embedded, loader)


def test_a_host_starts_before_its_master_and_then_shares_what_it_has(cluster, host, pool, caplog):
    cluster.master.kill()
    with within(20):
        saver = host(cluster_segment_size="64MB")
    assert "can't be used for now" in caplog.text
    with within(DEADLINE * 2):
        publish(saver)
    pool.assert_restores(saver, TOKENS, pool[BLOCKS])
    assert saver.stats().cluster_up == 0
    cluster.master.start()
    loader = host()
    eventually(lambda: loader.lookup(TOKENS) == 1024, 60)
    pool.assert_restores(loader, TOKENS, pool[BLOCKS], tier="cluster")
