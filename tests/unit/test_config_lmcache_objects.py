"""LMCache's S3 and folder remotes."""

import pytest
import yaml

from kvlift.config import load_settings
from kvlift.errors import ConfigError

KEYS = {"aws_access_key_id": "hunter2-id", "aws_secret_access_key": "hunter2/secret"}
VARIABLES = {
    "AWS_ENDPOINT_URL": "http://hunter2.invalid",
    "AWS_REGION": "eu-west-1",
    "AWS_ACCESS_KEY_ID": "hunter2-id",
    "AWS_SECRET_ACCESS_KEY": "hunter2/secret",
}


@pytest.fixture
def read(tmp_path):
    def load(url=None, extra=None, variables=VARIABLES, **keys):
        (tmp_path / "f.yaml").write_text(yaml.safe_dump({"remote_url": url, "extra_config": extra, **keys}))
        settings = load_settings({"config": tmp_path / "f.yaml"}, variables)
        assert "hunter2" not in f"{settings} {settings.notices} {settings.sources}"
        return settings

    return load


@pytest.mark.parametrize(
    ("url", "expected", "needs_endpoint"),
    [
        ("s3://kv.cache.s3.eu-west-1.amazonaws.com", "s3://kv.cache", False),
        ("S3://kvs.s3.amazonaws.com/", "s3://kvs", False),
        ("s3://kvs.s3-eu-west-1.amazonaws.com/a/b", "s3://kvs/a/b", False),
        ("s3://s3-kvs.s3.dualstack.eu-west-1.amazonaws.com", "s3://s3-kvs", False),
        ("s3://kvs--use1-az4--x-s3.s3express-use1-az4.us-east-1.amazonaws.com", "s3://kvs--use1-az4--x-s3", False),
        ("s3://s3.eu-west-1.amazonaws.com/kvs/a", "s3://kvs/a", False),
        ("s3://kvs/a", "s3://kvs/a", False),
        ("s3://kvs.hunter2.invalid", "s3://kvs", True),
        ("s3://kvs.hunter2:9000", "s3://kvs", True),
        ("s3://hunter2:8080/kvs", "s3://kvs", True),
        ("s3://me:hunter2/hunter2@127.0.0.1:8080/kvs/a", "s3://kvs/a", True),
    ],
)
def test_the_bucket_is_found_in_each_form_of_url(read, url, expected, needs_endpoint):
    settings = read(url, KEYS | {"s3_region": "eu-west-1"})
    (notice,) = settings.notices
    assert settings.object_url == expected
    assert f"is read as {expected}," in notice
    assert read(url, variables={}).object_url == (None if needs_endpoint else expected)


def test_the_tier_is_off_with_one_line_until_the_variables_are_set(read):
    extra = KEYS | {"s3_region": "eu-west-1", "disable_tls": True, "s3_enable_s3express": False, "s3_file_prefix": "a"}
    assert read("s3://kvs.hunter2.invalid", extra).object_url == "s3://kvs/a"
    for unset in [*([name] for name in VARIABLES), list(VARIABLES)]:
        settings = read("s3://kvs.hunter2.invalid", extra, VARIABLES | dict.fromkeys(unset, ""))
        (notice,) = settings.notices
        assert settings.object_url is None
        assert [name for name in VARIABLES if name in notice] == unset
    assert "AWS_ENDPOINT_URL to http://HOST" in notice


@pytest.mark.parametrize("url", ["s3://", "s3://hunter2:9000", "s3://127.0.0.1", "s3://kvs/a?token=hunter2"])
def test_a_url_without_a_buckets_name_is_unused(read, url):
    settings = read(url, KEYS)
    (notice,) = settings.notices
    assert settings.object_url is None
    assert "set object_url to s3://BUCKET" in notice


@pytest.mark.parametrize(
    ("url", "plugins", "extra", "expected", "notice"),
    [
        ("fs://localhost:0/mnt/my kv/", None, None, "file:///mnt/my kv", None),
        ("fs:///mnt/a, /mnt/b", None, None, "file:///mnt/a", "only the first"),
        ("fs://localhost:0", None, None, None, "names no folder"),
        (None, ["fs.Primary"], {"remote_storage_plugin.fs.Primary.base_path": "/mnt/a"}, "file:///mnt/a", None),
        (None, "fs", {"fs_base_path": "/mnt/a"}, "file:///mnt/a", None),
        (None, ["fs"], None, None, "without a base_path"),
        (None, ["redis"], None, None, "'redis', which is unsupported"),
        ("fs:///mnt/a", ["fs"], {"fs_base_path": "/mnt/b"}, "file:///mnt/a", "one object tier"),
    ],
)
def test_folders(read, url, plugins, extra, expected, notice):
    settings = read(url, extra, remote_storage_plugins=plugins)
    assert settings.object_url == expected
    assert notice in settings.notices[0] if notice else not settings.notices


def test_a_folder_can_stand_beside_mooncake(read):
    settings = read("mooncakestore://a:1", {"fs_base_path": "/mnt/a", "protocol": "tcp"}, remote_storage_plugins=["fs"])
    assert (settings.cluster_master, settings.object_url) == ("a:1", "file:///mnt/a")


@pytest.mark.parametrize("secret", ['"hunter2', "hunter2: hunter2", "[hunter2"])
def test_a_syntax_error_shows_no_secret(tmp_path, secret):
    (tmp_path / "f.yaml").write_text(f"remote_url: s3://kvs\nextra_config:\n  aws_secret_access_key: {secret}\n")
    with pytest.raises(ConfigError, match="line 3") as error:
        load_settings({"config": tmp_path / "f.yaml"}, {})
    assert "hunter2" not in str(error.value)
