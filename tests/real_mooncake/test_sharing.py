"""Hosts that share a pool, in each topology."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from functools import partial
from hashlib import sha256
from pathlib import Path

import pytest

from kvlift import ConfigError
from kvlift.client import BlockingClient, StoreDown
from kvlift.tiers.cluster.known_chunks import STALE_SECONDS
from kvlift.tiers.cluster.options import RDMA_DEVICES
from tests.real_mooncake.hosts import BLOCKS, CHUNK_BYTES, CHUNKS, TOKENS, kvlift, mooncake_children, publish
from tests.real_mooncake.servers import MIB, Cluster, assert_isolated
from tests.support import ROOT
from tests.support.engines import free_port
from tests.support.kv import keys_of, store_process
from tests.support.waiting import eventually


@pytest.mark.parametrize("packing", ["off", "on"])
@pytest.mark.parametrize("mode", ["embedded", "standalone-store"])
def test_one_host_restores_what_another_saved(cluster, host, pool, capfd, mode, packing):
    settings = {"cluster_segment_size": "32MB"} if mode == "embedded" else {}
    if not settings:
        cluster.owner(64 * MIB)
    saver, loader = host(packing=packing, **settings), host(**settings)
    assert cluster.metric("master_total_capacity_bytes") == 64 * MIB
    assert capfd.readouterr().err.count(f"Mooncake at '{cluster.address}', {mode}") == 2
    assert loader.lookup(TOKENS) == 0
    publish(saver)

    assert loader.lookup([*TOKENS[:700], *[0] * 300]) == 640
    assert loader.lookup(TOKENS, salt="another") == host(model="another", **settings).lookup(TOKENS) == 0
    pool.assert_restores(loader, TOKENS, pool[BLOCKS], tier="cluster")
    pool.assert_restores(loader, TOKENS, pool[BLOCKS], tier="host")
    sent, got = saver.stats(), loader.stats()
    assert sent.cluster_written_bytes == got.cluster_memory_bytes == got.cluster_read_bytes == sent.stored_bytes
    assert (sent.stored_bytes < 0.75 * sent.kv_bytes) == (packing == "on")
    assert (got.cluster_memory_chunks, got.kv_bytes, got.cluster_up) == (CHUNKS, sent.kv_bytes, 1)
    assert got.cluster_written_bytes == got.cluster_failed_chunks == got.cluster_errors == 0


def test_objects_have_their_documented_names(cluster, host, pool):
    cluster.owner(64 * MIB)
    publish(saver := host(cluster_deployment="prod"))
    keys = keys_of(saver, TOKENS, None)[:CHUNKS]
    tenant = sha256(b"tenant").hexdigest()[:32]
    assert {*cluster.page("get_all_keys")} == {f"kvlift/c3469e1c4627ee00/{key.hex()}-t{tenant}" for key in keys}


def test_only_mooncakes_own_processes_listen_on_the_network(cluster, host):
    """Case 37."""
    publish(cache := host(cluster_segment_size="32MB"))
    assert not store_process(cache).net_connections("inet")
    assert any(link.status == "LISTEN" for own in mooncake_children(cache) for link in own.net_connections("inet"))


def test_a_prefix_larger_than_either_hosts_ram(cluster, host, pool):
    cluster.owner(64 * MIB)
    publish(host("2MB"))
    pool.assert_restores(host("1MB"), TOKENS, pool[BLOCKS], tier="cluster")


def test_a_load_asks_the_pool_for_the_tail_that_its_head_has_pushed_out_of_ram(cluster, host, pool):
    cluster.owner(64 * MIB)
    publish(host())
    pool.assert_restores(loader := host("1MB"), TOKENS, pool[BLOCKS], tier="cluster")
    # The store forgets that the pool has the tail, and a lookup doesn't ask about what is in RAM.
    time.sleep(STALE_SECONDS + 1)
    assert loader.lookup(TOKENS) == len(TOKENS)
    loaded = loader.load(TOKENS, range(128, 192)).result()
    assert loaded.tokens == len(TOKENS)
    assert loaded.by_tier["cluster"] >= len(TOKENS) * 3 // 4
    assert pool[range(128, 192)].equal(pool[BLOCKS])


def test_each_chunk_comes_from_the_nearest_tier(cluster, host, pool, tmp_path):
    cluster.owner(64 * MIB)
    publish(host())
    with pool.cache(disk_path=tmp_path / "disk") as offline:
        offline.save(TOKENS[:512], BLOCKS).result()
    cache = host(disk_path=tmp_path / "disk")
    cache.load(TOKENS[:128], range(64, 72)).result()
    assert cache.load(TOKENS, range(128, 192)).result().by_tier == {"host": 128, "disk": 384, "cluster": 512}
    assert pool[range(128, 192)].equal(pool[BLOCKS])
    cache.flush()
    assert cache.stats().disk_chunks == CHUNKS


@pytest.mark.parametrize("setting", [{"cluster_writes": False}, {"max_age": "1h"}])
def test_a_host_that_only_reads(cluster, host, pool, setting):
    cluster.owner(64 * MIB)
    publish(reader := host(**setting), "its own")
    publish(host())
    pool.assert_restores(reader, TOKENS, pool[BLOCKS], tier="cluster")
    assert cluster.metric("master_key_count") == CHUNKS


@pytest.mark.parametrize("whose", ["an owner's", "its own"])
def test_saves_go_to_the_preferred_segment(cluster, host, pool, whose):
    other = cluster.owner(64 * MIB)
    if whose == "its own":
        name = f"127.0.0.1:{free_port()}"
        saver = host(cluster_segment_size="32MB", cluster_hostname=name, cluster_preferred_segment=name)
    else:
        saver = host(cluster_preferred_segment=cluster.owner(64 * MIB).segment)
    publish(saver)
    other.kill()
    pool.assert_restores(host(), TOKENS, pool[BLOCKS], tier="cluster")


def test_tenants_are_apart(tmp_path, pool):
    quotas = tmp_path / "tenants.yaml"
    tenants = [{"name": name, "quota": "32MB"} for name in ("default", "red", "blue")]
    quotas.write_text(json.dumps({"version": 1, "tenants": tenants}))
    with closing(Cluster(tmp_path, "--enable_multi_tenants=true", f"--tenant_quota_connector_uri={quotas}")) as cluster:
        cluster.owner(128 * MIB)
        with pool.cache(**cluster.settings(cluster_tenant="red")) as saver:
            publish(saver)
        for tenant, hit in (("red", BLOCKS), ("blue", ())):
            with pool.cache(**cluster.settings(cluster_tenant=tenant)) as cache:
                pool.assert_restores(cache, TOKENS, pool[hit], tier="cluster")


def test_tenants_are_apart_on_any_master(cluster, host, pool):
    cluster.owner(64 * MIB)
    publish(host(cluster_tenant="red"))
    blue = host(cluster_tenant="blue")
    assert blue.lookup(TOKENS) == 0
    kvlift("clear", "--store", blue.store)
    pool.assert_restores(host(cluster_tenant="red"), TOKENS, pool[BLOCKS], tier="cluster")


def test_a_host_loads_anothers_packed_copy_of_what_it_saved_raw(cluster, host, pool):
    cluster.owner(64 * MIB)
    publish(host(packing="on"))
    publish(raw := host("5MB"))
    publish(raw, "to evict it")
    expected = pool[BLOCKS]
    assert raw.load(TOKENS, range(128, 192)).result().by_tier["cluster"] > 512
    assert pool[range(128, 192)].equal(expected)
    assert raw.stats().cluster_failed_chunks == 0


def test_a_clear_that_fails_says_so_and_is_not_carried_out_later(cluster, host, pool):
    cluster.owner(64 * MIB)
    cache, saver = host(), host()
    cluster.master.kill()
    with pytest.raises(AssertionError, match="maybe not the cluster"):
        kvlift("clear", "--store", cache.store)
    cluster.master.start()
    publish(saver)
    eventually(lambda: cache.lookup(TOKENS) == 1024, 60)
    pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="cluster")


def test_clear_takes_only_its_own_deployment_and_model(cluster, host, pool):
    cluster.owner(64 * MIB)
    # A name that would match every other, were it taken for a pattern.
    ours = {"cluster_deployment": ".*"}
    for saver in (host(**ours), host(model="another", **ours), host()):
        publish(saver)
    idle = host(**ours)
    assert idle.lookup(TOKENS[:64]) == 64
    cleared = kvlift("clear", "--store", idle.store, "--model", "test", "--json")
    assert cleared["cluster_chunks"] == CHUNKS
    assert idle.lookup(TOKENS) == 0
    pool.assert_restores(host(model="another", **ours), TOKENS, pool[BLOCKS], tier="cluster")

    assert f"and {CHUNKS} in the cluster" in kvlift("clear", "--store", idle.store)
    assert host(model="another", **ours).lookup(TOKENS) == 0
    pool.assert_restores(host(), TOKENS, pool[BLOCKS], tier="cluster")
    publish(idle)
    pool.assert_restores(host(**ours), TOKENS, pool[BLOCKS], tier="cluster")


def test_the_file_of_vllms_users_is_enough_once_kvlift_is_told_to_use_it(cluster, pool, tmp_path, monkeypatch, capfd):
    file = {"master_server_address": cluster.address, "global_segment_size": "32MB", "protocol": "tcp"}
    (path := tmp_path / "mooncake.json").write_text(json.dumps(file))
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path))
    monkeypatch.setenv("VLLM_MOONCAKE_STORE_TIER_LOG", "1")
    with pool.cache() as unasked:
        assert not store_process(unasked).children()
    monkeypatch.setenv("KVLIFT_CONFIG", str(path))
    with pool.cache() as saver, pool.cache() as loader:
        publish(saver)
        pool.assert_restores(loader, TOKENS, pool[BLOCKS], tier="cluster")
        shown = kvlift("stats", "--store", loader.store)
        assert f"cluster chunks: memory {CHUNKS} (4.06 MiB), disk 0 (0 B), unknown 0 (0 B), failed 0 (0 B)" in shown
        (seen,) = kvlift("top", "--store", loader.store, "--json")["stores"]
        assert seen["total"]["tiers"]["cluster"]["read"]["bytes"] == CHUNKS * CHUNK_BYTES
        assert re.search(r"cluster reads closed.*\ncluster +- +- ", kvlift("top", "--store", loader.store), re.DOTALL)
    logged = re.findall(r"cluster chunks for a load: memory \d+ \((\d+) B\), disk 0", capfd.readouterr().err)
    assert sum(map(int, logged)) == CHUNKS * CHUNK_BYTES


@pytest.mark.skipif(any(RDMA_DEVICES.glob("*")), reason="this host has RDMA")
def test_a_host_without_rdma_is_told_so(host):
    with pytest.raises(ConfigError, match="cluster_protocol is rdma, but this host has no RDMA device"):
        host(cluster_protocol="rdma", cluster_device="mlx5_0")


def test_the_manuals_commands(pool, tmp_path_factory):
    assert_isolated()
    page, folder = (ROOT / "docs/cluster.md").read_text(), tmp_path_factory.mktemp("m")
    master, owner, serve = re.findall(r"```sh\n(# On .*?)```", page, re.DOTALL)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "MASTER": "127.0.0.1", "ME": "127.0.0.1", "SSD": str(folder)}
    with ExitStack() as stack:

        def start(script, ready, **more):
            process = subprocess.Popen(["sh", "-c", script], env=variables | more, start_new_session=True)
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
            eventually(ready, 60)

        start(master, lambda: _listens(50051))
        start(owner, lambda: _listens(50052))
        for name in "ab":
            start(serve, partial(_answers, folder / name), SOCKET=str(folder / name))
        with pool.cache(store=folder / "a") as saver, pool.cache(store=folder / "b") as loader:
            publish(saver)
            pool.assert_restores(loader, TOKENS, pool[BLOCKS], tier="cluster")


def _answers(store):
    """A store tries its socket once before it opens its tiers, so the file alone says nothing."""
    try:
        BlockingClient.connect(store).close()
    except StoreDown:
        return False
    return True


def _listens(port):
    return f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()
