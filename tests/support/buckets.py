"""The object tier's tests, which are run on a shared folder and on a real S3 server alike.

They need a fixture `bucket`, with the `url` of an empty bucket and methods to look at and spoil its objects.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import torch

from kvlift.client import BlockingClient
from kvlift.config import load_settings
from kvlift.core.tenants import tenant_of
from kvlift.store.config import StoreConfig
from kvlift.store.listener import StoreListener, listen
from kvlift.store.runtime import runtime_folder, socket_name
from kvlift.store.server import StoreServer
from kvlift.units import KIB, MIB
from tests.support.kv import MARK, Pool, keys_of, marked_pool
from tests.support.waiting import eventually

TOKENS = range(384)
BLOCKS = range(24)
CHUNK = 68 * KIB


@contextmanager
def store_on_thread(settings):
    """It starts sooner than a process. Yields the server and its socket."""
    config = StoreConfig.of(settings, settings.host_size)
    server = StoreServer(config, config.open_tiers())
    path = runtime_folder() / socket_name()
    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(server.serve, StoreListener(listen(path)))
        try:
            yield server, path
        finally:
            server.stop()
            serving.result()


@contextmanager
def running_store(host_size="8MB", **settings):
    with store_on_thread(load_settings({"host_size": host_size, **settings})) as (_, path):
        yield path


@contextmanager
def host_with(pool, model="test", host_size="8MB", **settings):
    """A cache with a store of its own, as on another machine."""
    settings = load_settings({"host_size": host_size, **settings})
    with store_on_thread(settings) as (server, path), pool.cache(model, store=path, packing=settings.packing) as cache:
        cache.server = server
        yield cache


@pytest.fixture
def host(bucket, pool):
    with ExitStack() as hosts:
        yield lambda pool=pool, **settings: hosts.enter_context(host_with(pool, object_url=bucket.url, **settings))


def publish(cache, tokens=TOKENS, salt=None):
    assert cache.save(tokens, range(len(tokens) // 16), salt).result().tokens == len(tokens)
    cache.flush()


def chunk_names(bucket):
    return [name for name in bucket.sizes() if "/chunks/" in name]


def stored_bytes(bucket):
    return sum(bucket.sizes().values())


def name_of(cache, chunk, tokens=TOKENS, salt=None):
    names = cache.server._tiering.shared_tiers[-1]._objects.names
    return "kvlift-1/" + names.name_of(keys_of(cache, tokens, salt)[chunk], tenant_of(salt))


def clear(cache, model=None, salts=None):
    with closing(BlockingClient.connect(cache.store)) as client:
        client.clear(model, tenants=salts and [tenant_of(salt) for salt in salts])
        client.flush()


def flip_a_bit(bucket, name):
    content = bytearray(bucket.read(name))
    content[len(content) // 2] ^= 1
    bucket.write(name, bytes(content))


SPOILERS = {
    "a flipped bit": flip_a_bit,
    "cut short": lambda bucket, name: bucket.write(name, bucket.read(name)[:-100]),
    "cut at a page": lambda bucket, name: bucket.write(name, bucket.read(name)[:-8192]),
    "another chunk's": lambda bucket, name: bucket.write(name, bucket.read(min(set(chunk_names(bucket)) - {name}))),
    "a hole": lambda bucket, name: bucket.delete(name),
}


@pytest.fixture
def pool():
    return Pool()


@pytest.fixture
def key_file(tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    return tmp_path / "key"


class TestObjectTier:
    def test_a_second_host_loads_what_the_first_saved(self, host, pool, bucket):
        publish(host())
        second = host()
        assert second.lookup(range(512)) == 384
        assert second.lookup(TOKENS, "another salt") == 0
        pool.assert_restores(second, TOKENS, pool[BLOCKS], tier="object")
        pool.assert_restores(second, TOKENS, pool[BLOCKS], tier="host")
        second.flush()
        stats = second.stats()
        assert (stats.object_read_bytes, stats.object_written_bytes, stats.object_errors) == (6 * CHUNK, 0, 0)

    def test_chunks_stay_packed_and_are_sent_once(self, host, pool, bucket):
        publish(host(packing="on"))
        assert 0.5 < stored_bytes(bucket) / (6 * CHUNK) < 0.8
        second = host()
        publish(second)
        assert second.stats().object_written_bytes == 0
        pool.assert_restores(host(), TOKENS, pool[BLOCKS], tier="object")

    def test_chunks_of_any_sizes_take_only_their_own_room(self, host, pool, bucket):
        """A lookup learns the sizes of the first and the last. Of those between, some are larger and some smaller."""
        pool.tensor[:, :, 4:8] = 1
        pool.tensor[:, :, 12:16].view(torch.int16).random_(generator=torch.Generator().manual_seed(0))
        publish(host(packing="on"))
        sizes = [size for name, size in bucket.sizes().items() if "/chunks/" in name]
        assert len(set(sizes)) >= 3
        second = host()
        pool.assert_restores(second, TOKENS, pool[BLOCKS], tier="object")
        stats = second.stats()
        assert (stats.stored_bytes, stats.object_read_bytes, stats.object_errors) == (sum(sizes), sum(sizes), 0)

    def test_a_prefix_larger_than_ram_streams_through_it(self, host):
        pool = Pool(blocks=256)
        publish(host(pool), range(2048))
        pool.assert_restores(host(pool, host_size="1MB"), range(2048), pool[range(128)], tier="object")

    @pytest.mark.parametrize("encrypted", [False, True])
    @pytest.mark.parametrize("spoiler", SPOILERS)
    def test_a_spoilt_object_shortens_the_hit_and_is_saved_again(
        self, host, pool, bucket, key_file, spoiler, encrypted
    ):
        settings = {"encryption_key_file": key_file if encrypted else None}
        first = host(**settings)
        publish(first)
        SPOILERS[spoiler](bucket, name_of(first, 3))
        second = host(**settings)
        pool.assert_restores(second, TOKENS, pool[range(12)], tier="object")
        assert second.lookup(TOKENS) == 192
        assert second.stats().object_damaged_chunks == (spoiler != "a hole")
        publish(second)
        assert second.stats().object_written_bytes == CHUNK
        pool.assert_restores(host(**settings), TOKENS, pool[BLOCKS], tier="object")

    def test_two_hosts_that_write_five_times_the_quota_end_near_it(self, host, pool, bucket):
        quota = 4 * MIB
        bucket.write("kvlift-1/chunks/0/0/a user's file", b"kept")
        hosts = [host(object_size=quota), host(object_size=quota)]
        prompts = [range(start, start + 384) for start in range(5 * quota // (6 * CHUNK) + 1)]

        def flood(cache, prompts):
            for prompt in prompts:
                cache.save(prompt, BLOCKS).result()
            cache.flush()

        with ThreadPoolExecutor(2) as threads:
            list(threads.map(flood, hosts, [prompts[::2], prompts[1::2]]))
        assert sum(cache.stats().object_written_bytes for cache in hosts) >= 5 * quota
        assert 0.75 * quota <= stored_bytes(bucket) <= 1.25 * quota
        assert bucket.read("kvlift-1/chunks/0/0/a user's file") == b"kept"

    def test_a_host_that_only_reads_evicts_nothing(self, host, bucket):
        pool = Pool(blocks=256)
        publish(host(pool), range(2048))
        reader = host(pool, object_size="1MB")
        pool.assert_restores(reader, range(2048), pool[range(128)], tier="object")
        reader.flush()
        assert len(chunk_names(bucket)) == 32

    def test_clear_takes_a_tenant_a_model_or_all_and_nothing_else(self, host, pool, bucket):
        bucket.write("a user's file", b"kept")
        first = host()
        publish(first, salt="acme")
        publish(first, salt="initech")
        publish(host(model="other"))
        operator = host(model="neither")
        clear(operator, salts=["acme"])
        assert len(chunk_names(bucket)) == 12
        pool.assert_restores(host(), TOKENS, pool[[]], "acme")
        pool.assert_restores(host(), TOKENS, pool[BLOCKS], "initech", "object")
        # Its store has never heard of that model.
        clear(operator, "other")
        assert len(chunk_names(bucket)) == 6
        assert host(model="other").lookup(TOKENS) == 0
        clear(operator)
        assert not chunk_names(bucket)
        assert operator.stats().object_erased_chunks == 18
        assert bucket.read("a user's file") == b"kept"

    def test_names_tell_neither_key_nor_tenant(self, host, bucket):
        cache = host()
        publish(cache, salt="acme")
        listing = " ".join(bucket.sizes())
        for secret in (tenant_of("acme"), *(key[16:] for key in keys_of(cache, TOKENS, "acme"))):
            assert secret[:6].hex() not in listing
        assert len({name.split("-")[-2] for name in chunk_names(bucket)}) == 1

    def test_with_a_key_no_kv_is_readable_and_a_wrong_key_destroys_nothing(self, host, bucket, key_file, caplog):
        pool = marked_pool()
        publish(host(pool, encryption_key_file=key_file))
        objects = {name: bucket.read(name) for name in chunk_names(bucket)}
        assert len(objects) == 6
        assert not any(MARK in content for content in objects.values())
        wrong_key = key_file.with_name("wrong")
        wrong_key.write_text("cd" * 32)
        for other_key in (wrong_key, None):
            caplog.clear()
            other = host(pool, encryption_key_file=other_key)
            pool.assert_restores(other, TOKENS, pool[[]])
            publish(other)
            assert sum("another encryption_key_file" in line for line in caplog.messages) == 1
        assert {name: bucket.read(name) for name in objects} == objects
        assert any(MARK in bucket.read(name) for name in chunk_names(bucket))
        pool.assert_restores(host(pool, encryption_key_file=key_file), TOKENS, pool[BLOCKS], tier="object")

    def test_max_age_holds_in_the_bucket_and_on_a_host_that_read_from_it(self, host, pool, bucket):
        max_age = bucket.shortest_max_age
        first = host(max_age=max_age)
        reader = host(max_age=max_age)
        publish(first)
        time.sleep(max_age / 4)
        pool.assert_restores(reader, TOKENS, pool[BLOCKS], tier="object")
        (key, *_) = keys_of(first, TOKENS)
        saved_at, read_as_saved_at = (cache.server._tiering.index.describe(key).saved_at for cache in (first, reader))
        assert read_as_saved_at <= saved_at + bucket.time_resolution
        eventually(lambda: not chunk_names(bucket) and not reader.stats().chunks)
        assert reader.stats().object_written_bytes == 0
        assert reader.lookup(TOKENS) == 0
