"""Merging the sources of settings."""

import logging
import os
from collections.abc import Iterator, Mapping

from kvlift.config.cluster import settle_cluster
from kvlift.config.entries import Entry, closest, parse_entries
from kvlift.config.files import read_file
from kvlift.config.settings import SETTINGS, SETTINGS_WITH_CONFIG, Settings
from kvlift.config.values import LEAST_DISK
from kvlift.errors import ConfigError

_PREFIX = "KVLIFT_"
_NEAR_MISS = 0.8  # difflib's ratio: HOST_SZIE is above it, and Kubernetes' STORE_PORT below

_log = logging.getLogger("kvlift")


def load_settings(
    keywords: Mapping[str, object], environ: Mapping[str, str] = os.environ, source: str = "a keyword"
) -> Settings:
    """Merge the three sources. A keyword of None is not given; a bad value fails even if overridden."""
    named = (Entry(key, value, source) for key, value in keywords.items())
    given = parse_entries(_variables(environ), SETTINGS_WITH_CONFIG) | parse_entries(named, SETTINGS_WITH_CONFIG)
    if config := given.pop("config", None):
        given = parse_entries(read_file(config.value, config.source), SETTINGS) | given
    given = settle_cluster(given)
    settings = Settings(
        **{name: entry.value for name, entry in given.items()},
        sources={name: entry.source for name, entry in given.items()},
    )
    if settings.disk_size and not settings.disk_path:
        raise ConfigError(f"disk_size from {settings.sources['disk_size']} needs a disk_path: name a folder")
    if settings.disk_size and settings.disk_size < LEAST_DISK * len(settings.disk_path or ()):
        raise ConfigError(f"disk_size from {settings.sources['disk_size']} must be at least 8MB for each folder")
    return settings


def _variables(environ: Mapping[str, str]) -> Iterator[Entry]:
    """Kubernetes sets KVLIFT_PORT and more beside a service of that name, so only near misses may fail."""
    ignored = []
    for variable, value in sorted(environ.items()):
        if not variable.upper().startswith(_PREFIX):
            continue
        name = variable[len(_PREFIX) :].lower()
        close = closest(name, SETTINGS_WITH_CONFIG)
        hint = f" (did you mean {_PREFIX}{close.upper()}?)" if close else ""
        if name in SETTINGS_WITH_CONFIG:
            yield Entry(name, value, variable)
        elif closest(name, SETTINGS_WITH_CONFIG, _NEAR_MISS):
            raise ConfigError(f"unknown variable {variable!r}{hint}")
        else:
            ignored.append(f"{variable!r}{hint}")
    if ignored:
        _log.warning("ignoring variables that are not kvlift settings: %s", ", ".join(ignored))
