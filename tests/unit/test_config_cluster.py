"""The cluster's settings, and the variables that other programs' users set."""

import json

import pytest

from kvlift.config import Settings, load_settings
from kvlift.errors import ConfigError
from kvlift.units import GIB

MASTER = "127.0.0.1:41051"
VLLM = {
    "MOONCAKE_PREFERRED_SEGMENT": "127.0.0.1:41060",
    "MOONCAKE_REQUESTER_LOCAL_HOSTNAME": "127.0.0.2",
    "VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO": "0.5",
    "VLLM_MOONCAKE_STORE_TIER_LOG": "1",
}


def cluster(environ=None, **given):
    return load_settings({"cluster_master": MASTER} | {f"cluster_{k}": v for k, v in given.items()}, environ or {})


@pytest.fixture
def inherited(tmp_path):
    """An environment that names a Mooncake file with these keys, or this text."""

    def write(text=None, **keys):
        path = tmp_path / "inherited"
        path.write_text(text or json.dumps({"master_server_address": MASTER, "protocol": "tcp"} | keys))
        return {"MOONCAKE_CONFIG_PATH": str(path)}

    return write


@pytest.mark.parametrize(
    ("given", "mode", "size"),
    [
        ({}, "embedded", 4 * GIB),
        ({"segment_size": "1GB"}, "embedded", GIB),
        ({"segment_size": "0"}, "standalone-store", 0),
        ({"mode": "real-client"}, "embedded", 4 * GIB),
        ({"mode": "Owner-Client"}, "standalone-store", 0),
        ({"mode": "standalone-store", "segment_size": "0GB"}, "standalone-store", 0),
    ],
)
def test_the_mode_and_the_segment_imply_each_other(given, mode, size):
    settings = cluster(**given)
    assert (settings.cluster_mode, settings.cluster_segment_size) == (mode, size)


@pytest.mark.parametrize("master", ["node-1.example:50051", "[::1]:50051", "etcd://a:2379;b:2379"])
def test_a_master_is_kept_as_written(master):
    assert cluster(master=master).cluster_master == master


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mode": "embedded", "segment_size": 0}, "cluster_segment_size .* contradicts cluster_mode"),
        ({"mode": "owner-client", "segment_size": "1GB"}, "contradicts .* write 0"),
        ({"device": "nic0", "device_per_gpu": ["nic1"]}, "cluster_device .* cluster_device_per_gpu .* keep one"),
        ({"device_per_gpu": "nic0,,nic2"}, "names of network devices"),
        ({"segment_size": 4}, 'did you mean "4GB"'),
        ({"buffer_size": 0}, "at least"),
        ({"protocol": "rmda"}, '"tcp" or "rdma"'),
        ({"hostname": "http://node"}, "HOST or HOST:PORT"),
        *(({"master": bad}, "HOST:PORT") for bad in ["node", "50051", "node:70000", "lm://node:1", True, ""]),
        *(({"staging_ratio": bad}, "above 0 and at most 1") for bad in [0, 1.01, "nan", "90%", True]),
        ({"deployment": "x" * 65}, "at most 64"),
        ({"deployment": "a\x1b[2J"}, "one line of text"),
    ],
)
def test_a_bad_setting_is_refused_with_its_fix(given, message):
    with pytest.raises(ConfigError, match=message):
        cluster(**given)


def test_an_own_setting_needs_a_master_but_a_stray_variable_does_not():
    with pytest.raises(ConfigError, match=r"^cluster_tenant from KVLIFT_CLUSTER_TENANT needs a cluster_master"):
        load_settings({}, {"KVLIFT_CLUSTER_TENANT": "a"})
    assert load_settings({}, VLLM) == Settings()


def test_off_beats_every_other_cluster_setting(inherited):
    assert cluster(inherited() | VLLM, master="off", tenant="a") == Settings()
    assert not cluster(inherited("not JSON"), master=False).notices


@pytest.mark.parametrize("given", [{}, {"offload": True, "segment_size": 0}])
def test_an_offload_path_that_has_no_effect_is_named(given):
    [notice] = cluster(offload_path="/ssd", **given).notices
    assert notice.startswith("cluster_offload_path from a keyword is unused")
    assert not cluster(offload_path="/ssd", offload=True).notices


def test_vllms_variables_are_read():
    assert cluster(VLLM) == cluster(
        preferred_segment="127.0.0.1:41060", hostname="127.0.0.2", staging_ratio=0.5, tier_log=True
    )
    assert cluster(dict.fromkeys(VLLM, "")) == cluster()


def test_toml_beats_vllms_variables_which_beat_the_inherited_file(inherited, tmp_path):
    path = tmp_path / "kvlift.toml"
    path.write_text(f'host_size = "1GB"\ncluster_master = "{MASTER}"\ncluster_staging_ratio = 0.25')
    environ = inherited(local_hostname="127.0.0.3", global_segment_size="1GB") | VLLM
    settings = load_settings({"config": path}, environ, ranks=2, engine="vllm")
    assert (settings.host_size, settings.cluster_segment_size) == (GIB, 2 * GIB)
    assert (settings.cluster_staging_ratio, settings.cluster_hostname) == (0.25, "127.0.0.2")


def test_mooncakes_variable_alone_joins_no_pool_and_says_how_to(inherited):
    environ = inherited(tenant_id="a") | VLLM
    settings = load_settings({}, environ)
    assert settings == Settings()
    assert 'KVLIFT_CONFIG="$MOONCAKE_CONFIG_PATH"' in settings.notices[0]
    for asked in ({"KVLIFT_CONFIG": environ["MOONCAKE_CONFIG_PATH"]}, {"KVLIFT_CLUSTER_MASTER": MASTER}):
        settings = load_settings({}, environ | asked)
        assert (settings.cluster_master, settings.cluster_tenant) == (MASTER, "a")


@pytest.mark.parametrize("variable", ["KVLIFT_CLUSTER_TIER_LOG", "KVLIFT_CLUSTER_WRITES"])
def test_another_cluster_setting_does_not_join_the_pool_of_mooncakes_variable(inherited, variable):
    with pytest.raises(ConfigError, match="needs a cluster_master"):
        load_settings({}, inherited() | {variable: "false"})


def test_two_mooncake_files_are_not_mixed(inherited, tmp_path):
    (named := tmp_path / "named.json").write_text('{"master_server_addr": "127.0.0.1:1"}')
    assert load_settings({"config": named}, inherited(tenant_id="a")) == Settings(cluster_master="127.0.0.1:1")


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"text": '{"prefill_url": "127.0.0.1:1"}'}, "point-to-point"),
        ({"text": "{"}, "line 1"),
        ({"mode": "embedded", "global_segment_size": 0}, "contradicts"),
        (None, "No such file"),
    ],
)
def test_a_fault_in_the_inherited_file_costs_one_warning(inherited, tmp_path, caplog, keys, reason):
    environ = inherited(**keys) if keys else {"MOONCAKE_CONFIG_PATH": str(tmp_path / "missing")}
    for _ in range(2):
        settings = cluster(environ)
        assert settings == cluster()
        assert reason in settings.notices[0]
    assert caplog.messages == list(settings.notices)


def test_a_bad_variable_stops_only_those_who_asked_for_the_cluster(inherited):
    bad = {"VLLM_MOONCAKE_STORE_TIER_LOG": "flase"}
    assert load_settings({}, inherited() | bad) == Settings()
    with pytest.raises(ConfigError, match="VLLM_MOONCAKE_STORE_TIER_LOG"):
        cluster(bad)
