"""What `clear` has erased stays away, although an owner that restarts lists all that its SSD ever held."""

import shutil
import threading
import time

import pytest

from kvlift.core.tenants import tenant_of
from kvlift.tiers.cluster.process import MooncakeProcess
from kvlift.tiers.cluster.tier import CHECK_SECONDS
from tests.real_mooncake.hosts import BLOCKS, CHUNKS, TOKENS, kvlift, publish
from tests.real_mooncake.servers import MIB
from tests.real_mooncake.test_offload import RAM, SALTS, overfill
from tests.support.buckets import host_with
from tests.support.commands import report
from tests.support.waiting import eventually


def marks(cluster):
    return [name for name in cluster.page("get_all_keys") if name.startswith("kvlift-cleared/")]


def objects_of(cluster, salt):
    return [name for name in cluster.page("get_all_keys") if f"-t{tenant_of(salt).hex()}" in name]


def test_an_owners_restart_brings_back_only_what_was_not_cleared(cluster, host, pool, tmp_path):
    owner = cluster.owner(RAM, 8 * MIB)
    overfill(host(model="kept"), SALTS[:1])
    overfill(saver := host(), SALTS[:8])
    assert kvlift("clear", "--store", saver.store, "--model", "test", "--json")["cluster_chunks"] == 8 * CHUNKS
    # So that only the notes on its own disk tell the next host.
    for cache in host.started:
        cache.close()
    owner.kill()
    cluster.wait_for("master_total_capacity_bytes", lambda size: not size)
    time.sleep(1)
    owner.start()
    cluster.wait_for("master_key_count", lambda count: count >= 3 * CHUNKS)
    assert not marks(cluster)
    assert host().lookup(TOKENS, SALTS[0]) == 0

    # And that one tells the pool, which tells a host that knows nothing.
    eventually(lambda: marks(cluster))
    shutil.rmtree(tmp_path / "state")
    newcomer = host()
    assert newcomer.lookup(TOKENS, SALTS[0]) == 0
    pool.assert_restores(host(model="kept"), TOKENS, pool[BLOCKS], SALTS[0], tier="cluster")
    publish(newcomer, SALTS[0])
    pool.assert_restores(host(), TOKENS, pool[BLOCKS], SALTS[0], tier="cluster")


def test_a_cleared_tenant_stays_away_after_an_owners_restart_and_the_others_come_back(cluster, host, pool, tmp_path):
    owner = cluster.owner(RAM, 8 * MIB)
    overfill(saver := host(), SALTS[:8])
    for scope in (["--salt", SALTS[0]], ["--salt", SALTS[1], "--model", "test"]):
        assert report("clear", "--store", saver.store, "--yes", *scope)["cluster_chunks"] == CHUNKS
    saver.close()
    owner.kill()
    cluster.wait_for("master_total_capacity_bytes", lambda size: not size)
    time.sleep(1)
    owner.start()
    for salt in SALTS[:3]:
        eventually(lambda: len(objects_of(cluster, salt)) == CHUNKS)  # noqa: B023
    assert not marks(cluster)

    # The first host has the notes of the clears, and tells the pool, which tells a host that knows nothing.
    first = host()
    assert [first.lookup(TOKENS, salt) for salt in SALTS[:2]] == [0, 0]
    eventually(lambda: len(marks(cluster)) == 5)
    shutil.rmtree(tmp_path / "state")
    newcomer = host()
    assert [newcomer.lookup(TOKENS, salt) for salt in SALTS[:2]] == [0, 0]
    pool.assert_restores(newcomer, TOKENS, pool[BLOCKS], SALTS[2], tier="cluster")
    overfill(newcomer, SALTS[:1])
    pool.assert_restores(first, TOKENS, pool[BLOCKS], SALTS[0], tier="cluster")

    report("clear", "--store", newcomer.store)
    assert not objects_of(cluster, SALTS[0])


def test_hosts_follow_each_others_clears_however_many(cluster, host, pool):
    cluster.owner(64 * MIB)
    clearer, bystander = host(), host()
    for _ in range(6):
        kvlift("clear", "--store", clearer.store)
    for name in marks(cluster):
        if name[-1] not in "46":
            cluster.remove(name)
    time.sleep(2 * CHECK_SECONDS)
    publish(bystander)
    pool.assert_restores(clearer, TOKENS, pool[BLOCKS], tier="cluster")
    assert sum(name.endswith(".6") for name in cluster.page("get_all_keys")) == CHUNKS


def test_a_clear_fails_while_no_owner_can_take_note_of_it(cluster, host):
    with pytest.raises(AssertionError, match="maybe not the cluster"):
        kvlift("clear", "--store", host().store)


def test_a_put_under_way_does_not_outlast_a_clear(cluster, pool, monkeypatch):
    cluster.owner(64 * MIB)
    submit = MooncakeProcess.submit
    has_begun = threading.Event()

    def slow_puts(process, verb, *arguments):
        if verb == "put":
            has_begun.set()
            time.sleep(3)
        return submit(process, verb, *arguments)

    monkeypatch.setattr(MooncakeProcess, "submit", slow_puts)
    with host_with(pool, **cluster.settings()) as cache:
        cache.save(TOKENS, BLOCKS, "acme").result()
        assert has_begun.wait(30)
        report("clear", "--store", cache.store, "--salt", "acme", "--yes")
        assert cache.stats().cluster_written_bytes
        assert not objects_of(cluster, "acme")
    cache.server._tiering.executors[0].tier._membership.client.kill()
