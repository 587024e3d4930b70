"""Mooncake's JSON, LMCache's YAML, and the TOML that stands for them."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from kvlift.config import Settings, load_settings, to_toml
from kvlift.errors import ConfigError
from kvlift.units import GIB, MIB
from tests.support import ROOT

SAMPLES = ROOT / "tests/support/configs"
MASTER = "127.0.0.1:41051"
ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(7)) + "chunk_size: *a7"
EXPECTED = {
    "vllm.json": Settings(
        cluster_master=MASTER,
        cluster_metadata="http://127.0.0.1:41080/metadata",
        cluster_segment_size=3 * GIB,
        cluster_buffer_size=64 * MIB,
        cluster_protocol="rdma",
        cluster_device_per_gpu=("nic0,nic1", "nic2"),
        cluster_tenant="équipe",
    ),
    "lmcache.yaml": Settings(
        chunk_tokens=128,
        host_size=3 * GIB,
        disk_path=(Path("/mnt/a/kv"), Path("/mnt/b/kv")),
        disk_size=60 * GIB,
        offload_prompt_only=True,
        cluster_master=MASTER,
        cluster_hostname="127.0.0.1",
        cluster_metadata="127.0.0.1:41379",
        cluster_segment_size=4 * GIB,
    ),
}


@pytest.fixture
def read(tmp_path):
    def load(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings({"config": tmp_path / name}, {}, **options)

    return load


def mooncake(**keys):
    return "f.json", json.dumps({"master_server_address": MASTER, "protocol": "tcp"} | keys)


def lmcache(**keys):
    return "f.yaml", yaml.safe_dump(keys)


@pytest.mark.parametrize("sample", EXPECTED)
@pytest.mark.parametrize(
    ("name", "encoding", "newline"),
    [(None, "utf-8", "\n"), (None, "utf-8-sig", "\r\n"), (None, "utf-16", "\r\n"), ("f.txt", "utf-8-sig", "\r\n")],
)
def test_a_sample_reads_the_same_however_it_was_saved(read, sample, name, encoding, newline):
    content = (SAMPLES / sample).read_text("utf-8").replace("\n", newline).encode(encoding)
    settings = read(name or sample, content, ranks=2, engine="vllm")
    assert settings == EXPECTED[sample]
    assert read("kvlift.toml", to_toml(settings), ranks=8) == settings


@pytest.mark.parametrize("name", ["f.json", "f.yaml", "f"])
def test_toml_is_kvlifts_own_under_any_name(read, name):
    assert read(name, 'host_size = "1GB"', ranks=4) == Settings(host_size=GIB)


@pytest.mark.parametrize(("engine", "size", "doubts"), [("vllm", 8, 0), ("sglang", 2, 0), (None, 8, 1)])
def test_the_engine_decides_what_a_segment_is_for(read, engine, size, doubts):
    settings = read(*mooncake(global_segment_size="2gb", local_buffer_size="1gb"), ranks=4, engine=engine)
    assert (settings.cluster_segment_size, settings.cluster_buffer_size) == (size * GIB, GIB)
    assert len(settings.notices) == doubts


@pytest.mark.parametrize(
    ("extra", "host", "disk", "doubts"),
    [
        ({"save_only_first_rank": True}, 2, 10, 0),
        ({"save_only_first_rank": "True", "first_rank_max_local_cpu_size": 3}, 3, 10, 0),
        ({"first_rank_max_local_cpu_size": 3}, 3, 10, 0),
        ({"save_only_first_rank": False}, 16, 80, 0),
        ({}, 16, 80, 1),
    ],
)
def test_lmcaches_sizes_count_once_where_only_the_first_rank_stores(read, extra, host, disk, doubts):
    file = lmcache(max_local_cpu_size=2, local_disk="/kv", max_local_disk_size=10, extra_config=extra)
    settings = read(*file, ranks=8)
    assert (settings.host_size, settings.disk_size) == (host * GIB, disk * GIB)
    assert ["save_only_first_rank" in notice for notice in settings.notices] == [True] * doubts


@pytest.mark.parametrize("key", ["disk_path", "store", "trace_path", "config"])
@pytest.mark.parametrize("text", ["s3://bucket/kv", "FILE:///mnt/kv", "None", '["/a"]', "'/a'", "$HOME/kv", "~nobody9"])
def test_what_is_no_path_makes_no_folder_in_the_working_directory(key, text):
    with pytest.raises(ConfigError, match=f"^{key} from KVLIFT_.* write (a|the) path"):
        load_settings({}, {f"KVLIFT_{key.upper()}": text})


@pytest.mark.parametrize("folders", ["/a, s3://bucket/kv", ["/a", "gs://bucket"], Path("s3://bucket")])
def test_a_url_among_folders_is_refused(folders):
    with pytest.raises(ConfigError, match="not a URL"):
        load_settings({"disk_path": folders}, {})


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (mooncake(global_segment_size=0), {"cluster_mode": "standalone-store", "cluster_segment_size": 0}),
        (mooncake(standalone_storage=True, global_segment_size="1gb"), {"cluster_segment_size": 0}),
        (mooncake(tenant_id=None, ssd_offload_path=""), {"cluster_tenant": "default", "cluster_offload_path": None}),
        (mooncake(enable_ssd_offload="enable", enable_offload="True"), {"cluster_offload": True}),
        (mooncake(rdma_devices="a, b"), {"cluster_device": ("a", "b")}),
        (mooncake(device_name='{"0": "a,b", "1": "b,c"}'), {"cluster_device": ("a", "b", "c")}),
        (mooncake(local_buffer_size=0), {"cluster_buffer_size": 16 * MIB}),
        (lmcache(max_local_cpu_size="20GB", remote_url="None"), {"host_size": 20 * GIB, "notices": ()}),
        (lmcache(local_device="cpu", max_local_cache_size=3), {"host_size": 3 * GIB}),
        (lmcache(local_device="cuda", max_local_cache_size=3), {"host_size": None}),
        (lmcache(local_cpu="no", max_local_cpu_size=3), {"host_size": 3 * GIB}),
        (lmcache(local_cpu=False, max_local_cpu_size=0), {"host_size": 256 * MIB}),
        (lmcache(local_disk="/kv"), {"disk_path": None}),
        (lmcache(chunk_size=8, cache_policy="LRU"), {"eviction": "lru", "notices": ()}),
        (lmcache(chunk_size=8, extra_config={"use_odirect": None}), {"notices": ()}),
        (lmcache(remote_url="lm://a:1", extra_config={"master_server_address": MASTER}), {"cluster_master": None}),
        (
            lmcache(remote_url="mooncakestore://a:1/?device=b", extra_config={"master_server_address": MASTER}),
            {"cluster_master": "a:1", "cluster_device": ("b",)},
        ),
        (
            lmcache(remote_url="mooncakestore:///", extra_config={"mooncake_master_server_addr": MASTER}),
            {"cluster_master": MASTER},
        ),
    ],
)
def test_each_spelling_has_its_meaning(read, file, expected):
    settings = read(*file)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("file", "notices"),
    [
        (mooncake(prefetch_threshold=1, tenant_di="a"), ["'prefetch_threshold'", "did you mean tenant_id?"]),
        (mooncake(protocol=None), ["kvlift takes tcp"]),
        (lmcache(local_device="cpu", max_local_cache_size=1), ["local_device", "max_local_cache_size"]),
        (lmcache(local_cpu=False), ["no host cache"]),
        (lmcache(chunk_size=8, cache_policy="LFU"), ["eviction is learned or lru"]),
        (lmcache(local_disk="/kv"), ["holds nothing"]),
        (lmcache(max_local_disk_size=1, extra_config={"a": 1}), ["extra_config.a", "max_local_disk_size"]),
        (lmcache(remote_url="redis://me:hunter2@a:1", remote_serde="cachegen"), ["cachegen", "not redis://"]),
        (("f.json", ""), ["holds no settings"]),
    ],
)
def test_what_is_not_used_as_written_is_named(read, file, notices):
    for notice, expected in zip(read(*file).notices, notices, strict=True):
        assert expected in notice
        assert "hunter2" not in notice


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (("f.json", '{\n"mode": "embedded",\n// note\n}'), "not valid JSON at line 3"),
        (("f.json", '{"decode_url": "",\n"prefill_url": "" # a\n}'), "line 2.*point-to-point.*master_server_address"),
        (("f.json", '{"host_size": "1GB"}'), "has no master_server_address"),
        (("f.json", '{"mode": 1, "mode": 2}'), "'mode' is given twice"),
        (("f.json", "[1, 2]"), "one JSON object"),
        (("f.json", '{"tenant_id": "é"}'.encode("cp1252")), "save it as UTF-8"),
        (("f.toml", mooncake()[1]), "not valid TOML"),
        (mooncake(global_segment_size=4), 'global_segment_size.*did you mean "4GB"'),
        *((mooncake(global_segment_size=bad), "global_segment_size.*write a size") for bad in ["-5", "", "GB", True]),
        (mooncake(enable_offload="flase"), "enable_offload.*true or false"),
        (mooncake(enable_offload=True, enable_ssd_offload=False), "disagrees with enable_ssd_offload"),
        (("f.yaml", 'chunk_size: 8\nlocal_disk: "/kv\nlocal_cpu: true\n'), "not valid YAML.*line 2"),
        (("f.yaml", "chunk_size: 8\nchunk_size: 9"), "given twice"),
        (("f.yaml", "chunk_size: !!bool 8"), "can't be read as YAML"),
        (("f.yaml", "chunk_size: !!python/object/apply:len [[1]]"), "python/object/apply"),
        (("f.yaml", "chunk_size:8"), "as in chunk_size: 256"),
        (lmcache(host_size="1GB"), "kvlift's own go in TOML"),
        (lmcache(max_local_cpu_size=20 * GIB), r"max_local_cpu_size.*not bytes; did you mean 20\?"),
        (lmcache(max_local_cpu_size="1,5"), "max_local_cpu_size.*number of GiB"),
        (lmcache(remote_url="mooncakestore://"), "names no master"),
        (lmcache(local_disk="s3://bucket/kv", max_local_disk_size=1), "local_disk.*not a URL"),
        (("f.json", '{"chunk_size": 8}'), "LMCache's keys.*suffix .yaml"),
        (("f.yaml", ALIASES), "aliases that expand"),
        (lmcache(extra_config="a"), "extra_config.*keys of its own"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, file, message):
    with pytest.raises(ConfigError, match=message) as error:
        read(*file)
    assert file[0] in str(error.value)


def says_only_printable_lines(read, name, content):
    try:
        lines = read(name, content, ranks=2).notices
    except ConfigError as error:
        lines = [str(error)]
    assert all(line.isprintable() for line in lines)


@pytest.mark.parametrize("sample", EXPECTED)
def test_any_damage_to_a_file_is_read_or_refused(read, sample):
    whole = (SAMPLES / sample).read_bytes()

    @given(st.integers(0, len(whole)), st.integers(0, 9), st.binary() | st.text('{}[]:,"&*!#-\n ').map(str.encode))
    def check(at, cut, noise):
        says_only_printable_lines(read, sample, whole[:at] + noise + whole[at + cut :])

    check()


@pytest.mark.parametrize(("sample", "dump"), [("vllm.json", json.dumps), ("lmcache.yaml", yaml.safe_dump)])
def test_any_value_of_any_key_is_read_or_refused(read, sample, dump):
    table = yaml.safe_load((SAMPLES / sample).read_bytes())
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
    values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.text(), scalars, max_size=2)

    @given(st.sampled_from(list(table)) | st.text(), values)
    def check(key, value):
        says_only_printable_lines(read, sample, dump(table | {key: value}))

    check()


def test_any_size_is_multiplied_exactly(read):
    @given(st.integers(MIB, 2**50), st.integers(1, 4096), st.integers(1, 16))
    def check(size, quarters, ranks):
        assert read(*mooncake(global_segment_size=size), ranks=ranks).cluster_segment_size == size * ranks
        assert read(*lmcache(max_local_cpu_size=quarters / 4), ranks=ranks).host_size == quarters * ranks * GIB // 4

    check()


def test_any_settings_survive_being_written_as_toml(read):
    paths = st.text(st.characters(codec="utf-8", exclude_characters="\0")).map("/{}x".format)
    options = {
        "host_size": st.just("auto") | st.integers(MIB, 2**50) | st.integers(1, 4096).map("{}GB".format),
        "pin_memory": st.booleans(),
        "disk_path": st.lists(paths, min_size=1, max_size=1),
        "max_age": st.floats(1, 1e9),
        "cluster_segment_size": st.sampled_from([0, "1.1GB"]),
        "cluster_staging_ratio": st.floats(0, 1, exclude_min=True),
        "cluster_device": st.sampled_from(["", "a,b"]),
        "cluster_deployment": st.text("aé\"\\'😀", min_size=1, max_size=64),
    }

    @given(st.fixed_dictionaries({"cluster_master": st.sampled_from([MASTER, "off"])}, optional=options))
    def check(keywords):
        settings = load_settings(keywords, {})
        assert read("kvlift.toml", to_toml(settings)) == settings

    check()
