"""Parsers of single values. Each raises a ValueError that says what to write instead.

A parser reads the value's text, whatever type the source gave it, so no two sources can disagree about what
"false" means.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, get_args

from kvlift.units import MIB, parse_size
from kvlift.urls import MASK

MAX_FOLDERS, LEAST_DISK = 16, 8 * MIB

Writes = Literal["all", "hit", "evicted"]
Eviction = Literal["learned", "lru"]
Mode = Literal["embedded", "standalone-store"]

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MODES = {
    **dict.fromkeys(("embedded", "real-client"), "embedded"),
    **dict.fromkeys(("standalone-store", "owner-client"), "standalone-store"),
}
# Which of these work depends on how Mooncake was built.
_PROTOCOLS = (
    *("tcp", "rdma", "efa", "nvmeof", "nvlink", "nvlink_intra", "musa", "hip", "barex", "cxl", "ascend"),
    *("ub", "ubshmem", "maca", "sunrise_link", "rpc_only"),
)
_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\w:.%]+\]|[\da-f]*:[\da-f]*:[\da-f:.]*)(?::(?P<port>\d{1,5}))?", re.I | re.A)

# `Path` turns s3://bucket into s3:/bucket.
_URL = re.compile(r"[a-z][a-z\d+.-]+:/", re.I | re.A)
# Each of these would become a folder of that name in the working directory.
_NO_PATHS = ("auto", "false", "no", "none", "null", "off", "on", "true", "yes")


def _word(value: object) -> str:
    return str(value).strip().lower()


def items(value: object) -> Sequence[object]:
    return value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]


def host_size(value: object) -> int | None:
    if _word(value) == "auto":
        return None
    if parse_size(value) == 0:
        raise ValueError('kvlift always needs host memory; write "auto", or at least "1MB"')
    return memory(value)


def integer(low: int, high: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        word = _word(value)
        if not (word.isdecimal() and low <= int(word) <= high):
            raise ValueError(f"write a whole number from {low} to {high}")
        return int(word)

    return parse


def boolean(value: object) -> bool:
    if _word(value) not in _BOOLEANS:
        raise ValueError("write true or false")
    return _BOOLEANS[_word(value)]


def switch(value: object) -> str:
    if _word(value) == "auto":
        return "auto"
    if _word(value) not in _BOOLEANS:
        raise ValueError('write "auto", "on" or "off"')
    return "on" if boolean(value) else "off"


def path(value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("write a path, or leave the setting out")
    text = os.path.expanduser(text.strip())
    if _URL.match(text):
        raise ValueError("write a path on this host, such as /mnt/nvme/kv, not a URL")
    if isinstance(value, str) and text.lower() in _NO_PATHS:
        raise ValueError(f"write a path, such as ./{text}, or leave the setting out")
    if isinstance(value, str) and text.startswith(("[", '"', "'", "$", "~")):
        raise ValueError("write the path out, without quotes, brackets, variables or the ~ of an unknown user")
    return Path(text)


def absolute(value: object) -> Path:
    return path(value).absolute()


def folders(value: object) -> tuple[Path, ...]:
    paths = tuple(map(absolute, items(value)))
    if not 0 < len(set(map(os.path.realpath, paths))) == len(paths) <= MAX_FOLDERS:
        raise ValueError(f"write 1 to {MAX_FOLDERS} different folders")
    return paths


def disk_size(value: object) -> int | None:
    if _word(value) == "auto":
        return None
    if (size := parse_size(value)) < LEAST_DISK:
        raise ValueError('write at least "8MB", with its unit; for no disk, leave disk_path out')
    return size


def writes(value: object) -> str:
    if _word(value) not in get_args(Writes):
        raise ValueError('write "all", "hit" or "evicted"')
    return _word(value)


def eviction(value: object) -> str:
    if _word(value) not in get_args(Eviction):
        raise ValueError('write "learned" or "lru"')
    return _word(value)


def duration(value: object) -> float:
    match = re.fullmatch(r"(\d{1,10}(?:\.\d+)?)\s*([smhd]?)", _word(value))
    if not match or (seconds := float(match[1]) * _SECONDS[match[2]]) < 1:
        raise ValueError('write a second or more, as in "90s", "30m", "12h" or "7d"')
    return seconds


def name(value: object) -> str:
    text = str(value).strip()
    if type(value) not in (str, int) or not text or not text.isprintable():
        raise ValueError("write one line of text, or leave the setting out")
    return text


def address(value: object) -> str:
    if MASK in (text := name(value)):
        raise ValueError(f"write the password or token in place of {MASK}")
    return text


def deployment(value: object) -> str:
    if len(text := name(value)) > 64:
        raise ValueError("write at most 64 characters")
    return text


def _is_address(text: str) -> bool:
    match = _ADDRESS.fullmatch(text)
    return bool(match and not text.isdecimal() and 0 < int(match["port"] or 1) < 2**16)


def hostname(value: object) -> str:
    if not _is_address(text := name(value)):
        raise ValueError("write HOST or HOST:PORT")
    return text


def master(value: object) -> str | None:
    if _BOOLEANS.get(_word(value)) is False:
        return None
    text = str(value).strip()
    # Replicated masters are found through a coordinator, as in etcd://HOST:PORT;HOST:PORT.
    if not (re.fullmatch(r"(?!lm:|https?:|mooncakestore:)[a-z\d]+://[!-~]+", text) or _has_port(text)):
        raise ValueError('write HOST:PORT, where Mooncake\'s usual port is 50051, or "off"')
    return address(text)


def _has_port(text: str) -> bool:
    return _is_address(text) and text.rpartition(":")[2].isdecimal()


def mode(value: object) -> str:
    if _word(value) not in _MODES:
        raise ValueError('write "embedded" or "standalone-store"')
    return _MODES[_word(value)]


def memory(value: object) -> int:
    size = parse_size(value)
    if size >= MIB:
        return size
    if size and _word(value) == str(size):
        raise ValueError(f'a bare number counts bytes, and the least is 1 MiB; did you mean "{size}GB"?')
    raise ValueError('write at least "1MB"')


def segment_size(value: object) -> int:
    return parse_size(value) and memory(value)


def protocol(value: object) -> str:
    if _word(value) not in _PROTOCOLS:
        raise ValueError(f'write "tcp" or "rdma", or another of Mooncake\'s: {", ".join(_PROTOCOLS[2:])}')
    return _word(value)


def devices(value: object) -> tuple[str, ...]:
    given = () if _word(value) == "" else items(value)
    if not all(isinstance(own, str) and re.fullmatch(r"\s*[\w.:,-]+\s*", own, re.A) for own in given):
        raise ValueError('write the names of network devices, as in "mlx5_0,mlx5_1"')
    return tuple(map(name, given))


def ratio(value: object) -> float:
    if not (re.fullmatch(r"\d*\.?\d+(e-\d+)?", _word(value)) and 0 < float(_word(value)) <= 1):
        raise ValueError("write a number above 0 and at most 1, such as 0.9")
    return float(_word(value))
