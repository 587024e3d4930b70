"""A store can be started and reached whatever other processes do: stop, clean TMPDIR, or take all its connections."""

import fcntl
import os
import shutil
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest

from kvlift import ConfigError, protocol
from kvlift.cli.monitor import monitor
from kvlift.cli.stores import running_stores
from kvlift.client import BlockingClient, StoreDown
from kvlift.client.launch import EngineStore, held_by_stores
from kvlift.client.nonblocking import NonBlockingClient
from kvlift.config import Settings
from kvlift.store import listener, runtime, server
from kvlift.store.listener import StoreListener, listen
from kvlift.units import MIB
from tests.support.commands import report
from tests.support.engines import free_port
from tests.support.faulty_tier import serving
from tests.support.former_names import CHUNKS, Engine
from tests.support.kv import Pool
from tests.support.waiting import eventually


@pytest.fixture
def tmpdir(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as outer:
        (folder := Path(outer, "tmp")).mkdir()
        monkeypatch.setenv("TMPDIR", str(folder))
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        yield folder


def test_ranks_find_one_store_although_a_stopped_process_holds_the_lock(tmpdir, monkeypatch, caplog):
    monkeypatch.setattr(runtime, "SILENCE_SECONDS", 0.1)
    with ExitStack() as stack, ThreadPoolExecutor() as ranks:
        stack.callback(os.close, held := os.open(runtime.runtime_folder() / runtime.START_LOCK_NAME, os.O_CREAT))
        fcntl.flock(held, fcntl.LOCK_EX)
        started = [ranks.submit(EngineStore("engine", Settings(host_size=MIB)).start) for _ in range(3)]
        arenas = {os.fstat(stack.enter_context(closing(start.result(20)))._arena_fd).st_ino for start in started}
    assert len(arenas) == 1
    assert "stopped or stuck while starting" in caplog.text


def is_listening(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(os.fspath(path)) == 0


def slow_down(monkeypatch, owner, name):
    """Make the first call of a function pause before it acts. Return an event that is set as the pause begins."""
    function = getattr(owner, name)
    has_begun = threading.Event()

    def paused(*args, **kwargs):
        if not has_begun.is_set():
            has_begun.set()
            time.sleep(0.3)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, paused)
    return has_begun


def test_a_search_for_stores_spares_a_socket_that_does_not_listen_yet(tmpdir, monkeypatch):
    path = runtime.runtime_folder() / "new.sock"
    monkeypatch.setattr(listener, "LOCK_SECONDS", 20)
    is_bound = slow_down(monkeypatch, os, "chown")
    with ThreadPoolExecutor() as starter:
        started = starter.submit(listen, path)
        is_bound.wait()
        assert held_by_stores() == 0
        with started.result():
            assert is_listening(path)


@pytest.mark.parametrize("slow_step", [(os, "chown"), (Path, "unlink")], ids=["chown", "unlink"])
def test_of_two_stores_that_replace_a_stale_socket_only_one_listens(tmpdir, monkeypatch, slow_step):
    path = tmpdir / "s"
    listen(path).close()
    has_begun = slow_down(monkeypatch, *slow_step)
    with ThreadPoolExecutor() as starters:
        first = starters.submit(listen, path)
        has_begun.wait()
        second = starters.submit(listen, path, lock_seconds=20)
    (winner,) = [start for start in (first, second) if not start.exception()]
    (loser,) = {first, second} - {winner}
    with winner.result():
        assert is_listening(path)
    assert loser.exception().strerror == "another store is listening there"


def test_a_store_listens_although_another_program_has_locked_its_folder(tmpdir, monkeypatch):
    waited = []
    monkeypatch.setattr(listener, "time", SimpleNamespace(monotonic=lambda: sum(waited), sleep=waited.append))
    with ExitStack() as stack:
        stack.callback(os.close, held := os.open(tmpdir, os.O_RDONLY))
        fcntl.flock(held, fcntl.LOCK_EX)
        store = stack.enter_context(closing(StoreListener(listen(path := tmpdir / "s"))))
        assert is_listening(path)

        # Its clients wait meanwhile, and an engine gives it a second.
        waited.clear()
        path.unlink()
        store.restore().close()
        assert is_listening(path)
        assert 0 < sum(waited) < 0.1


def test_a_holder_of_the_lock_that_is_only_slow_is_waited_for(tmpdir, monkeypatch):
    monkeypatch.setattr(runtime, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(runtime, "SILENCE_SECONDS", 0.5)
    holds = threading.Event()

    def start_slowly():
        with runtime.start_lock(20):
            holds.set()
            time.sleep(0.7)

    threading.Thread(target=start_slowly).start()
    holds.wait()
    with runtime.start_lock(20) as locked:
        assert locked


def test_a_running_engine_is_found_again_after_tmpdir_is_removed(tmpdir):
    with closing(Engine("model")) as engine:
        engine.save()
        shutil.rmtree(tmpdir)
        eventually(engine.store.exists, 5)
        with closing(Engine("model")) as rank:
            assert rank.restored_from() == "host"
        assert report("clear") == {"chunks": CHUNKS}


def test_a_store_whose_path_was_taken_stays_within_reach_and_spares_its_successor(tmpdir, monkeypatch):
    monkeypatch.setattr(server, "WATCH_SECONDS", 0.02)
    with ExitStack() as outer, serving(None, MIB) as path:
        outer.enter_context(closing(listen(other := tmpdir / "successor")))
        os.link(other, tmpdir / "same")
        (tmpdir / "same").rename(path)
        eventually(running_stores, 5)
        assert report("stats")["tiers"]["host"]["capacity_bytes"] == MIB
    first = StoreListener(listen(tmpdir / "s"))
    (tmpdir / "s").unlink()
    with closing(listen(tmpdir / "s")):
        first.close()
        assert (tmpdir / "s").is_socket()


def test_the_link_to_a_socket_elsewhere_is_made_again(tmpdir):
    with closing(StoreListener(listen(path := tmpdir.with_name("s")), keeps_link=True)) as store:
        shutil.rmtree(tmpdir)
        store.restore()
        assert runtime.store_sockets(runtime.runtime_folder()) == {path}


def test_at_the_client_limit_only_operators_get_in(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_CLIENTS", 1)
    pool, port = Pool(), free_port()
    with serving(None, MIB) as store, pool.cache(store=store) as cache, monitor(str(port), store):
        cache.save(range(256), range(16)).result()
        with pytest.raises(ConfigError, match="too many clients"):
            pool.cache(store=store)
        with closing(BlockingClient.connect(store)) as late, pytest.raises(StoreDown):
            late.ask(protocol.LeaseRequest([]), protocol.LeaseReply)
        with closing(NonBlockingClient(store)) as scheduler:
            eventually(lambda: scheduler.poll() or not scheduler.is_up)
        assert build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health", timeout=10).read() == b"ok\n"
        assert report("stats", "--store", store)["tiers"]["host"]["chunks"] == 4
        assert report("clear", "--store", store) == {"chunks": 4}
        monkeypatch.setattr(protocol, "MAX_OPERATORS", 0)
        with pytest.raises(StoreDown, match="too many clients"):
            BlockingClient.connect(store)
