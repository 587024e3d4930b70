"""LMCache's YAML. Its sizes are for each rank that stores KV, and a bare number there counts GiB.

Each `_read_*` function removes the keys that it handles from `table`, the file's top level, and from `extra`, its
`extra_config`. The keys that are left at the end are reported as unused.
"""

import re
from urllib.parse import parse_qs

import yaml

from kvlift.config import values
from kvlift.config.foreign import ForeignSettings, KeyValues, unique_keys
from kvlift.config.lmcache_objects import read_folder_url, read_plugins, read_s3_url
from kvlift.config.mooncake import read_mooncake_keys
from kvlift.config.yaml_files import parse_yaml
from kvlift.errors import ConfigError
from kvlift.units import GIB, MIB, format_size, parse_size

_KNOWN_KEYS = {
    "cache_policy",
    "chunk_size",
    "extra_config",
    "local_cpu",
    "local_device",
    "local_disk",
    "max_local_cache_size",
    "max_local_cpu_size",
    "max_local_disk_size",
    "remote_serde",
    "remote_storage_plugins",
    "remote_url",
    "save_decode_cache",
}
_FIRST_RANK_ONLY = "save_only_first_rank"
_FIRST_RANK_SIZE = "first_rank_max_local_cpu_size"
_STAGING_BYTES = 256 * MIB
"""A rank's host memory when the file wants no host cache and gives no size."""
_MAX_GIB = 2**20
"""A bare number this large can only have been meant as bytes."""
_MOONCAKE_URL = re.compile(r"mooncakestore://(?P<master>[^/?]*)[^?]*(?:\?(?P<query>.*))?", re.IGNORECASE)
_FILE_SCHEME = re.compile(r"^\s*file:(//)?", re.IGNORECASE)


def read_lmcache(data: bytes, foreign: ForeignSettings) -> None:
    table = _parse_table(data, foreign.source)
    extra = table.pop("extra_config", {})
    if not isinstance(extra, dict):
        raise ConfigError(f"{foreign.source_of('extra_config')} must hold keys of its own, indented below it")
    extra = _without_nulls(extra)

    if "chunk_size" in table:
        foreign.add_setting("chunk_tokens", "chunk_size", table.pop("chunk_size"))
    if "save_decode_cache" in table:
        saves_decode = foreign.parse("save_decode_cache", table.pop("save_decode_cache"), values.boolean)
        foreign.add_setting("offload_prompt_only", "save_decode_cache", not saves_decode)
    if "cache_policy" in table:
        _read_policy(table, foreign)
    _read_local_tiers(table, extra, foreign)
    _read_remote(table, extra, foreign)
    for key in table:
        foreign.note_unused(key, _KNOWN_KEYS - {key})


def _read_policy(table: KeyValues, foreign: ForeignSettings) -> None:
    policy = str(table.pop("cache_policy")).strip().lower()
    if policy == "lru":
        foreign.add_setting("eviction", "cache_policy", policy)
    else:
        foreign.add_notice("cache_policy", f"is unsupported: kvlift's eviction is learned or lru, not {policy!r:.80}")


def _read_local_tiers(table: KeyValues, extra: KeyValues, foreign: ForeignSettings) -> None:
    first_rank_only = _read_first_rank_only(extra, foreign)
    num_storing_ranks = foreign.ranks
    if first_rank_only:
        num_storing_ranks = 1

    size_key, rank_size = _read_host_size(table, foreign)
    if first_rank_only and _FIRST_RANK_SIZE in extra:
        size_key = _FIRST_RANK_SIZE
        rank_size = foreign.parse(size_key, extra.pop(size_key), _parse_gib)
    wants_host_cache = foreign.parse("local_cpu", table.pop("local_cpu", True), values.boolean)
    if not wants_host_cache or rank_size == 0:
        disabling_key = size_key if wants_host_cache else "local_cpu"
        if not rank_size:
            size_key = disabling_key
            rank_size = _STAGING_BYTES
        foreign.add_notice(
            disabling_key, f"asks for no host cache: read as {format_size(rank_size)} a rank, as kvlift stages in RAM"
        )
    if rank_size:
        foreign.add_setting("host_size", size_key, f"{rank_size * num_storing_ranks}B")

    _read_disk(table, extra, num_storing_ranks, foreign)

    has_sizes = "host_size" in foreign.entries or "disk_size" in foreign.entries
    if first_rank_only is None and num_storing_ranks > 1 and has_sizes:
        foreign.notices.append(
            f"the sizes in {foreign.source} are counted for each of {num_storing_ranks} ranks. "
            "For an MLA model, such as DeepSeek, LMCache held them once: "
            f"set {_FIRST_RANK_ONLY} in its extra_config, or give host_size and disk_size"
        )


def _read_first_rank_only(extra: KeyValues, foreign: ForeignSettings) -> bool | None:
    """Whether only the first rank stores KV. None if the file doesn't say: LMCache then does so for MLA models."""
    if _FIRST_RANK_ONLY in extra:
        return bool(foreign.parse(_FIRST_RANK_ONLY, extra.pop(_FIRST_RANK_ONLY), values.boolean))
    if _FIRST_RANK_SIZE in extra:
        return True
    return None


def _read_host_size(table: KeyValues, foreign: ForeignSettings) -> tuple[str, int | None]:
    """The key that gives a rank's host memory, and that size in bytes if the file has the key."""
    device = str(table.pop("local_device", "")).lower()
    if device == "cpu":
        foreign.add_notice("local_device", "is an old key, read as local_cpu: true")
    elif device:
        foreign.add_notice("local_device", 'is unsupported, except for "cpu"')
    key = "max_local_cpu_size"
    if key not in table and "max_local_cache_size" in table and device in ("", "cpu"):
        key = "max_local_cache_size"
        foreign.add_notice(key, "is an old key, read as max_local_cpu_size")
    if key not in table:
        return key, None
    return key, foreign.parse(key, table.pop(key), _parse_gib)


def _read_disk(table: KeyValues, extra: KeyValues, num_storing_ranks: int, foreign: ForeignSettings) -> None:
    if not foreign.parse("use_odirect", extra.pop("use_odirect", True), values.boolean):
        foreign.add_notice("use_odirect", "is unused: kvlift uses direct I/O wherever the file system has it")
    size_key = "max_local_disk_size"
    rank_size = foreign.parse(size_key, table.get(size_key, 0), _parse_gib)
    folders = table.pop("local_disk", None)
    if not folders:
        # The size stays in the table, so that it is reported as unused.
        return
    table.pop(size_key, None)
    if not rank_size:
        foreign.add_notice("local_disk", f"holds nothing without a {size_key} above 0, so the disk tier is off")
        return
    paths = [_without_file_scheme(folder) for folder in values.as_list(folders)]
    foreign.add_setting("disk_path", "local_disk", paths)
    foreign.add_setting("disk_size", size_key, f"{rank_size * num_storing_ranks}B")


def _without_file_scheme(folder: object) -> object:
    if isinstance(folder, str):
        return _FILE_SCHEME.sub("", folder)
    return folder


def _read_remote(table: KeyValues, extra: KeyValues, foreign: ForeignSettings) -> None:
    serde = str(table.pop("remote_serde", "naive")).lower()
    if serde != "naive":
        foreign.add_notice("remote_serde", f"is unsupported: in place of {serde!r:.80}, kvlift packs KV without loss")
    url = str(table.pop("remote_url", "")).strip()
    mooncake_url = _MOONCAKE_URL.fullmatch(url)
    if url.lower().startswith("s3://"):
        read_s3_url(url, extra, foreign)
    elif url.lower().startswith("fs://"):
        read_folder_url(url, foreign)
    elif url and not mooncake_url:
        # Only the scheme is shown, since the rest of a URL may hold a password.
        scheme = re.match(r"[\w+-]+://", url, re.ASCII)
        shown = scheme[0] if scheme else "this"
        foreign.add_notice("remote_url", f"is unsupported: kvlift reads s3://, fs:// and mooncakestore://, not {shown}")
    read_plugins(table, extra, foreign)
    if mooncake_url:
        read_mooncake_keys(extra, foreign)
        _read_mooncake_url(mooncake_url, foreign)
        return
    for key in extra:
        foreign.note_unused(f"extra_config.{key}")


def _read_mooncake_url(url: re.Match[str], foreign: ForeignSettings) -> None:
    """As in LMCache, the URL's master and device override those in `extra_config`."""
    if url["master"]:
        _override_from_url("cluster_master", url["master"], foreign)
    parameters = parse_qs(url["query"] or "")
    if "device" in parameters:
        _override_from_url("cluster_device", parameters["device"][0], foreign)
    if "cluster_master" not in foreign.entries:
        raise ConfigError(f"{foreign.source_of('remote_url')} names no master: write mooncakestore://HOST:PORT")


def _override_from_url(name: str, value: str, foreign: ForeignSettings) -> None:
    replaced = foreign.entries.pop(name, None)
    foreign.add_setting(name, "remote_url", value)
    if replaced and replaced.value != foreign.entries[name].value:
        foreign.notices.append(f"{replaced.source} is unused: remote_url overrides it")


def _parse_gib(value: object) -> int:
    """The bytes in a size whose unit, if it has none, is GiB."""
    text = str(value).strip()
    has_unit = not text[-1:].isdecimal()
    if has_unit:
        return parse_size(text)
    try:
        size = parse_size(f"{text}GB")
    except ValueError:
        raise ValueError('write a number of GiB, such as 20 or 0.5, or a size such as "20GB"') from None
    if size >= _MAX_GIB * GIB:
        raise ValueError(f"a bare number counts GiB here, not bytes; did you mean {size / GIB / GIB:g}?")
    return size


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_table(self, node: yaml.MappingNode) -> KeyValues:
        return unique_keys(self.construct_pairs(node, deep=True))


_UniqueKeyLoader.add_constructor(_UniqueKeyLoader.DEFAULT_MAPPING_TAG, _UniqueKeyLoader.construct_table)


def _parse_table(data: bytes, source: str) -> KeyValues:
    table = parse_yaml(data, source, _UniqueKeyLoader)
    if not isinstance(table, dict):
        raise ConfigError(f"{source} must hold LMCache's keys, one a line, as in chunk_size: 256")
    if _KNOWN_KEYS.isdisjoint(table):
        raise ConfigError(f"{source} has none of LMCache's keys, such as chunk_size: kvlift's own go in TOML")
    return _without_nulls(table)


def _without_nulls(table: KeyValues) -> KeyValues:
    """LMCache's users also spell null as Python does."""
    return {key: value for key, value in table.items() if value not in (None, "None")}
