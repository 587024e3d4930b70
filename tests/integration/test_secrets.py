"""Passwords and tokens in URLs are in no output."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from kvlift import ConfigError
from kvlift.cli import app
from kvlift.config import load_settings
from kvlift.engines.vllm import transfer_config
from kvlift.store.names import shown_name
from kvlift.tiers.cluster.options import ClusterOptions
from kvlift.urls import without_secrets

CLUSTER = ["--cluster-master", "etcd://me:hunter2@a:1", "--cluster-metadata", "redis://:hunter2@a:2"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://hunter2@hub/org/m", "https://***@hub/org/m"),
        ("https://hunter2:x-oauth-basic@hub/m@v1", "https://***@hub/m@v1"),
        ("redis://:a/hunter2@b@host:1", "redis://***@host:1"),
        ("s3://b/m?revision=3&sig=hunter2#access_token=hunter2", "s3://b/m?revision=3&sig=***#access_token=***"),
        ("https://hub/m?hunter2", "https://hub/m?***"),
        ("can't use 'a://b:1' or 'c://d:hunter2@e?k=hunter2': why?", "can't use 'a://b:1' or 'c://***@e?k=***': why?"),
        (f"https://{'hunter2' * 1000}@hub", "https://***@hub"),
    ],
    ids=lambda value: value[:40],
)
def test_a_models_name_shows_no_secret(url, shown):
    assert shown_name(url) == shown_name(shown) == shown


@given(st.lists(st.sampled_from(["://", *"a1:/@?#&= "])).map("".join))
def test_text_without_a_url_stays_as_it_is(text):
    assert without_secrets(text).partition("://")[0] == text.partition("://")[0]


@pytest.mark.parametrize("piece", ["://", "://a:", "@", "?a", ":"])
def test_a_long_name_takes_little_time(piece):
    start = time.process_time()
    without_secrets(f"a://{piece * 20_000}")
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["config", *CLUSTER],
        ["config", "--json", *CLUSTER],
        ["config", "--toml", *CLUSTER],
        ["run", "--print", "--", "vllm", "serve", "s3://b/m?sig=hunter2"],
    ],
)
def test_commands_print_none(arguments):
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert "***" in output
    assert "hunter2" not in output


@pytest.mark.parametrize("key", ["cluster_master", "cluster_hostname", "disk_path", "config"])
def test_errors_show_none(key):
    with pytest.raises(ConfigError, match=r"\*\*\*@host") as error:
        load_settings({key: f"https://me:{'hunter2' * 20}@host"}, {})
    assert "hunter2" not in str(error.value)


def test_the_line_at_start_shows_none():
    options = ClusterOptions.of(load_settings({"cluster_master": CLUSTER[1]}, {}))
    assert "etcd://***@a:1" in options.topology


def test_an_engines_arguments_take_none():
    with pytest.raises(ConfigError, match="give it as KVLIFT_CLUSTER_MASTER"):
        transfer_config(cluster_master=CLUSTER[1])


def test_a_masked_address_is_not_used():
    with pytest.raises(ConfigError, match=r"in place of \*\*\*"):
        load_settings({"cluster_master": without_secrets(CLUSTER[1])}, {})


@pytest.mark.parametrize("key", ["cluster_master", "cluster_metadata"])
@pytest.mark.parametrize(
    "address",
    [
        "redis://u:12/hunter2@127.0.0.1:1",
        "u:hunter2@127.0.0.1:2379",
        "etcd://hunter2/hunter2@h",
        "redis://u:hunter2 hunter2@h:1",
        "redis://u:1/hunter2?hunter2@h:1",
        "redis://h:1?token=hunter2@hunter2",
    ],
)
def test_a_clusters_address_shows_nothing_before_its_last_at_sign(key, address):
    settings = {"cluster_master": "127.0.0.1:1", key: address}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    for form in ([], ["--json"], ["--toml"]):
        result = CliRunner().invoke(app, ["config", *form, *flags])
        said = f"{result.output} {result.exception}"
        assert "***" in said
        assert "hunter2" not in said
    with pytest.raises(ConfigError) as error:
        transfer_config(**settings)
    assert "hunter2" not in str(error.value)
