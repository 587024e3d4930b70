"""Settings from the environment: kvlift's variables, and those that were set for Mooncake or vLLM."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from kvlift.config.cluster import settle_cluster
from kvlift.config.entries import NEAR_MISS, Entry, closest
from kvlift.config.files import read_small_file
from kvlift.config.foreign import Engine, Reading
from kvlift.config.mooncake import read_mooncake
from kvlift.config.settings import SETTINGS, SETTINGS_WITH_CONFIG
from kvlift.errors import ConfigError

MOONCAKE_FILE = "MOONCAKE_CONFIG_PATH"

_PREFIX = "KVLIFT_"
# What Kubernetes sets beside a service such as kvlift-cluster-master.
_INJECTED = re.compile(r"_(port|service_host)(_|$)")
_VLLM = {
    "MOONCAKE_PREFERRED_SEGMENT": "cluster_preferred_segment",
    "MOONCAKE_REQUESTER_LOCAL_HOSTNAME": "cluster_hostname",
    "VLLM_MOONCAKE_DISK_STAGING_USABLE_RATIO": "cluster_staging_ratio",
    "VLLM_MOONCAKE_STORE_TIER_LOG": "cluster_tier_log",
}


def own_variables(environ: Mapping[str, str], notices: list[str]) -> Iterator[Entry]:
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
        elif closest(name, SETTINGS_WITH_CONFIG, NEAR_MISS) and not _INJECTED.search(name):
            raise ConfigError(f"unknown variable {variable!r}{hint}")
        else:
            ignored.append(f"{variable!r}{hint}")
    if ignored:
        notices.append(f"ignoring variables that are not kvlift settings: {', '.join(ignored)}")


def vllm_variables(environ: Mapping[str, str]) -> dict[str, Entry]:
    return {
        name: Entry(name, value, variable).parsed(SETTINGS[name].parse)
        for variable, name in _VLLM.items()
        if (value := environ.get(variable, "").strip())
    }


def inherited_file(
    environ: Mapping[str, str], notices: list[str], ranks: int, engine: Engine | None
) -> dict[str, Entry]:
    """The file may be meant for another program, so no fault in it stops kvlift: it is used whole or not at all."""
    if not (path := environ.get(MOONCAKE_FILE)):
        return {}
    reading = Reading(f"the file {path!r} of {MOONCAKE_FILE}", ranks, engine)
    try:
        read_mooncake(read_small_file(Path(path)), reading)
        settle_cluster(reading.given)
    except OSError as error:
        notices.append(f"ignoring {MOONCAKE_FILE}: can't read {path!r}: {error.strerror or error}")
    except ConfigError as error:
        notices.append(f"ignoring {MOONCAKE_FILE}: {error}")
    else:
        notices += reading.notices
        return reading.given
    return {}
