"""Merging the sources of settings. The first that gives a setting wins:

keywords, `KVLIFT_*` variables, kvlift's TOML, vLLM's variables, another program's file named by `config`, and the
file of MOONCAKE_CONFIG_PATH. That variable may be set for another program, so it joins no pool:
that takes a cluster_master, from kvlift's settings or the file of `config`.
"""

import json
import logging
import os
from collections.abc import Mapping
from functools import cache
from typing import Any

from kvlift.config.cluster import cluster_notices, settle_cluster
from kvlift.config.entries import Entry, parse_entries
from kvlift.config.files import File, read_file
from kvlift.config.foreign import Engine
from kvlift.config.settings import SETTINGS_WITH_CONFIG, Settings
from kvlift.config.values import LEAST_DISK
from kvlift.config.variables import MOONCAKE_FILE, inherited_file, own_variables, vllm_variables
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
    """A keyword of None is not given; a bad value fails even if overridden.

    `ranks`, the engine's workers on this host, and `engine` turn the sizes in other programs' files into a host's.
    """
    notices: list[str] = []
    named = (Entry(key, value, source) for key, value in keywords.items())
    own = parse_entries(own_variables(environ, notices), SETTINGS_WITH_CONFIG)
    own |= parse_entries(named, SETTINGS_WITH_CONFIG)
    config = own.pop("config", None)
    file = read_file(config.value, config.source, ranks, engine) if config else File("toml", {}, [])
    notices += file.notices
    own, foreign = (file.given | own, {}) if file.format == "toml" else (own, file.given)

    master = (foreign | own).get("cluster_master")
    if not master and environ.get(MOONCAKE_FILE):
        notices.append(
            f"{MOONCAKE_FILE} is set, but kvlift joins that pool only when asked: "
            f'set KVLIFT_CONFIG="${MOONCAKE_FILE}" to join, or KVLIFT_CLUSTER_MASTER=off to end this warning'
        )
    if master and master.value:
        # Two Mooncake files may describe two pools, so they are never mixed.
        if file.format != "json":
            inherited = inherited_file(environ, notices, ranks, engine)
            if not (theirs := inherited.get("cluster_master")) or theirs.value == master.value:
                foreign = inherited | foreign
            else:
                notices.append(f"{theirs} is another pool than {master}, so that file is unused")
        foreign |= vllm_variables(environ)
        notices += cluster_notices(foreign, own)
    notices = [*map(without_secrets, notices)]
    # Before the checks, as a notice may explain why one fails.
    for notice in notices:
        _warn_once(notice)

    given = settle_cluster(foreign | own)
    _check_disk(given)
    return Settings(
        **{name: entry.value for name, entry in given.items()},
        sources={name: entry.source for name, entry in given.items()},
        notices=tuple(notices),
    )


def _check_disk(given: Mapping[str, Entry]) -> None:
    size, folders = given.get("disk_size"), given.get("disk_path")
    if not size or not size.value:
        return
    if not folders:
        raise ConfigError(f"{size} needs a disk_path: name a folder")
    if size.value < LEAST_DISK * len(folders.value):
        raise ConfigError(f"{size} must be at least 8MB for each folder")


@cache
def _warn_once(notice: str) -> None:
    logging.getLogger("kvlift").warning("%s", notice)


def for_engine(keywords: Mapping[str, object]) -> Any:
    """The keywords that are given, checked, as the plain JSON that an engine's arguments can carry."""
    load_settings(keywords)
    for key, value in keywords.items():
        if isinstance(value, str) and setting_without_secrets(key, value) != value:
            raise ConfigError(
                f"{key} holds a password or token, and an engine logs its arguments: "
                f"give it as KVLIFT_{key.upper()}, or in the file of `config`"
            )
    return json.loads(json.dumps({key: value for key, value in keywords.items() if value is not None}, default=str))
