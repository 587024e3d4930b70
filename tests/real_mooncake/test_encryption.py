"""Hosts that encrypt what they send to the pool, beside hosts that have another key or none."""

import pytest

from tests.real_mooncake.servers import MIB
from tests.support.commands import report
from tests.support.kv import MARK, keys_of, marked_pool
from tests.support.waiting import eventually

TOKENS, BLOCKS = range(512), range(32)
CHUNKS = 8


@pytest.fixture
def pool():
    return marked_pool()


@pytest.fixture
def key_files(tmp_path):
    paths = [tmp_path / "ours", tmp_path / "theirs"]
    for path, digit in zip(paths, "ab", strict=True):
        path.write_text(64 * digit)
    return paths


def save(cache, salt=None):
    assert cache.save(TOKENS, BLOCKS, salt).result().tokens == len(TOKENS)
    cache.flush()


def chunk_names(cluster):
    return [name for name in cluster.page("get_all_keys") if name.startswith("kvlift/")]


def test_each_key_has_objects_of_its_own_and_clear_takes_them_all(cluster, host, pool, key_files, capfd):
    cluster.owner(64 * MIB)
    ours, theirs = key_files
    saver = host(encryption_key_file=ours)
    save(saver, "a")
    pool.assert_restores(saver, TOKENS, pool[BLOCKS], "a", tier="host")
    encrypted_names = chunk_names(cluster)
    encrypted = cluster.read(encrypted_names[0])
    assert len(encrypted) == 17 * 4096
    assert MARK not in encrypted

    for stranger in (host(encryption_key_file=theirs), host()):
        assert stranger.lookup(TOKENS, "a") == 0
        save(stranger, "a")
    assert len(chunk_names(cluster)) == 3 * CHUNKS
    assert MARK in cluster.read(next(name for name in chunk_names(cluster) if "-k" not in name))
    pool.assert_restores(host(encryption_key_file=ours), TOKENS, pool[BLOCKS], "a", tier="cluster")
    log = capfd.readouterr().err
    assert log.count("encryption_key_file") == 2
    assert "this host has another key" in log
    assert "this host has no key" in log

    save(saver, "b")
    assert report("clear", "--store", stranger.store, "--salt", "a", "--yes")["cluster_chunks"] == 3 * CHUNKS
    saver.close()
    assert report("clear", "--store", stranger.store)["cluster_chunks"] == CHUNKS
    assert not [name for name in cluster.page("get_all_keys") if name.startswith(("kvlift/", "kvlift-key/"))]


def test_a_small_buffer_is_used_again_and_a_flipped_bit_is_a_damaged_chunk(cluster, host, pool, key_files):
    cluster.owner(64 * MIB)
    saver = host(host_size="1MB", encryption_key_file=key_files[0])
    for salt in "abcd":
        save(saver, salt)
    cluster.spoil(keys_of(saver, TOKENS, "d")[2])
    loader = host(encryption_key_file=key_files[0])
    for salt in "abc":
        pool.assert_restores(loader, TOKENS, pool[BLOCKS], salt, tier="cluster")
    pool.assert_restores(loader, TOKENS, pool[BLOCKS[:8]], "d", tier="cluster")
    assert loader.stats().cluster_damaged_chunks == 1
    eventually(lambda: len(chunk_names(cluster)) == 4 * CHUNKS - 1)
