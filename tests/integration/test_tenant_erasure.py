"""`kvlift clear --salt` erases one tenant from every tier, and leaves the others."""

import shutil
from contextlib import closing

import pytest
from typer.testing import CliRunner

from kvlift.cli import app
from kvlift.client import BlockingClient
from kvlift.core.context import NO_REQUEST, RequestContext
from kvlift.core.tenants import tenant_of
from kvlift.errors import KVLiftError, UsageError
from tests.support import ROOT
from tests.support.buckets import BLOCKS, TOKENS, publish
from tests.support.commands import report
from tests.support.kv import MARK, Pool, client_of, keys_of, marked_pool
from tests.support.waiting import eventually

SALT = "acme's salt \N{SNOWMAN}"


@pytest.fixture
def tiers(tmp_path):
    return {"disk_path": tmp_path / "disk", "disk_size": "8MB", "object_url": f"file://{tmp_path}/shared"}


def places_with(pattern, folder, store=None):
    places = {
        path.relative_to(folder).parts[0]
        for path in folder.rglob("*")
        if path.is_file() and pattern in path.read_bytes()
    }
    if store:
        with closing(BlockingClient.connect(store)) as newcomer:
            places |= {"arena"} if pattern in bytes(newcomer.map_arena()) else set()
    return places


def answering(answer, *arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], input=answer, catch_exceptions=False)


@pytest.mark.parametrize("is_running", [True, False])
def test_a_tenant_is_nowhere_afterwards_and_the_others_hit(tiers, tmp_path, caplog, is_running):
    pool = Pool()
    with pool.cache(host_size="1MB", **tiers) as cache:
        with marked_pool().cache(store=cache.store) as tenant:
            for start in range(3):
                publish(tenant, range(start, start + 384), SALT)
        publish(cache, salt="initech")
        publish(cache)
        assert places_with(MARK, tmp_path, cache.store) == {"arena", "disk", "shared"}
        if is_running:
            assert report("clear", "--store", cache.store, "--salt", SALT) == {"chunks": 18, "object_chunks": 18}
            assert not places_with(MARK, tmp_path, cache.store)
            pool.assert_restores(cache, TOKENS, pool[BLOCKS])
    if not is_running:
        flags = ["--disk-path", tiers["disk_path"], "--object-url", tiers["object_url"]]
        assert report("clear", *flags, "--salt", SALT) == {"chunks": 18, "object_chunks": 18}
    assert not places_with(MARK, tmp_path)
    assert not places_with(b"acme", tmp_path)
    assert "acme" not in caplog.text
    for tier, settings in (("disk", tiers), ("object", {"object_url": tiers["object_url"]})):
        with pool.cache(**settings) as cache:
            pool.assert_restores(cache, TOKENS, pool[[]], SALT)
            pool.assert_restores(cache, TOKENS, pool[BLOCKS], "initech", tier)


def test_saves_in_flight_do_not_bring_a_tenant_back(tiers, tmp_path):
    pool = marked_pool()
    with pool.cache(**tiers) as cache, closing(BlockingClient.connect(cache.store)) as client:
        began_before = RequestContext.for_request("old", tenant_of(SALT))
        (key, *_) = keys_of(cache, TOKENS, SALT)
        lease = client.lease(began_before)
        lease.add([key])
        ((first_page, *_),) = lease.reserve([key], [4096], 1, lambda: None).places
        client_of(cache).clear(None, tenants=[tenant_of(SALT)])
        client_of(cache).flush()
        client.map_arena()[4096 * first_page :][:4096] = MARK * 256
        lease.commit()
        # A request that is still running saves its next chunks, and another tenant's as old does too.
        other_began_before = RequestContext("old", tenant_of("initech"), started_at=began_before.started_at)
        cache._context = lambda salt: began_before
        publish(cache, salt=SALT)
        del cache._context
        assert cache.lookup(TOKENS, SALT) == 0
        eventually(lambda: not places_with(MARK, tmp_path, cache.store))
        cache._context = lambda salt: other_began_before
        publish(cache, salt="initech")
        del cache._context
        publish(cache, salt=SALT)
        for salt in (SALT, "initech"):
            pool.assert_restores(cache, TOKENS, pool[BLOCKS], salt)


def test_chunks_of_an_unknown_tenant_go_only_after_a_yes(tiers, tmp_path):
    pool = Pool()
    with pool.cache(**tiers) as cache:
        publish(cache, salt=SALT)
        publish(cache, salt="initech")
        cache._context = lambda salt: NO_REQUEST
        publish(cache, range(128), "from an engine that can't say")
        del cache._context
        command = ["clear", "--store", cache.store, "--salt", SALT]
        for answer in ("", "n\n"):
            with pytest.raises(UsageError, match="nothing was erased: answer yes, or pass --yes"):
                answering(answer, *command)
        assert cache.stats().chunks == 14
        result = answering("Yes\r\n", *command)
        assert "must go too: 2 on this host, 2 in the object tier." in result.stderr
        assert result.stdout == "Erased 8 chunks, and 8 in the object tier.\n"
        assert "nothing matched" not in result.stderr
        result = answering("", *command)
        assert result.stdout == "Erased 0 chunks, and 0 in the object tier.\n"
        for words in ("nothing matched", "--salt is exactly", "object_url is the same"):
            assert words in result.stderr
        assert SALT not in result.stderr
        with pytest.raises(UsageError, match=r"nothing of 'mistyped'.* object_url is the same"):
            answering("", "clear", "--store", cache.store, "--model", "mistyped")
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], "initech")


def test_a_folder_of_format_1_has_only_unknown_tenants(tmp_path):
    folder = shutil.copytree(ROOT / "tests/support/stored/format-1", tmp_path / "kv")
    with pytest.raises(UsageError, match="nothing was erased"):
        answering("", "clear", "--disk-path", folder, "--salt", SALT)
    assert report("clear", "--disk-path", folder, "--salt", SALT, "--yes")["chunks"]
    assert report("clear", "--disk-path", folder) == {"chunks": 0}


def test_a_folder_alone_is_cleared_without_the_fleets_bucket(tiers, monkeypatch):
    pool = Pool()
    with pool.cache(**tiers) as cache:
        publish(cache)
    monkeypatch.setenv("KVLIFT_OBJECT_URL", tiers["object_url"])
    with pytest.raises(KVLiftError, match="erased 6 chunks, but not the object tier's"):
        report("clear", "--disk-path", tiers["disk_path"])
    with pool.cache(**tiers) as cache:
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="object")


def test_an_empty_salt_is_refused():
    with pytest.raises(UsageError, match="--salt is empty"):
        report("clear", "--salt", "")
