"""Sizes as people write them. Every unit is a power of 1024, as in the engines: GB and GiB are both 2^30."""

import re
from fractions import Fraction

KIB = 2**10
MIB = 2**20
GIB = 2**30
TIB = 2**40

_UNITS = {"K": KIB, "M": MIB, "G": GIB, "T": TIB}
_SIZE = re.compile(
    r"""
    (?P<number> (?: \d+ (?:_\d+)* (?:\.\d+)? | \.\d+ ) (?: E\+?\d\d? )? )
    \s*
    (?: (?P<unit>[KMGT]) I? )? B?
    """,
    re.VERBOSE,
)


def parse_size(value: object) -> int:
    """Bytes in `value`, rounded down; a bare number is bytes. A ValueError says what to write instead."""
    match = _SIZE.fullmatch(str(value).strip().upper())
    if not match:
        raise ValueError('write a size such as "8GB", "1.5GB" or "512MB", or a number of bytes')
    number = Fraction(match["number"])
    if match["unit"]:
        return int(number * _UNITS[match["unit"]])
    if number.denominator != 1:
        raise ValueError(f'a bare number counts whole bytes; add a unit, as in "{match["number"]}GB"')
    return int(number)


def format_size(num_bytes: int) -> str:
    """A size in the largest unit that fits: "1.50 GiB", "512 B"."""
    for prefix, unit_bytes in reversed(_UNITS.items()):
        if abs(num_bytes) >= unit_bytes:
            return f"{num_bytes / unit_bytes:.2f} {prefix}iB"
    return f"{num_bytes} B"
