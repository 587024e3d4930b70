import json
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlift.config import MAX_FILE_SIZE, SETTINGS, Settings, load_settings
from kvlift.errors import ConfigError
from kvlift.units import GIB, MIB
from tests.support import ROOT

DOC = ROOT / "docs/settings.md"
SAMPLE = 'host_size = "8GB"\nchunk_tokens = 256\npacking = "on"\npin_memory = false\n'


@pytest.fixture
def file(tmp_path):
    return tmp_path / "kvlift.toml"


@pytest.fixture
def from_file(file):
    def load(content):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings({"config": file}, {})

    return load


@pytest.fixture(params=["keyword", "KVLIFT_", "kvlift.toml"])
def source(request):
    """Each source in turn, as errors name it."""
    return request.param


@pytest.fixture
def load(source, from_file):
    return {
        "keyword": lambda key, value: load_settings({key: value}, {}),
        "KVLIFT_": lambda key, value: load_settings({}, {f"KVLIFT_{key.upper()}": str(value)}),
        "kvlift.toml": lambda key, value: from_file(f"{key} = {json.dumps(value)}"),
    }[source]


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("host_size", ["4GB", "4gb", "4 GB", "4G", "4GiB", "4Gi", "4294967296", 4294967296], 4 * GIB),
        ("host_size", ["1MB", MIB], MIB),
        ("host_size", ["auto", "AUTO"], None),
        ("chunk_tokens", [256, "256", " 256 "], 256),
        ("pin_memory", [True, 1, "true", "True", "1", "yes", "on"], True),
        ("pin_memory", [False, 0, "false", "False", "0", "no", "off"], False),
        ("packing", ["on", "ON", True, "yes", 1], "on"),
        ("packing", ["off", False, "false", 0], "off"),
        ("packing", ["auto", "Auto"], "auto"),
        ("store", ["~/Store.sock"], Path.home() / "Store.sock"),
    ],
)
def test_every_source_reads_a_value_the_same_way(load, key, values, expected):
    """Case 34."""
    for value in values:
        assert load(key, value) == Settings(**{key: expected})


@pytest.mark.parametrize(
    ("key", "values", "fix"),
    [
        ("host_size", ["-5", "", "GB", True, ["8GB"]], 'such as "8GB"'),
        ("host_size", [4, "4"], 'did you mean "4GB"'),
        ("host_size", [0, "0GB"], "always needs host memory"),
        ("host_size", ["512KB"], 'at least "1MB"'),
        ("chunk_tokens", [0, -1, 65537, 1.5, True, "64k"], "from 1 to 65536"),
        ("pin_memory", ["flase", "", 2], "true or false"),
        ("packing", ["lossy"], '"auto", "on" or "off"'),
        ("store", ["", "a\0b"], "write a path"),
    ],
)
def test_a_bad_value_names_its_key_its_source_and_the_fix(load, source, key, values, fix):
    for value in values:
        with pytest.raises(ConfigError, match=f"^{key} from .*{source}.*{fix}"):
            load(key, value)


@pytest.mark.parametrize("key", ["host_szie", "hostsize", "host-size"])
def test_a_misspelt_key_gets_a_suggestion(load, source, key):
    with pytest.raises(ConfigError, match=r"(?i)did you mean (KVLIFT_)?host_size\?") as error:
        load(key, "8GB")
    assert source in str(error.value)


def test_a_key_like_no_other_gets_the_list_of_settings():
    with pytest.raises(ConfigError, match=r"'colour'.* host_size, chunk_tokens"):
        load_settings({"colour": None}, {})


def test_variables_injected_by_kubernetes_cost_one_warning(caplog):
    names = ["SERVICE_HOST", "SERVICE_PORT", "PORT", "PORT_80_TCP_ADDR", "STORE_PORT", "STORE_SERVICE_HOST"]
    names += ["CLUSTER_MASTER_PORT"]
    assert load_settings({}, {f"KVLIFT_{name}": "80" for name in names}) == Settings()
    [record] = caplog.records
    assert (record.name, record.levelname) == ("kvlift", "WARNING")
    assert "'KVLIFT_STORE_PORT' (did you mean KVLIFT_STORE?)" in record.message


def test_keywords_beat_variables_which_beat_the_file(file):
    file.write_text(SAMPLE)
    environ = {"KVLIFT_CONFIG": str(file), "KVLIFT_HOST_SIZE": "2GB", "KVLIFT_CHUNK_TOKENS": "32"}
    settings = load_settings({"host_size": "auto", "chunk_tokens": None, "config": None}, environ)
    assert settings == Settings(host_size=None, chunk_tokens=32, packing="on", pin_memory=False)
    assert settings.sources == {
        "host_size": "a keyword",
        "chunk_tokens": "KVLIFT_CHUNK_TOKENS",
        "packing": f"the file '{file}'",
        "pin_memory": f"the file '{file}'",
    }


def test_the_config_keyword_beats_its_variable(file):
    file.write_text("chunk_tokens = 16")
    assert load_settings({"config": file}, {"KVLIFT_CONFIG": f"{file}.missing"}).chunk_tokens == 16


def test_a_bad_value_fails_even_when_overridden():
    with pytest.raises(ConfigError, match="KVLIFT_PIN_MEMORY"):
        load_settings({"pin_memory": True}, {"KVLIFT_PIN_MEMORY": "flase"})


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "  # note\n\n"),
        'HOST_SIZE="8gb"\nChunk_Tokens="256"\nPACKING="ON"\nPin_Memory="False"',
    ],
    ids=["bom", "crlf", "comments", "case and quotes"],
)
def test_a_file_reads_the_same_however_it_was_saved(from_file, text):
    assert from_file(text) == Settings(host_size=8 * GIB, chunk_tokens=256, packing="on", pin_memory=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nhost_size = 8GB", "line 2"),
        ('host_size = "1GB" (1024MB)', "line 1"),
        ("\n\nhost_size =", "line 3"),
        ("pin_memory = False", "line 1.*pin_memory = false"),
        ('host_size = "1GB"\nHOST_SIZE = "2GB"', "given twice"),
        ("[kvlift]\n" + SAMPLE, "top level"),
        ('config = "other.toml"', "unknown setting 'config'"),
        (SAMPLE.encode("utf-16"), "save it as UTF-8"),
        pytest.param("store = " + "[" * 5000, "not valid TOML", id="nested"),
        pytest.param("#" * (MAX_FILE_SIZE + 1), r"limit of 64\.00 KiB", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(from_file, file, content, message):
    with pytest.raises(ConfigError, match=message) as error:
        from_file(content)
    assert str(file) in str(error.value)


@pytest.mark.parametrize(
    ("make", "message"),
    [(os.mkfifo, "not a regular file"), (os.mkdir, "not a regular file"), (lambda _: None, "No such file")],
    ids=["fifo", "folder", "missing"],
)
def test_what_is_not_a_file_is_refused_without_waiting(file, make, message):
    make(file)
    with pytest.raises(ConfigError, match=f"KVLIFT_CONFIG.*kvlift.toml.*{message}"):
        load_settings({}, {"KVLIFT_CONFIG": str(file)})


@pytest.mark.parametrize("key", SETTINGS)
@given(value=st.text() | st.text("0123456789.eGB\n\x1b") | st.integers() | st.floats() | st.binary())
def test_any_value_is_read_or_refused_in_one_printable_line(key, value):
    message = key
    try:
        load_settings({key: value}, {})
    except ConfigError as error:
        message = str(error)
    assert message.startswith(key)
    assert message.isprintable()


def test_any_file_is_read_or_refused(from_file):
    @given(st.binary() | st.builds("{} = {}".format, st.sampled_from(list(SETTINGS)), st.text()))
    def check(content):
        with suppress(ConfigError):
            from_file(content)

    check()


def test_every_source_returns_any_valid_number_unchanged(load):
    @given(st.integers(MIB, 2**62), st.integers(1, 65536))
    def check(size, tokens):
        assert load("host_size", size).host_size == size
        assert load("chunk_tokens", tokens).chunk_tokens == tokens

    check()


def test_the_documented_table_matches_the_declarations():
    rows = re.findall(r"^\| `(\w+)` \| (.+) \| (.+) \|$", DOC.read_text("utf-8"), re.MULTILINE)
    assert {name: text for name, _, text in rows} == {name: entry.help for name, entry in SETTINGS.items()}
    for name, default, _ in rows:
        actual = getattr(Settings(), name)
        assert actual in (None, ()) if default == "none" else actual == SETTINGS[name].parse(default)
