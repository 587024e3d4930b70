"""`kvlift serve`, `stats` and `clear`, as processes."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from kvlift import protocol
from kvlift.client import BlockingClient, StoreDown
from kvlift.config import Settings
from kvlift.engines.vllm.job_runner import JobRunner
from kvlift.tiers.disk.files import DATA_FILE
from kvlift.units import MIB
from kvlift.worker import OffloadWorker
from kvlift.worker.shards import engine_shard
from tests.support.commands import report
from tests.support.engines import free_port
from tests.support.kv import Pool, store_process
from tests.support.simulated_engine import group_spec
from tests.support.waiting import eventually

TOKENS, BLOCKS = range(256), range(16)
KVLIFT = [sys.executable, "-m", "kvlift.cli"]


@pytest.fixture
def folder(monkeypatch):
    """Short enough for a socket, and without the other tests' stores."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setenv("TMPDIR", name)
        monkeypatch.setattr(tempfile, "tempdir", name)
        yield Path(name)


@contextmanager
def serving(*arguments):
    command = [*KVLIFT, "serve", "--host-size", "8MB", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while "serving" not in (line := process.stderr.readline()):
                assert line
            process.path = Path(line.split("'")[1])
            yield process
        finally:
            process.kill()


def kvlift(*arguments):
    return subprocess.run([*KVLIFT, *map(str, arguments)], capture_output=True, text=True, timeout=60)


def count_extra_heaps(pid):
    """glibc reserves 64 MiB at a multiple of that for each heap but the first, and uses only its start."""
    regions = re.findall(r"^(\w+)-(\w+) rw-p .*\n\2-(\w+) ---p ", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    bounds = [(int(start, 16), int(end, 16)) for start, _, end in regions]
    return sum(start % (64 * MIB) == 0 and end - start == 64 * MIB for start, end in bounds)


@pytest.mark.parametrize("is_served", [True, False], ids=["served", "private"])
def test_the_threads_of_a_store_share_one_heap(folder, is_served):
    with ExitStack() as stack:
        if is_served:
            process = stack.enter_context(serving("--disk-path", folder / "disk", "--http", free_port()))
            cache = stack.enter_context(Pool().cache(store=process.path))
        else:
            cache = stack.enter_context(Pool().cache(disk_path=folder / "disk"))
            process = store_process(cache)
        cache.save(TOKENS, BLOCKS)
        cache.flush()
        assert len(os.listdir(f"/proc/{process.pid}/task")) > 1
        assert count_extra_heaps(process.pid) == 0


def test_it_outlives_its_clients_flushes_on_sigterm_and_is_found_again(folder):
    pool, arguments = Pool(), ("--disk-path", folder / "disk", "--disk-writes", "evicted")
    with ExitStack() as stack:
        with serving(*arguments) as store:
            with pool.cache(store=store.path) as first:
                first.save(TOKENS, BLOCKS)
            second = stack.enter_context(pool.cache(store=store.path))
            assert (second.lookup(TOKENS), second.stats().disk_chunks) == (256, 0)
            store.send_signal(signal.SIGTERM)
            assert store.wait(30) == 0
        assert not store.path.exists()
        assert second.lookup(TOKENS) == 0
        # The second time, it finds the socket of a store that was killed.
        for restarts in (1, 2):
            with serving(*arguments):
                eventually(lambda restarts=restarts: second.stats().reconnects == restarts and second.lookup(TOKENS))
                pool.assert_restores(second, TOKENS, pool[BLOCKS], tier="disk")


@pytest.mark.parametrize("why", ["No such file", "speaks protocol 7, and this kvlift 99"])
def test_an_engine_starts_without_it_and_keeps_trying(folder, caplog, monkeypatch, why):
    shard = engine_shard(0, group_spec(64, 16), Pool().kv.groups["kv"], "model", "", True)
    with ExitStack() as stack:
        if "protocol" in why:
            stack.enter_context(serving("--store", folder / "s"))
            monkeypatch.setattr(protocol, "VERSION", 99)
        rank = stack.enter_context(
            closing(JobRunner(OffloadWorker.for_rank([shard], Settings(store=folder / "s"), "engine", "model")))
        )
        assert rank.rank_info().store_capacity == 0
        assert re.search(f"starts uncached.*{why}", caplog.text)
        if "protocol" in why:
            monkeypatch.undo()
        else:
            stack.enter_context(serving("--store", folder / "s"))
        eventually(lambda: rank.worker.metrics.total("reconnects"))


def test_stats_and_clear_by_model_and_for_good(folder):
    pool, disk, models = Pool(), folder / "disk", ["org/a", "[red]b\x1b"]
    with serving("--disk-path", disk) as store:
        for model in models:
            with pool.cache(model, store=store.path) as cache:
                cache.save(TOKENS, BLOCKS)
        held = {"chunks": 4, "stored_bytes": 4 * 68 * 1024}
        assert report("stats")["models"] == {model: {"host": held, "disk": held} for model in models}
        assert r"[red]b\x1b" in kvlift("stats").stdout
        assert "it has 'org/a'" in kvlift("clear", "--model", "org/c").stderr
        assert "held by 'process" in kvlift("clear", "--disk-path", disk).stderr
        (folder / "other.toml").write_text(f"disk_path = '{folder}'")
        assert "not a kvlift folder" in kvlift("clear", "--config", folder / "other.toml").stderr
        assert report("clear", "--model", "org/a") == {"chunks": 4}
        assert report("stats")["tiers"]["host"]["chunks"] == 4

    assert report("stats", "--disk-path", disk)["models"] == {models[1]: {"disk": held}}
    with pool.cache(models[1], disk_path=disk) as cache:
        pool.assert_restores(cache, TOKENS, pool[BLOCKS], tier="disk")
    assert kvlift("clear", "--disk-path", disk).stdout == "Erased 4 chunks.\n"
    assert report("stats", "--disk-path", disk)["tiers"]["disk"]["chunks"] == 0
    assert not (disk / DATA_FILE).read_bytes().strip(b"\0")


def test_clear_also_destroys_what_the_index_has_lost(folder):
    with Pool().cache(disk_path=folder) as cache:
        cache.save(TOKENS, BLOCKS)
    (folder / "kvlift.index").unlink()
    assert report("clear", "--disk-path", folder) == {"chunks": 0}
    assert not (folder / DATA_FILE).read_bytes().strip(b"\0")


def test_settings_that_only_the_store_can_keep_are_not_ignored_silently(folder, caplog):
    with serving() as store, Pool().cache(store=store.path, max_age="1h"):
        assert "ignores max_age" in caplog.text


def test_metrics_and_health(folder):
    port = free_port()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route):
        return opener.open(f"http://127.0.0.1:{port}{route}", timeout=10).read().decode()

    with serving("--disk-path", folder / "disk", "--http", port) as store:
        with Pool().cache(store=store.path) as cache:
            cache.save(TOKENS, BLOCKS)
        assert get("/health") == "ok\n"
        assert {"kvlift_chunks 4.0", "kvlift_disk_written_bytes_total 278528.0"} <= {*get("/metrics").splitlines()}
        (folder / "file").touch()
        (folder / "file").rename(store.path)
        for route, status in (("/health", 503), ("/", 404)):
            with pytest.raises(urllib.error.HTTPError, match=str(status)):
                get(route)


@pytest.mark.skipif(os.getuid() != 0, reason="needs the right to change its uid")
@pytest.mark.parametrize(("groups", "status"), [([4242], 0), ([], 3)])
def test_another_uid_can_use_it_if_it_is_in_the_group(folder, groups, status):
    folder.chmod(0o711)
    with serving("--store", folder / "run" / "s", "--group", 4242) as store:
        if not (pid := os.fork()):
            try:
                os.setgroups(groups)
                os.setgid(65534)
                os.setuid(65534)
                BlockingClient.connect(store.path).map_arena()[0] = 1
                os._exit(0)
            except StoreDown:
                os._exit(3)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status


def test_bad_input_gets_one_line(folder):
    (folder / "file").write_text("mine")
    assert "found no store" in kvlift("stats").stderr
    with serving() as store, serving("--store", store.path.with_name("other.sock")):
        for arguments, message in {
            ("serve",): "another store is listening",
            ("serve", "--store", folder / "file"): "can't listen",
            ("serve", "--store", folder / "s", "--http", "port"): "write PORT or HOST:PORT",
            ("serve", "--store", folder / "s", "--group", "no such group"): "no group",
            ("serve", "--store", folder / "s", "--disk-size", "1GB"): "needs a disk_path",
            ("clear",): "choose one of your stores",
            ("clear", "--store", folder / "none"): "No such file",
            ("clear", "--disk-path", folder / "none"): "not a kvlift folder",
        }.items():
            result = kvlift(*arguments)
            assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
            assert message in result.stderr
    assert (folder / "file").read_text() == "mine"
