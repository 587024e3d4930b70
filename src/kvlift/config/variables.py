"""Settings from the environment: kvlift's variables, and those that were set for Mooncake or vLLM."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from kvlift.config.cluster import resolve_cluster_settings
from kvlift.config.entries import TYPO_SIMILARITY, Entries, SettingEntry, closest_name
from kvlift.config.files import read_small_file
from kvlift.config.foreign import Engine, ForeignSettings
from kvlift.config.mooncake import read_mooncake
from kvlift.config.settings import SETTINGS, SETTINGS_WITH_CONFIG
from kvlift.errors import ConfigError

MOONCAKE_FILE_VARIABLE = "MOONCAKE_CONFIG_PATH"

_PREFIX = "KVLIFT_"
_SET_BY_KUBERNETES = re.compile(r"_(port|service_host)(_|$)")
"""Part of the variables that Kubernetes sets for a service such as kvlift-cluster-master."""
_SETTING_BY_VLLM_VARIABLE = {
    "MOONCAKE_PREFERRED_SEGMENT": "cluster_preferred_segment",
    "MOONCAKE_REQUESTER_LOCAL_HOSTNAME": "cluster_hostname",
    "VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO": "cluster_staging_ratio",
    "VLLM_MOONCAKE_STORE_TIER_LOG": "cluster_tier_log",
}


def kvlift_variables(environ: Mapping[str, str], notices: list[str]) -> Iterator[SettingEntry]:
    """The `KVLIFT_*` variables, not yet parsed.

    An unknown one is an error only if it looks like a typo, and otherwise gets a notice. The reason is that Kubernetes
    sets KVLIFT_PORT and more if a service is called kvlift.
    """
    ignored = []
    for variable, value in sorted(environ.items()):
        if not variable.upper().startswith(_PREFIX):
            continue
        name = variable[len(_PREFIX) :].lower()
        if name in SETTINGS_WITH_CONFIG:
            yield SettingEntry(name, value, variable)
            continue
        description = repr(variable)
        closest = closest_name(name, SETTINGS_WITH_CONFIG)
        if closest:
            description += f" (did you mean {_PREFIX}{closest.upper()}?)"
        if closest_name(name, SETTINGS_WITH_CONFIG, TYPO_SIMILARITY) and not _SET_BY_KUBERNETES.search(name):
            raise ConfigError(f"unknown variable {description}")
        ignored.append(description)
    if ignored:
        notices.append(f"ignoring variables that are not kvlift settings: {', '.join(ignored)}")


def vllm_variables(environ: Mapping[str, str]) -> Entries:
    """The settings that the variables of vLLM's Mooncake connector give."""
    entries = {}
    for variable, name in _SETTING_BY_VLLM_VARIABLE.items():
        value = environ.get(variable, "").strip()
        if value:
            entries[name] = SettingEntry(name, value, variable).parsed(SETTINGS[name].parse)
    return entries


def read_inherited_mooncake_file(
    environ: Mapping[str, str], notices: list[str], ranks: int, engine: Engine | None
) -> Entries:
    """The settings in the file of MOONCAKE_CONFIG_PATH.

    That file may be meant for another program, so no fault in it stops kvlift: it is used whole or not at all.
    """
    path = environ.get(MOONCAKE_FILE_VARIABLE)
    if not path:
        return {}
    foreign = ForeignSettings(f"the file {path!r} of {MOONCAKE_FILE_VARIABLE}", ranks, engine)
    try:
        read_mooncake(read_small_file(Path(path)), foreign)
        resolve_cluster_settings(foreign.entries)
    except OSError as error:
        notices.append(f"ignoring {MOONCAKE_FILE_VARIABLE}: can't read {path!r}: {error.strerror or error}")
        return {}
    except ConfigError as error:
        notices.append(f"ignoring {MOONCAKE_FILE_VARIABLE}: {error}")
        return {}
    notices += foreign.notices
    return foreign.entries
