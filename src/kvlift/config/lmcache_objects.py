"""LMCache's S3 and folder remotes, which become `object_url`.

Its S3 URL is a host's name, and the region and the keys stand in its `extra_config`. kvlift takes all but the bucket
from the AWS variables. No notice shows a host or a key.
"""

import os
import re
from typing import NamedTuple

from kvlift.config import values
from kvlift.config.foreign import ForeignSettings, KeyValues

_AWS_HOST = re.compile(r"(?:(?P<bucket>.+)\.)?s3(?:express)?(?:[.-][a-z\d-]+)*\.amazonaws\.com(?::443)?")
_IP_ADDRESS = re.compile(r"[\d.]+(?::\d+)?|\[.*")
_FOLDER_URL = re.compile(r"fs://[^/]*(?P<paths>[^?#]*)", re.IGNORECASE)
_ENDPOINT_VARIABLES = {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"}
_REGION_VARIABLES = {"AWS_REGION", "AWS_DEFAULT_REGION"}
_DEFAULT_REGION = "us-east-1"
_PLUGINS = "remote_storage_plugins"


class _S3Location(NamedTuple):
    path: str
    """The bucket, and then any prefix. Empty if the URL names no bucket."""
    needs_endpoint: bool


def read_s3_url(url: str, extra: KeyValues, foreign: ForeignSettings) -> None:
    """The tier stays off until the variables are set. Without its endpoint, KV might go to a stranger's bucket."""
    location = _parse_s3_url(url)
    prefix = str(extra.pop("s3_file_prefix", "")).strip("/")
    missing_variables = _missing_variables(location, extra, foreign)
    try:
        object_url = values.object_url(f"s3://{location.path}/{prefix}")
    except ValueError:
        advice = "set object_url to s3://BUCKET/PREFIX, and AWS_ENDPOINT_URL to the service"
        foreign.add_notice("remote_url", f"is unused, since kvlift finds no bucket's name in it: {advice}")
        return
    if missing_variables:
        foreign.add_notice("remote_url", f"is unused until you set {', '.join(missing_variables)}")
        return
    foreign.add_setting("object_url", "remote_url", object_url)
    foreign.add_notice(
        "remote_url", f"is read as {object_url}, with the endpoint, region and keys of the AWS_ variables alone"
    )


def read_folder_url(url: str, foreign: ForeignSettings) -> None:
    """LMCache wants a host and a port before the path, and ignores them."""
    match = _FOLDER_URL.match(url)
    assert match
    if match["paths"].strip("/"):
        _add_folder("remote_url", match["paths"], foreign)
    else:
        foreign.add_notice("remote_url", "is unused, since it names no folder: write fs://localhost:0/shared/folder")


def read_plugins(table: KeyValues, extra: KeyValues, foreign: ForeignSettings) -> None:
    """A plugin's name is its type, or TYPE.INSTANCE."""
    for plugin in values.as_list(table.pop(_PLUGINS, [])):
        name = str(plugin).strip().lower()
        if name.partition(".")[0] != "fs":
            foreign.add_notice(_PLUGINS, f"has {name!r:.80}, which is unsupported: kvlift reads only fs")
            continue
        key = f"remote_storage_plugin.{name}.base_path"
        if key not in extra:
            key = "fs_base_path"
        if key not in extra:
            foreign.add_notice(_PLUGINS, f"has {name!r:.80}, which is unused without a base_path in extra_config")
        elif "object_url" in foreign.entries:
            foreign.add_notice(_PLUGINS, f"has {name!r:.80}, which is unused: kvlift has one object tier")
        else:
            _add_folder(key, extra.pop(key), foreign)


def _add_folder(key: str, paths: object, foreign: ForeignSettings) -> None:
    first, *others = foreign.parse(key, paths, values.folders)
    foreign.add_setting("object_url", key, f"file://{os.fspath(first)}")
    if others:
        foreign.add_notice(key, "has several folders: kvlift uses only the first")


def _parse_s3_url(url: str) -> _S3Location:
    # A secret may hold slashes, so all before the last @ goes.
    host, _, path = url[len("s3://") :].rpartition("@")[2].partition("/")
    host = host.lower()
    path = path.strip("/")
    aws_host = _AWS_HOST.fullmatch(host)
    if aws_host:
        return _S3Location(f"{aws_host['bucket'] or ''}/{path}".strip("/"), needs_endpoint=False)
    if "." not in host and ":" not in host:
        return _S3Location(f"{host}/{path}".strip("/"), needs_endpoint=False)
    if path or "." not in host or _IP_ADDRESS.fullmatch(host):
        return _S3Location(path, needs_endpoint=True)
    return _S3Location(host.partition(".")[0], needs_endpoint=True)


def _missing_variables(location: _S3Location, extra: KeyValues, foreign: ForeignSettings) -> list[str]:
    """Remove the keys for which kvlift has variables from `extra`, and describe those that are not set."""
    is_plain_http = foreign.parse("disable_tls", extra.pop("disable_tls", False), values.boolean)
    is_express = foreign.parse("s3_enable_s3express", extra.pop("s3_enable_s3express", False), values.boolean)
    region = str(extra.pop("s3_region", _DEFAULT_REGION)).strip()
    given_variables = {name for name, value in foreign.environ.items() if value.strip()}
    missing = []
    # AWS itself is never reached without TLS.
    if (location.needs_endpoint or is_plain_http) and given_variables.isdisjoint(_ENDPOINT_VARIABLES):
        scheme = "http" if is_plain_http else "https"
        missing.append(f"AWS_ENDPOINT_URL to {scheme}://HOST without the bucket's name")
    if region != _DEFAULT_REGION and given_variables.isdisjoint(_REGION_VARIABLES):
        missing.append("AWS_REGION to the file's s3_region")
    if is_express and "AWS_S3_EXPRESS" not in given_variables:
        missing.append("AWS_S3_EXPRESS to true")
    for key in ("aws_access_key_id", "aws_secret_access_key"):
        if extra.pop(key, None) and key.upper() not in given_variables:
            missing.append(f"{key.upper()} to the file's {key}")
    return missing
