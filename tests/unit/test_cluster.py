"""What the cluster tier decides without a pool. `tests/real_mooncake` has all the rest."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlift import ConfigError
from kvlift.config import load_settings
from kvlift.tiers.cluster import options as module
from kvlift.tiers.cluster import process
from kvlift.tiers.cluster.generations import ClearGenerations
from kvlift.tiers.cluster.messages import PoolCall
from kvlift.tiers.cluster.objects import PoolObjects
from kvlift.tiers.cluster.options import ClusterOptions
from kvlift.tiers.cluster.pool_client import PoolClient
from kvlift.tiers.cluster.staging import StagingBudget
from kvlift.tiers.cluster.state import PoolState, PoolStateFiles
from kvlift.tiers.encryption import NO_KEY_ID
from tests.support.kv import Pool

MASTER = "127.0.0.1:1"


def options(**settings):
    named = {f"cluster_{name}": value for name, value in {"master": MASTER, **settings}.items()}
    made = ClusterOptions.of(load_settings(named))
    assert msgspec.json.decode(msgspec.json.encode(made), type=ClusterOptions) == made
    return made


@pytest.mark.parametrize(
    ("settings", "doubts"),
    [
        ({}, []),
        ({"offload": True}, ["embedded with offload but no cluster_preferred_segment"]),
        ({"offload": True, "preferred_segment": "a:1"}, ["embedded with a cluster_preferred_segment"]),
        ({"mode": "owner-client"}, ["standalone-store without cluster_offload"]),
        ({"mode": "owner-client", "offload": True, "preferred_segment": "a:1"}, []),
        ({"protocol": "rdma"}, ["rdma without a cluster_device"]),
        ({"protocol": "rdma", "device_per_gpu": ["a", "b"]}, []),
    ],
)
def test_doubtful_mixes(settings, doubts):
    assert [doubt.partition(":")[0] for doubt in options(**settings).warnings] == doubts


def test_the_start_up_line():
    assert options(protocol="rdma", device_per_gpu="a,a,b", tenant="red", segment_size="2GB").topology == (
        f"Mooncake at '{MASTER}', embedded: this host gives the pool 2.00 GiB; "
        "rdma on 'a,b', SSD offload off, tenant 'red', deployment 'default'"
    )


def test_what_the_host_lacks_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "RDMA_DEVICES", tmp_path)
    small = {"segment_size": "16MB", "protocol": "rdma"}
    with pytest.raises(ConfigError, match="this host has no RDMA device"):
        options(**small).check_host(0)
    (tmp_path / "mlx5_0").mkdir()
    options(**small, device="mlx5_0").check_host(0)
    with pytest.raises(ConfigError, match="no 'mlx5_1'; choose from mlx5_0"):
        options(**small, device_per_gpu="mlx5_0,mlx5_1").check_host(0)
    with pytest.raises(ConfigError, match=r"cluster_segment_size is 16\.00 MiB, but only 0 B"):
        options(**small).check_host(1 << 60)


@pytest.mark.parametrize(
    ("settings", "client", "owner"),
    [
        ({}, "127.0.0.1", "127.0.0.1"),
        ({"master": "etcd://127.0.0.1:2379;127.0.0.2:2379"}, "127.0.0.1", "127.0.0.1"),
        ({"hostname": "gpu7:4000"}, "gpu7", "gpu7:4000"),
    ],
)
def test_the_advertised_name(settings, client, owner):
    assert (options(**settings).as_guest.address, options(**settings).address) == (client, owner)


def test_a_client_that_cannot_be_imported(tmp_path, monkeypatch):
    (tmp_path / "mooncake.py").write_text("raise ImportError('libibverbs.so.1: no such file')")
    monkeypatch.setattr("sys.path", [os.curdir, str(tmp_path), *sys.path])
    pool = Pool()
    with pytest.raises(ConfigError, match=r"libibverbs\.so\.1: no such file.*\[mooncake\]"):
        pool.cache(cluster_master=MASTER, cluster_segment_size=0)


def get(pages):
    return PoolCall(0, "get", [""], [(0, 4096 * pages)], "")


@given(st.lists(st.integers(1, 120)), st.floats(0.1, 1))
def test_batches_are_as_full_as_the_staging_budget_allows(pages, ratio):
    batches = [
        [call.size // 4096 for call in batch] for batch in StagingBudget(100 * 4096, ratio).split([*map(get, pages)])
    ]
    budget = int(100 * 4096 * ratio) // 4096
    assert [size for batch in batches for size in batch] == pages
    assert all(len(batch) == 1 or sum(batch) + 2 * len(batch) <= budget for batch in batches)
    assert all(sum(a) + 2 * len(a) + b[0] + 2 > budget for a, b in pairwise(batches))


def test_a_get_that_finds_no_usable_replica_is_answered_and_ends_nothing():
    client = SimpleNamespace(batch_get_replica_desc=lambda _: {}, batch_get_into_multi_buffers=lambda *_: [-702])
    replies = PoolClient(client, SimpleNamespace, 0, 0, options()).get([get(1)])
    assert [reply.error for batch in replies for reply in batch] == [-702]


def test_readers_share_the_staging_buffer():
    staging = StagingBudget(100 * 4096, 0.9)

    def read(pages):
        with staging.room_for([get(pages)]):
            return pages

    with ThreadPoolExecutor() as threads:
        with staging.room_for([get(48)]):
            assert threads.submit(read, 38).result(10) == 38
            waiting = threads.submit(read, 95)
            with pytest.raises(TimeoutError):
                waiting.result(0.1)
        assert waiting.result(10) == 95


@pytest.mark.parametrize(("master", "size"), [(MASTER, 1 << 30), ("127.0.0.1:2", 4 << 30)])
def test_another_pools_file_is_not_mixed_in(tmp_path, master, size):
    (file := tmp_path / "m.json").write_text(
        json.dumps({"master_server_address": MASTER, "global_segment_size": "1GB"})
    )
    settings = load_settings({"cluster_master": master}, {"MOONCAKE_CONFIG_PATH": str(file)})
    assert settings.cluster_segment_size == size


def test_a_client_that_hangs_while_it_joins_is_ended_in_good_time(monkeypatch):
    """Found by the soak: it kept the pool out of use for ten minutes."""
    monkeypatch.setattr(process, "GUEST_JOIN_SECONDS", 0.1)
    # In place of Mooncake's client, which must not run outside its namespace.
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **keywords: start(["sleep", "60"], **keywords))
    guest, owner = process.MooncakeProcess(options().as_guest), process.MooncakeProcess(options())
    try:
        assert isinstance(guest.joined.exception(20), TimeoutError)
        assert not owner.exit_error
    finally:
        guest.kill()
        owner.kill()


def test_a_wipe_takes_the_former_spaces_that_only_the_state_files_remember(monkeypatch):
    monkeypatch.setattr(PoolStateFiles, "read", lambda _: PoolState(adopters={b"old": b"new", b"other": b"another"}))
    monkeypatch.setattr(PoolStateFiles, "write", lambda *_: None)
    patterns, scopes = [], []
    monkeypatch.setattr(
        ClearGenerations, "advance", lambda _, client, cleared: scopes.extend(space.hex() for space in cleared)
    )

    def wipe(asked):
        patterns.extend(asked)
        return SimpleNamespace(error=0, numbers=[0])

    PoolObjects(options(), SimpleNamespace(wipe=wipe, client=None), (), NO_KEY_ID).wipe([b"new"], None)
    assert scopes == [b"new".hex(), b"old".hex()]
    assert patterns[0].endswith(f"({'|'.join(scopes)})")
