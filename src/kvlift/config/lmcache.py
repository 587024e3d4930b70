"""LMCache's YAML. Its sizes are for each rank that stores KV, and a bare number there counts GiB."""

import re
from typing import Any
from urllib.parse import parse_qs

import yaml

from kvlift.config import values
from kvlift.config.foreign import Reading, unique_keys
from kvlift.config.mooncake import take_mooncake_keys
from kvlift.config.yaml_files import parse_yaml
from kvlift.errors import ConfigError
from kvlift.units import GIB, MIB, format_size, parse_size

_KEYS = (
    *("chunk_size", "save_decode_cache", "local_cpu", "max_local_cpu_size", "local_device", "max_local_cache_size"),
    *("local_disk", "max_local_disk_size", "remote_url", "remote_serde", "extra_config", "cache_policy"),
)
_FIRST_RANK_ONLY, _FIRST_RANK_SIZE = "save_only_first_rank", "first_rank_max_local_cpu_size"
_STAGING = 256 * MIB  # a rank's, when the file wants no host cache and gives no size
_MOST_GIB = 2**20  # from here on, a bare number can only have been meant as bytes

Table = dict[str, Any]


def read_lmcache(data: bytes, reading: Reading) -> None:
    table = _parse(data, reading.source)
    if not table.keys() & _KEYS:
        raise ConfigError(f"{reading.source} has none of LMCache's keys, such as chunk_size: kvlift's own go in TOML")
    table = _without_nulls(table)
    extra = table.pop("extra_config", {})
    if not isinstance(extra, dict):
        raise ConfigError(f"{reading.where('extra_config')} must hold keys of its own, indented below it")
    extra = _without_nulls(extra)
    if "chunk_size" in table:
        reading.take("chunk_tokens", "chunk_size", table.pop("chunk_size"))
    if "save_decode_cache" in table:
        saves = reading.parse("save_decode_cache", table.pop("save_decode_cache"), values.boolean)
        reading.take("offload_prompt_only", "save_decode_cache", not saves)
    _take_policy(table, reading)
    first_rank_only = _only_first_rank_stores(extra, reading)
    ranks = 1 if first_rank_only else reading.ranks
    _take_host(table, extra if first_rank_only else {}, ranks, reading)
    _take_disk(table, extra, ranks, reading)
    if first_rank_only is None and ranks > 1 and reading.given.keys() & {"host_size", "disk_size"}:
        reading.notices.append(
            f"the sizes in {reading.source} are counted for each of {ranks} ranks. For an MLA model, such as DeepSeek, "
            f"LMCache held them once: set {_FIRST_RANK_ONLY} in its extra_config, or give host_size and disk_size"
        )
    _take_remote(table, extra, reading)
    for key in table:
        reading.unused(key, set(_KEYS) - {key})


def _without_nulls(table: Table) -> Table:
    """LMCache's users also spell null as Python does."""
    return {key: value for key, value in table.items() if value not in (None, "None")}


def _take_policy(table: Table, reading: Reading) -> None:
    if "cache_policy" not in table:
        return
    if (policy := str(table.pop("cache_policy")).strip().lower()) == "lru":
        reading.take("eviction", "cache_policy", policy)
    else:
        reading.note("cache_policy", f"is unsupported: kvlift's eviction is learned or lru, not {policy!r:.80}")


def _only_first_rank_stores(extra: Table, reading: Reading) -> bool | None:
    """None if the file doesn't say. LMCache then goes by the model, and does so for MLA."""
    if _FIRST_RANK_ONLY in extra:
        return bool(reading.parse(_FIRST_RANK_ONLY, extra.pop(_FIRST_RANK_ONLY), values.boolean))
    return True if _FIRST_RANK_SIZE in extra else None


def _take_host(table: Table, first_rank: Table, ranks: int, reading: Reading) -> None:
    """`first_rank` may hold a size that takes the place of the usual one."""
    device = str(table.pop("local_device", "")).lower()
    if device == "cpu":
        reading.note("local_device", "is an old key, read as local_cpu: true")
    elif device:
        reading.note("local_device", 'is unsupported, except for "cpu"')
    key = "max_local_cpu_size"
    if key not in table and "max_local_cache_size" in table and device in ("", "cpu"):
        key = "max_local_cache_size"
        reading.note(key, "is an old key, read as max_local_cpu_size")
    size = reading.parse(key, table.pop(key), _gib) if key in table else None
    if _FIRST_RANK_SIZE in first_rank:
        key, size = _FIRST_RANK_SIZE, reading.parse(_FIRST_RANK_SIZE, first_rank.pop(_FIRST_RANK_SIZE), _gib)
    caches = reading.parse("local_cpu", table.pop("local_cpu", True), values.boolean)
    if not caches or size == 0:
        off = key if caches else "local_cpu"
        key, size = (key, size) if size else (off, _STAGING)
        reading.note(off, f"asks for no host cache: read as {format_size(size)} a rank, as kvlift stages in RAM")
    if size:
        reading.take("host_size", key, f"{size * ranks}B")


def _take_disk(table: Table, extra: Table, ranks: int, reading: Reading) -> None:
    if not reading.parse("use_odirect", extra.pop("use_odirect", True), values.boolean):
        reading.note("use_odirect", "is unused: kvlift uses direct I/O wherever the file system has it")
    key = "max_local_disk_size"
    size = reading.parse(key, table.get(key, 0), _gib)
    if not (folders := table.pop("local_disk", None)):
        return
    table.pop(key, None)
    if not size:
        reading.note("local_disk", f"holds nothing without a {key} above 0, so the disk tier is off")
        return
    paths = [re.sub(r"(?i)^\s*file:(//)?", "", own) if isinstance(own, str) else own for own in values.items(folders)]
    reading.take("disk_path", "local_disk", paths)
    reading.take("disk_size", key, f"{size * ranks}B")


def _take_remote(table: Table, extra: Table, reading: Reading) -> None:
    if (serde := str(table.pop("remote_serde", "naive")).lower()) != "naive":
        reading.note("remote_serde", f"is unsupported: in place of {serde!r:.80}, kvlift packs KV without loss")
    url = str(table.pop("remote_url", "")).strip()
    if match := re.fullmatch(r"mooncakestore://([^/?]*)[^?]*(?:\?(.*))?", url, re.IGNORECASE):
        take_mooncake_keys(extra, reading)
        # As in LMCache, the URL has the last word.
        overrides = {"cluster_master": match[1], "cluster_device": parse_qs(match[2] or "").get("device", [""])[0]}
        for name, value in overrides.items():
            if value:
                replaced = reading.given.pop(name, None)
                reading.take(name, "remote_url", value)
                if replaced and replaced.value != reading.given[name].value:
                    reading.notices.append(f"{replaced.source} is unused: remote_url overrides it")
        if "cluster_master" not in reading.given:
            raise ConfigError(f"{reading.where('remote_url')} names no master: write mooncakestore://HOST:PORT")
        return
    if url:
        # The rest of a URL may hold a password.
        scheme = "".join(re.findall(r"^[\w+-]+://", url, re.ASCII)) or "this"
        reading.note("remote_url", f"is unsupported: kvlift's remote is mooncakestore://HOST:PORT, not {scheme}")
    for key in extra:
        reading.unused(f"extra_config.{key}")


def _gib(value: object) -> int:
    text = str(value).strip()
    if not text[-1:].isdecimal():
        return parse_size(text)
    try:
        size = parse_size(f"{text}GB")
    except ValueError:
        raise ValueError('write a number of GiB, such as 20 or 0.5, or a size such as "20GB"') from None
    if size >= _MOST_GIB * GIB:
        raise ValueError(f"a bare number counts GiB here, not bytes; did you mean {size / GIB / GIB:g}?")
    return size


class _Loader(yaml.SafeLoader):
    def construct_table(self, node: yaml.MappingNode) -> Table:
        return unique_keys(self.construct_pairs(node, deep=True))


_Loader.add_constructor(_Loader.DEFAULT_MAPPING_TAG, _Loader.construct_table)


def _parse(data: bytes, source: str) -> Table:
    table = parse_yaml(data, source, _Loader)
    if not isinstance(table, dict):
        raise ConfigError(f"{source} must hold LMCache's keys, one a line, as in chunk_size: 256")
    return table
