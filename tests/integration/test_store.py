"""The store as a process: whom it listens to, and what a bad client can do to a good one."""

import ast
import os
import socket
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvlift
from kvlift import protocol
from kvlift.host import memory
from kvlift.store import runtime
from kvlift.units import GIB, MIB
from tests.support.kv import Pool, store_process
from tests.support.waiting import eventually

TOKENS = range(256)


@pytest.fixture(scope="module")
def served():
    pool = Pool()
    with pool.cache() as cache:
        cache.save(TOKENS, range(16)).result()
        yield pool, cache


def connect(cache):
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(10)
    sock.connect(str(cache.store))
    sock.recv(1024)
    return sock


def test_the_only_listener_is_an_owner_only_socket(served):
    """Case 37."""
    _, cache = served
    assert str(os.getuid()) in cache.store.parent.name
    assert (stat.S_IMODE(cache.store.stat().st_mode), stat.S_IMODE(cache.store.parent.stat().st_mode)) == (0o600, 0o700)
    assert {link.family for link in store_process(cache).net_connections("all")} == {socket.AF_UNIX}
    assert not [link for link in psutil.Process().net_connections("inet") if link.status == psutil.CONN_LISTEN]


def test_a_folder_that_others_can_enter_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "_SOCKET_PATH_LIMIT", 4096)
    monkeypatch.setattr(runtime.tempfile, "tempdir", str(tmp_path))
    runtime.runtime_folder().chmod(0o755)
    with pytest.raises(kvlift.ConfigError, match="mode 0700"):
        Pool().cache()


def test_nothing_in_the_source_can_run_what_it_reads():
    for path in Path(kvlift.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        names |= {node.name for node in nodes if isinstance(node, ast.alias)}
        names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        assert not names & {"pickle", "marshal", "shelve", "multiprocessing", "eval", "exec"}, path
        calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
        assert not calls & {"torch.load", "np.load", "yaml.unsafe_load", "yaml.full_load"}, path


def test_the_store_is_small_and_loads_neither_torch_nor_numpy(served):
    store = store_process(served[1])
    assert not [found.path for found in store.memory_maps() if "/torch/" in found.path or "/numpy/" in found.path]
    assert store.memory_info().rss < 50 * MIB


def test_help_does_not_import_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "kvlift.cli", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported
    assert all(command in run.stdout for command in ("demo", "bench"))


ATOMS = (
    st.none()
    | st.integers(-2, 3)
    | st.integers(2**39, 2**63)
    | st.text(max_size=3)
    | st.binary(min_size=31, max_size=32)
)
TAGS = st.sampled_from([kind.__name__ for kind in protocol.AnyRequest.__args__])
MESSAGES = st.builds(
    lambda tag, fields: protocol.frame([tag, *fields]), TAGS, st.lists(ATOMS | st.lists(ATOMS), max_size=4)
)


def test_rubbish_costs_its_sender_the_connection_and_nobody_else_anything():
    pool = Pool()
    with pool.cache() as cache:

        @settings(max_examples=200)
        @given(st.lists(MESSAGES | st.binary() | st.binary().map(lambda body: protocol.LENGTH.pack(len(body)) + body)))
        def send(pieces):
            with closing(connect(cache)) as sock:
                sock.sendall(protocol.frame(protocol.LeaseRequest([bytes(32)])) + b"".join(pieces))
            assert cache.stats().capacity_bytes

        send()
        cache.save(TOKENS, range(16)).result()
        pool.assert_restores(cache, TOKENS, pool[range(16)])
        eventually(lambda: cache.stats().leases == 0)
        assert cache.stats().errors == 0


@pytest.mark.parametrize(
    "data",
    [
        protocol.LENGTH.pack(protocol.MAX_FRAME + 1),
        protocol.frame(["Probe", [b"short"]]),
        protocol.frame(["Release", 12345]),
        protocol.LENGTH.pack(100_011) + b"\x93\xa5Probe\x90" + b"\x91" * 100_002 + b"\xc0",
    ],
    ids=["too large", "bad key", "another's lease", "nested without end"],
)
def test_a_violation_is_refused_at_once(served, data):
    with closing(connect(served[1])) as sock:
        sock.sendall(data)
        assert sock.recv(1) == b""
    assert served[1].lookup(TOKENS) == 256


def test_a_client_that_stops_reading_holds_up_nobody(served):
    pool, cache = served
    with closing(connect(cache)) as sock:
        sock.sendall(protocol.frame(protocol.LeaseRequest([bytes(32)] * 100_000)))
        eventually(lambda: cache.stats().leases == 1)
        pool.assert_restores(cache, TOKENS, pool[range(16)])
    eventually(lambda: cache.stats().leases == 0)


def test_another_protocol_version_is_refused_by_name(served, monkeypatch):
    monkeypatch.setattr(protocol, "VERSION", 99)
    with pytest.raises(kvlift.ConfigError, match="speaks protocol 7, and this kvlift 99"):
        served[0].cache(store=served[1].store)


def test_automatic_sizing_counts_the_stores_that_already_run(monkeypatch):
    asked, arena_size = [], memory.arena_size
    monkeypatch.setattr(
        memory, "arena_size", lambda wanted, claimed: asked.append(claimed) or arena_size(wanted, claimed)
    )
    with Pool().cache(host_size="1GB"), Pool().cache(host_size=None) as automatic:
        assert asked[1] - asked[0] == GIB
        quarter = (memory.available() - asked[1]) / 4
        assert automatic.stats().capacity_bytes == pytest.approx(quarter, rel=0.25)
