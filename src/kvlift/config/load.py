"""Merging the sources of settings. The first of these that gives a setting wins:

1. keywords or flags
2. `KVLIFT_*` variables
3. kvlift's TOML
4. vLLM's variables for Mooncake
5. another program's file, named by `config`
6. the file of MOONCAKE_CONFIG_PATH

Below, the first three are called native and the others foreign. MOONCAKE_CONFIG_PATH may be set for another program,
so it alone never makes kvlift join a pool. That takes a cluster_master, from a native source or the file of `config`.
"""

import json
import logging
import os
from collections.abc import Mapping
from functools import cache
from typing import Any

from kvlift.config.cluster import cluster_notices, resolve_cluster_settings
from kvlift.config.entries import Entries, SettingEntry, parse_entries
from kvlift.config.files import SettingsFile, read_settings_file
from kvlift.config.foreign import Engine
from kvlift.config.settings import SETTINGS_WITH_CONFIG, Settings
from kvlift.config.values import MIN_DISK_SIZE
from kvlift.config.variables import (
    MOONCAKE_FILE_VARIABLE,
    kvlift_variables,
    read_inherited_mooncake_file,
    vllm_variables,
)
from kvlift.errors import ConfigError
from kvlift.urls import setting_without_secrets, without_secrets


def load_settings(
    keywords: Mapping[str, object],
    environ: Mapping[str, str] = os.environ,
    source: str = "a keyword",
    *,
    ranks: int = 1,
    engine: Engine | None = None,
) -> Settings:
    """Merge and check all sources. A keyword of None is not given, and a bad value fails even if it is overridden.

    `source` is what errors call the keywords. `ranks`, the engine's workers on this host, and `engine` turn the
    sizes in other programs' files into sizes for the host.
    """
    notices: list[str] = []
    native = parse_entries(kvlift_variables(environ, notices), SETTINGS_WITH_CONFIG)
    keyword_entries = [SettingEntry(key, value, source) for key, value in keywords.items()]
    native |= parse_entries(keyword_entries, SETTINGS_WITH_CONFIG)

    file = SettingsFile("toml", {}, [])
    config = native.pop("config", None)
    if config:
        file = read_settings_file(config.value, config.source, ranks, engine, environ)
    notices += file.notices
    foreign: Entries = {}
    if file.format == "toml":
        native = file.entries | native
    else:
        foreign = file.entries

    master = (foreign | native).get("cluster_master")
    if not master and environ.get(MOONCAKE_FILE_VARIABLE):
        notices.append(
            f"{MOONCAKE_FILE_VARIABLE} is set, but kvlift joins that pool only when asked: "
            f'set KVLIFT_CONFIG="${MOONCAKE_FILE_VARIABLE}" to join, or KVLIFT_CLUSTER_MASTER=off to end this warning'
        )
    if master and master.value:
        # Two Mooncake files may describe two pools, so they are never mixed.
        if file.format != "json":
            foreign = _inherited_entries(master, environ, notices, ranks, engine) | foreign
        foreign |= vllm_variables(environ)
        notices += cluster_notices(foreign, native)

    # Notices are logged before the checks, since one may explain why a check fails.
    notices = [without_secrets(notice) for notice in notices]
    for notice in notices:
        _warn_once(notice)
    given = resolve_cluster_settings(foreign | native)
    _check_disk(given)
    if "object_size" in given and "object_url" not in given:
        raise ConfigError(f"{given['object_size']} needs an object_url: name a bucket or a shared folder")
    return Settings(
        **{name: entry.value for name, entry in given.items()},
        sources={name: entry.source for name, entry in given.items()},
        notices=tuple(notices),
    )


def to_engine_arguments(keywords: Mapping[str, object]) -> Any:
    """Check the keywords, and return those that are given as the plain JSON that an engine's arguments can carry."""
    load_settings(keywords)
    given = {key: value for key, value in keywords.items() if value is not None}
    for key, value in given.items():
        if isinstance(value, str) and setting_without_secrets(key, value) != value:
            raise ConfigError(
                f"{key} holds a password or token, and an engine logs its arguments: "
                f"give it as KVLIFT_{key.upper()}, or in the file of `config`"
            )
    return json.loads(json.dumps(given, default=str))


def _inherited_entries(
    master: SettingEntry, environ: Mapping[str, str], notices: list[str], ranks: int, engine: Engine | None
) -> Entries:
    """The settings in the file of MOONCAKE_CONFIG_PATH, unless it describes another pool than `master`'s."""
    inherited = read_inherited_mooncake_file(environ, notices, ranks, engine)
    inherited_master = inherited.get("cluster_master")
    if inherited_master and inherited_master.value != master.value:
        notices.append(f"{inherited_master} is another pool than {master}, so that file is unused")
        return {}
    return inherited


def _check_disk(given: Entries) -> None:
    size = given.get("disk_size")
    if not size or not size.value:
        return
    folders = given.get("disk_path")
    if not folders:
        raise ConfigError(f"{size} needs a disk_path: name a folder")
    if size.value < MIN_DISK_SIZE * len(folders.value):
        raise ConfigError(f"{size} must be at least 8MB for each folder")


@cache
def _warn_once(notice: str) -> None:
    logging.getLogger("kvlift").warning("%s", notice)
