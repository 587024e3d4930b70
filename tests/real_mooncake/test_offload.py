"""Chunks that the pool has moved to an owner's SSD."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_mooncake.hosts import BLOCKS, CHUNK_BYTES, CHUNKS, TOKENS, publish
from tests.real_mooncake.servers import MIB, offload_variables
from tests.support.kv import Pool, keys_of
from tests.support.waiting import eventually

RAM, STAGING = 16 * MIB, 2 * MIB
SALTS = [*map(str, range(16))]


def overfill(saver, salts=SALTS):
    """The pool refuses saves while it makes room, so each prefix is flushed until it is all there."""
    for number, salt in enumerate(salts, 1):
        publish(saver, salt)
        eventually(lambda: saver.flush() or saver.stats().cluster_written_bytes >= number * CHUNKS * CHUNK_BYTES, 60)  # noqa: B023


def test_several_readers_restore_four_times_the_pools_ram_through_a_small_buffer(cluster, host):
    assert STAGING < CHUNKS * CHUNK_BYTES and len(SALTS) * CHUNKS * CHUNK_BYTES >= 4 * RAM  # noqa: PT018
    cluster.owner(RAM, STAGING)
    overfill(host(cluster_offload=True))
    held = cluster.metric("master_key_count")

    def read(settings):
        own = Pool(blocks=256, layers=4, heads=4)
        with own.cache(host_size="16MB", **cluster.settings(cluster_offload=True, **settings)) as cache:
            for salt in SALTS:
                own.assert_restores(cache, TOKENS, own[BLOCKS], salt, tier="cluster")
            return cache.stats()

    # The last one believes in the default of 1,280 MiB, and has only the owner's refusals to go by.
    with ThreadPoolExecutor() as threads:
        readers = [*threads.map(read, [{"cluster_staging_size": STAGING}] * 3 + [{}])]
    assert held == len(SALTS) * CHUNKS
    for stats in readers:
        assert stats.cluster_failed_chunks == stats.cluster_errors == stats.cluster_unknown_chunks == 0
        assert stats.cluster_disk_chunks + stats.cluster_memory_chunks == held
        assert stats.cluster_disk_bytes == stats.cluster_disk_chunks * CHUNK_BYTES >= held * CHUNK_BYTES - RAM


def test_a_lone_host_never_overflows_the_buffer(cluster, host, pool, tmp_path):
    cluster.owner(RAM, STAGING)
    overfill(host(), SALTS[:8])
    # Too long for one lookup to learn all its sizes.
    tokens, saver = range(5, 5 + 3072), host(chunk_tokens=32)
    saver.save(tokens, range(192)).result()
    eventually(lambda: saver.flush() or cluster.metric("master_key_count") == 8 * CHUNKS + 96, 60)
    overfill(host(), SALTS[8:])

    def refusals():
        return (tmp_path / "mooncake_client.log").read_text().count("Failed to allocate")

    expected, reader = pool[range(192)], host(chunk_tokens=32, cluster_staging_size=STAGING)
    pool.tensor[:] = 0
    assert reader.load(tokens, range(192)).result().by_tier == {"cluster": 3072}
    assert pool[range(192)].equal(expected)
    assert (reader.stats().cluster_disk_chunks, refusals()) == (96, 0)
    assert host(chunk_tokens=32).load(tokens, range(192)).result().tokens == 3072
    assert refusals()


@pytest.mark.parametrize("told", [True, False], ids=["by the setting", "by the owner"])
def test_a_chunk_that_can_never_fit_is_a_reported_miss(cluster, host, pool, capfd, told):
    cluster.owner(RAM, staging=MIB)
    big = {"chunk_tokens": 256}
    saver = host(**big)
    for number, salt in enumerate(SALTS[:8], 1):
        publish(saver, salt)
        eventually(lambda: saver.flush() or cluster.metric("master_key_count") == 4 * number, 60)  # noqa: B023
    reader = host(**big, **{"cluster_staging_size": MIB} if told else {})
    assert reader.lookup(TOKENS[:256], SALTS[1]) == 256
    started = time.monotonic()
    pool.assert_restores(reader, TOKENS, pool[()], SALTS[0])
    assert time.monotonic() - started < 12
    assert reader.stats().cluster_failed_chunks
    assert reader.lookup(TOKENS, SALTS[0]) == 0
    assert cluster.metric("master_key_count") == 32
    assert "lower chunk_tokens" in capfd.readouterr().err


@pytest.mark.parametrize("damage", ["a flipped byte", "a truncated file"])
def test_damage_on_the_owners_disk_is_a_miss_and_is_repaired(cluster, host, pool, damage):
    owner = cluster.owner(RAM, 8 * MIB)
    overfill(host(), SALTS[:8])
    reader = host()
    key = keys_of(reader, TOKENS, SALTS[0])[:CHUNKS][5]
    (file,) = [own for own in owner.ssd.rglob("*.bucket") if key in own.read_bytes()]
    data = bytearray(file.read_bytes())
    data[100_000] ^= 1
    file.write_bytes(data if damage == "a flipped byte" else data[:100_000])

    pool.assert_restores(reader, TOKENS, pool[range(20)], SALTS[0], tier="cluster")
    assert reader.stats().cluster_damaged_chunks == 1
    assert reader.stats().cluster_disk_chunks >= 5
    publish(reader, SALTS[0])
    eventually(lambda: reader.flush() or reader.stats().cluster_written_bytes == CHUNK_BYTES, 60)
    pool.assert_restores(host(), TOKENS, pool[BLOCKS], SALTS[0], tier="cluster")


def test_an_embedded_host_offloads_to_its_own_ssd(cluster, host, pool, tmp_path, monkeypatch):
    for name, value in offload_variables("", 8 * MIB).items():
        if value:
            monkeypatch.setenv(name, str(value))
    overfill(host(cluster_segment_size=RAM, cluster_offload=True, cluster_offload_path=tmp_path / "own"), SALTS[:8])
    pool.assert_restores(reader := host(), TOKENS, pool[BLOCKS], SALTS[0], tier="cluster")
    assert reader.stats().cluster_disk_chunks
    assert any((tmp_path / "own").rglob("*.bucket"))
