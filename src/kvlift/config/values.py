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

MAX_FOLDERS = 16
MIN_DISK_SIZE = 8 * MIB
"""The smallest quota that one folder may have."""

DiskWrites = Literal["all", "hit", "evicted"]
Eviction = Literal["learned", "lru"]
ObjectLoads = Literal["faster", "always"]
Mode = Literal["embedded", "standalone-store"]

_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MODE_BY_WORD = {
    "embedded": "embedded",
    "real-client": "embedded",
    "standalone-store": "standalone-store",
    "owner-client": "standalone-store",
}
_USUAL_PROTOCOLS = ("tcp", "rdma")
# Which of these work depends on how Mooncake was built.
_OTHER_PROTOCOLS = (
    "efa",
    "nvmeof",
    "nvlink",
    "nvlink_intra",
    "musa",
    "hip",
    "barex",
    "cxl",
    "ascend",
    "ub",
    "ubshmem",
    "maca",
    "sunrise_link",
    "rpc_only",
)
_HOST_AND_PORT = re.compile(
    r"""
    (?: [\w.-]+                           # a name, or IPv4
      | \[[\w:.%]+\]                      # IPv6 in brackets
      | [\da-f]*:[\da-f]*:[\da-f:.]* )    # bare IPv6
    (?: :(?P<port>\d{1,5}) )?
    """,
    re.IGNORECASE | re.ASCII | re.VERBOSE,
)
# Replicated masters are found through a coordinator, as in etcd://HOST:PORT;HOST:PORT.
_COORDINATOR_URL = re.compile(r"(?!lm:|https?:|mooncakestore:)[a-z\d]+://[!-~]+")
_BUCKET_AND_PREFIX = re.compile(r"[\w.-]{3,255}(?:/(?!\.\.?(?:/|$))[\w.=-]{1,200}){0,16}", re.ASCII)
_DEVICE_NAMES = re.compile(r"\s*[\w.:,-]+\s*", re.ASCII)
# One slash is enough, since `Path` turns s3://bucket into s3:/bucket.
_URL_START = re.compile(r"[a-z][a-z\d+.-]+:/", re.IGNORECASE | re.ASCII)
# As a path, each of these would become a folder of that name in the working directory.
_NOT_PATHS = ("auto", "false", "no", "none", "null", "off", "on", "true", "yes")


def as_list(value: object) -> Sequence[object]:
    """The items of a list or of a string with commas. Anything else is one item."""
    if isinstance(value, str):
        return value.split(",")
    if isinstance(value, list | tuple):
        return value
    return [value]


def _word(value: object) -> str:
    return str(value).strip().lower()


# Numbers


def integer(low: int, high: int) -> Callable[[object], int]:
    """A parser of the whole numbers from `low` to `high`."""

    def parse(value: object) -> int:
        word = _word(value)
        if not (word.isdecimal() and low <= int(word) <= high):
            raise ValueError(f"write a whole number from {low} to {high}")
        return int(word)

    return parse


def ratio(value: object) -> float:
    word = _word(value)
    is_number = re.fullmatch(r"\d*\.?\d+(e-\d+)?", word)
    if not (is_number and 0 < float(word) <= 1):
        raise ValueError("write a number above 0 and at most 1, such as 0.9")
    return float(word)


def duration(value: object) -> float:
    """In seconds."""
    match = re.fullmatch(r"(?P<number>\d{1,10}(?:\.\d+)?)\s*(?P<unit>[smhd]?)", _word(value))
    if match:
        seconds = float(match["number"]) * _SECONDS_BY_UNIT[match["unit"]]
        if seconds >= 1:
            return seconds
    raise ValueError('write a second or more, as in "90s", "30m", "12h" or "7d"')


# Sizes, in bytes. None stands for "auto".


def memory_size(value: object) -> int:
    size = parse_size(value)
    if size >= MIB:
        return size
    is_bare_number = _word(value) == str(size)
    if size and is_bare_number:
        raise ValueError(f'a bare number counts bytes, and the least is 1 MiB; did you mean "{size}GB"?')
    raise ValueError('write at least "1MB"')


def host_size(value: object) -> int | None:
    if _word(value) == "auto":
        return None
    if parse_size(value) == 0:
        raise ValueError('kvlift always needs host memory; write "auto", or at least "1MB"')
    return memory_size(value)


def disk_size(value: object) -> int | None:
    if _word(value) == "auto":
        return None
    size = parse_size(value)
    if size < MIN_DISK_SIZE:
        raise ValueError('write at least "8MB", with its unit; for no disk, leave disk_path out')
    return size


def object_size(value: object) -> int | None:
    if _word(value) == "auto":
        return None
    size = parse_size(value)
    if size < MIB:
        raise ValueError('write at least "1MB", with its unit; for no object tier, leave object_url out')
    return size


def segment_size(value: object) -> int:
    if parse_size(value) == 0:
        return 0
    return memory_size(value)


# Choices


def boolean(value: object) -> bool:
    word = _word(value)
    if word in _TRUE_WORDS:
        return True
    if word in _FALSE_WORDS:
        return False
    raise ValueError("write true or false")


def on_off_auto(value: object) -> str:
    word = _word(value)
    if word in _TRUE_WORDS:
        return "on"
    if word in _FALSE_WORDS:
        return "off"
    if word == "auto":
        return "auto"
    raise ValueError('write "auto", "on" or "off"')


def writes(value: object) -> str:
    word = _word(value)
    if word not in get_args(DiskWrites):
        raise ValueError('write "all", "hit" or "evicted"')
    return word


def eviction(value: object) -> str:
    word = _word(value)
    if word not in get_args(Eviction):
        raise ValueError('write "learned" or "lru"')
    return word


def object_loads(value: object) -> str:
    word = _word(value)
    if word not in get_args(ObjectLoads):
        raise ValueError('write "faster" or "always"')
    return word


def mode(value: object) -> str:
    word = _word(value)
    if word not in _MODE_BY_WORD:
        raise ValueError('write "embedded" or "standalone-store"')
    return _MODE_BY_WORD[word]


def protocol(value: object) -> str:
    word = _word(value)
    if word not in _USUAL_PROTOCOLS + _OTHER_PROTOCOLS:
        raise ValueError(f'write "tcp" or "rdma", or another of Mooncake\'s: {", ".join(_OTHER_PROTOCOLS)}')
    return word


# Paths


def path(value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("write a path, or leave the setting out")
    text = os.path.expanduser(text.strip())
    if _URL_START.match(text):
        raise ValueError("write a path on this host, such as /mnt/nvme/kv, not a URL")
    # A `Path` is surely meant as one, while a string may be a mistake.
    if isinstance(value, str):
        if text.lower() in _NOT_PATHS:
            raise ValueError(f"write a path, such as ./{text}, or leave the setting out")
        if text.startswith(("[", '"', "'", "$", "~")):
            raise ValueError("write the path out, without quotes, brackets, variables or the ~ of an unknown user")
    return Path(text)


def absolute_path(value: object) -> Path:
    return path(value).absolute()


def folders(value: object) -> tuple[Path, ...]:
    paths = tuple(absolute_path(item) for item in as_list(value))
    real_paths = {os.path.realpath(folder) for folder in paths}
    if len(real_paths) < len(paths) or not 1 <= len(paths) <= MAX_FOLDERS:
        raise ValueError(f"write 1 to {MAX_FOLDERS} different folders")
    return paths


# Names and addresses


def text_line(value: object) -> str:
    text = str(value).strip()
    if type(value) not in (str, int) or not text or not text.isprintable():
        raise ValueError("write one line of text, or leave the setting out")
    return text


def deployment(value: object) -> str:
    text = text_line(value)
    if len(text) > 64:
        raise ValueError("write at most 64 characters")
    return text


def devices(value: object) -> tuple[str, ...]:
    if not _word(value):
        return ()
    names = as_list(value)
    if not all(isinstance(name, str) and _DEVICE_NAMES.fullmatch(name) for name in names):
        raise ValueError('write the names of network devices, as in "mlx5_0,mlx5_1"')
    return tuple(text_line(name) for name in names)


def address(value: object) -> str:
    text = text_line(value)
    # `kvlift config --toml` writes the mask in place of a secret.
    if MASK in text:
        raise ValueError(f"write the password or token in place of {MASK}")
    return text


def object_url(value: object) -> str | None:
    """The URL with its scheme in lower case, and no slash at its end. None turns the object tier off."""
    if _word(value) in _FALSE_WORDS:
        return None
    scheme, _, location = text_line(value).partition("://")
    scheme = scheme.lower()
    location = location.rstrip("/")
    if scheme == "file" and location.startswith("/"):
        if re.search("%[0-9A-Fa-f]{2}", location):
            raise ValueError("write the folder's path as it is, without percent escapes")
        return f"file://{location}"
    if scheme != "s3":
        raise ValueError("write s3://bucket/prefix, or file:///shared/folder with three slashes")
    if not _BUCKET_AND_PREFIX.fullmatch(location):
        raise ValueError(
            "write s3://bucket/prefix with letters, digits and . _ - = alone; the endpoint and the keys go in "
            "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return f"s3://{location}"


def hostname(value: object) -> str:
    text = text_line(value)
    if not _is_host(text):
        raise ValueError("write HOST or HOST:PORT")
    return text


def master(value: object) -> str | None:
    """None turns the cluster off."""
    if _word(value) in _FALSE_WORDS:
        return None
    text = str(value).strip()
    is_host_with_port = _is_host(text) and text.rpartition(":")[2].isdecimal()
    if not (is_host_with_port or _COORDINATOR_URL.fullmatch(text)):
        raise ValueError('write HOST:PORT, where Mooncake\'s usual port is 50051, or "off"')
    return address(text)


def _is_host(text: str) -> bool:
    """Whether this is HOST or HOST:PORT. A number alone is a port without its host."""
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or text.isdecimal():
        return False
    return match["port"] is None or 0 < int(match["port"]) < 2**16
