"""The object tier on a real S3 server: all that a folder does, and what only a service can do wrong."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count

import pytest
import torch

from kvlift import Cache, PagedKV
from kvlift.core.context import RequestContext
from kvlift.core.tenants import tenant_of
from kvlift.errors import ConfigError, KVLiftError
from kvlift.tiers import operation_queue
from kvlift.tiers.object_store import load_times
from kvlift.tiers.object_store.lookup import BucketLookup
from kvlift.tiers.object_store.s3 import S3Bucket
from tests.real_fleet.servers import KEY_ID, READER, SECRET, use_endpoint
from tests.support.buckets import (  # noqa: F401 - tests and fixtures
    BLOCKS,
    TOKENS,
    TestObjectTier,
    chunk_names,
    host,
    host_with,
    key_file,
    name_of,
    pool,
    publish,
)
from tests.support.commands import report
from tests.support.engines import free_port
from tests.support.kv import AXES, Pool, client_of, gaussian, keys_of
from tests.support.waiting import eventually

# ruff: noqa: F811 - the fixtures are imported


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(operation_queue, "OPEN_SECONDS", 0.3)


def assert_no_secrets(text):
    for secret in (KEY_ID, SECRET, READER, "127.0.0.1", "wrong-"):
        assert secret not in text


def test_a_lookup_of_128k_tokens_takes_four_round_trips(bucket, proxy, monkeypatch):
    kv = PagedKV(gaussian((1, 2, 8192, 16, 1, 8)), AXES)
    tokens = torch.arange(1 << 17)
    stored_tokens = 64 * 1234
    with Cache(kv, "m", host_size="32MB", object_url=bucket.url) as first:
        first.save(tokens[:stored_tokens], range(8192)).result()
    rounds = count()
    probe = BucketLookup._probe
    monkeypatch.setattr(BucketLookup, "_probe", lambda *arguments: (next(rounds), probe(*arguments))[1])
    monkeypatch.setattr("kvlift.tiers.object_store.lookup.SEARCH_SECONDS", 4)
    monkeypatch.setattr("kvlift.tiers.executor.LOOKUP_DEADLINE_SECONDS", 4)
    pool = Pool()
    pool.kv = kv
    with host_with(pool, "m", object_url=bucket.url) as second:
        second.flush()
        proxy.requests.clear()
        flags = client_of(second).lookup(keys_of(second, tokens), RequestContext(tenant=tenant_of(None)))
        assert flags == bytes([4]) * 1234 + bytes(2048 - 1234)
        assert next(rounds) == 4
        assert proxy.requests["HEAD"] == proxy.requests.total() <= 50
        proxy.requests.clear()
        assert second.lookup(tokens, "a miss") == 0
        assert proxy.requests == {"HEAD": 2}


@pytest.mark.parametrize(
    ("variables", "url", "fix"),
    [
        ({}, "s3://no-such-bucket/kv", "no such bucket: create it"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, None, "check AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ACCESS_KEY_ID": "wrong-key"}, None, "check AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": READER}, None, "grant s3:ListBucket"),
        ({"AWS_ACCESS_KEY_ID": '"wrong-quotes"'}, None, "AWS_ACCESS_KEY_ID has spaces, quotes"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:8333"}, None, "write AWS_ENDPOINT_URL as https://HOST"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:8333/<account>"}, None, "AWS_ENDPOINT_URL has spaces, quotes"),
    ],
)
def test_a_wrong_bucket_or_key_fails_at_start(bucket, pool, monkeypatch, capfd, variables, url, fix):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=f"^object_url: .*{fix}") as raised:
        pool.cache(object_url=url or bucket.url)
    assert_no_secrets(f"{raised.value} {capfd.readouterr()}")


def test_keys_may_end_with_a_line_break(bucket, pool, host, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}\r\n")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "")
    publish(host())
    assert len(chunk_names(bucket)) == 6


def test_a_service_that_is_down_at_start_is_used_once_it_is_up(bucket, proxy, pool, host, caplog):
    proxy.fault = lambda method, path: 503
    cache = host()
    publish(cache)
    assert (cache.stats().object_up, chunk_names(bucket)) == (0, [])
    assert "can't be used for now: the service answers with status 503" in caplog.text
    proxy.fault = lambda method, path: None
    eventually(lambda: len(chunk_names(bucket)) == 6)
    pool.assert_restores(host(), TOKENS, pool[BLOCKS], tier="object")
    assert_no_secrets(caplog.text)


def test_a_dead_service_costs_only_misses(bucket, pool, host, monkeypatch, caplog):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    cache = host()
    pool.assert_restores(cache, TOKENS, pool[[]])
    publish(cache)
    pool.assert_restores(cache, TOKENS, pool[BLOCKS])
    with pytest.raises(KVLiftError, match=r"maybe not the object tier: .* can't be reached"):
        report("clear", "--store", cache.store)
    assert_no_secrets(caplog.text)


def test_a_few_503s_are_retried(bucket, proxy, pool, host):
    refused = set()

    def refuse_once(method, path):
        if (method, path) not in refused:
            refused.add((method, path))
            return 503
        return None

    proxy.fault = refuse_once
    publish(host())
    second = host()
    pool.assert_restores(second, TOKENS, pool[BLOCKS], tier="object")
    assert second.stats().object_errors == 0


@pytest.mark.parametrize(("method", "chunk"), [("HEAD", 0), ("GET", 0), ("GET", 3)])
def test_lasting_503s_shorten_the_hit_and_delete_nothing(bucket, proxy, pool, host, method, chunk):
    first = host()
    publish(first)
    name = name_of(first, chunk)
    second = host()
    proxy.fault = lambda *request: 503 if request[0] == method and request[1].endswith(name) else None
    pool.assert_restores(second, TOKENS, pool[range(4 * chunk)], tier="object")
    second.flush()
    assert second.stats().object_errors
    assert len(chunk_names(bucket)) == 6
    proxy.fault = lambda method, path: None
    eventually(lambda: second.lookup(TOKENS) == len(TOKENS))


def test_a_frozen_server_is_a_miss_and_ram_still_hits(s3, bucket, pool, host, caplog):
    publish(host())
    second = host()
    publish(second, range(1, 385))
    with s3.frozen():
        # A lookup that waited for the server would miss the client's deadline, which counts as an error.
        pool.assert_restores(second, TOKENS, pool[[]])
        pool.assert_restores(second, range(1, 449), pool[BLOCKS])
        eventually(lambda: not second.stats().object_up)
    assert "can't be used for now: the service doesn't answer" in caplog.text
    eventually(lambda: second.lookup(TOKENS) == len(TOKENS))
    pool.assert_restores(second, TOKENS, pool[BLOCKS], tier="object")
    assert second.stats().errors == 0
    assert_no_secrets(caplog.text)


def test_a_server_that_stalls_within_a_load_shortens_it(bucket, proxy, pool, host, monkeypatch):
    monkeypatch.setattr("kvlift.tiers.executor.DEADLINE_SECONDS", 1)
    first = host()
    publish(first)
    name = name_of(first, 4)
    proxy.fault = lambda method, path: time.sleep(2) if method == "GET" and path.endswith(name) else None
    pool.assert_restores(host(), TOKENS, pool[range(16)], tier="object")


def test_a_tier_that_is_slower_than_computing_is_left_out(bucket, proxy, pool, host, monkeypatch):
    first = host()
    for salt in "abcde":
        publish(first, salt=salt)
    second = host(host_size="1MB")
    insistent = host(host_size="1MB", object_loads="always")
    # A small arena reads three of these chunks at once, so each takes 0.1 seconds.
    proxy.fault = lambda method, path: time.sleep(0.3) if method == "GET" else None

    def engine_takes(cache, seconds):
        cache._context = lambda salt: RequestContext.for_request("", tenant_of(salt), chunk_seconds=seconds)

    engine_takes(second, 0.001)
    # The first load measures the tier, and is given up.
    loaded = second.load(TOKENS, range(32, 56), "a").result()
    assert 0 < loaded.by_tier["object"] < len(TOKENS)
    assert second.lookup(TOKENS, "b") == 0
    assert second.stats().object_skipped_lookups
    engine_takes(second, 10)
    pool.assert_restores(second, TOKENS, pool[BLOCKS], "b", "object")
    engine_takes(second, 0.001)
    with monkeypatch.context() as patch:
        patch.setattr(load_times, "MAX_SAMPLE_AGE", 0)
        assert second.lookup(TOKENS, "c") == len(TOKENS)
    engine_takes(insistent, 0.001)
    for salt in "de":
        pool.assert_restores(insistent, TOKENS, pool[BLOCKS], salt, "object")


def test_a_write_under_way_does_not_outlast_a_clear(bucket, proxy, pool, host):
    cache = host()
    proxy.fault = lambda method, path: time.sleep(0.5) if method == "PUT" and "/chunks/" in path else None
    proxy.requests.clear()
    cache.save(TOKENS, BLOCKS, "acme").result()
    eventually(lambda: proxy.requests["HEAD"] >= 6)
    report("clear", "--store", cache.store, "--salt", "acme", "--yes")
    assert not chunk_names(bucket)
    assert cache.stats().object_written_bytes


def test_clear_fails_on_a_bucket_that_keeps_versions(s3, bucket, pool, caplog):
    url = s3.bucket_with_versions().url
    with host_with(pool, object_url=url) as cache:
        assert "keeps versions" in caplog.text
        with pytest.raises(KVLiftError, match="not the object tier: the bucket keeps versions"):
            report("clear", "--store", cache.store)
    with pytest.raises(ConfigError, match=r"max_age can't hold .* keeps versions"):
        pool.cache(object_url=url, max_age="1h")


def test_max_age_keeps_kv_out_of_a_bucket_with_versions_that_was_down_at_start(s3, proxy, pool, caplog):
    bucket = s3.bucket_with_versions()
    proxy.fault = lambda method, path: 503
    with host_with(pool, object_url=bucket.url, max_age="1h") as cache:
        proxy.fault = lambda method, path: None
        eventually(lambda: "max_age can't hold" in caplog.text)
        publish(cache)
    assert not chunk_names(bucket)


def test_a_503_does_not_hide_that_a_bucket_keeps_versions(s3, proxy):
    bucket = S3Bucket(s3.bucket_with_versions().url.removeprefix("s3://"))
    proxy.fault = lambda method, path: 503 if "versionId" in path else None
    with pytest.raises(OSError, match="status 503"):
        bucket.keeps_versions()


@pytest.mark.parametrize(
    ("key", "message"), [("kvlift-1/name", "grant s3:ListBucket"), ("not asked for", "the S3 client has failed")]
)
def test_a_deletion_that_is_denied_within_a_200(monkeypatch, key, message):
    """AWS answers so, while SeaweedFS denies the whole request. obstore panics at a key that it didn't send."""
    error = f"<Key>{key}</Key><Code>AccessDenied</Code><Message>Access Denied</Message>"

    class Denial(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"<DeleteResult><Error>{error}</Error></DeleteResult>".encode())

    with HTTPServer(("127.0.0.1", 0), Denial) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        use_endpoint(monkeypatch, server.server_port)
        with pytest.raises(OSError, match=message):
            S3Bucket("bucket").delete(["name"])
