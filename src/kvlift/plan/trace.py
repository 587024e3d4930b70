"""Reading a trace in Mooncake's format: JSON Lines, whose `hash_ids` name each prompt's blocks."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kvlift.errors import UsageError
from kvlift.keys import KEY_BYTES
from kvlift.store.protocol import MAX_KEYS
from kvlift.units import MIB, format_size

MAX_LINE, MAX_BLOCKS = 32 * MIB, 100_000_000

_EXAMPLE = 'write one request a line, as in {"hash_ids": [0, 1, 2]}'


@dataclass
class Trace:
    requests: list[tuple[bytes, ...]] = field(default_factory=list)
    """In the file's order, with a key in place of each id."""
    blocks: int = 0
    unique_blocks: int = 0
    block_bytes: int | None = None
    """The mean, if a store recorded it."""
    notices: dict[str, int] = field(default_factory=dict)
    """What may surprise, with the first line where it is so."""

    @property
    def ceiling(self) -> float:
        """The hit ratio with room for everything."""
        return 1 - self.unique_blocks / self.blocks


def read_trace(path: Path, on_line: Callable[[], object] = lambda: None) -> Trace:
    try:
        # Bad bytes become surrogates, so that their line can be named.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            return _parse(iter(partial(file.readline, MAX_LINE), ""), on_line)
    except OSError as error:
        raise UsageError(f"can't read the trace {str(path)!r}: {error.strerror}") from None
    except ValueError as problem:
        raise UsageError(f"the trace {str(path)!r} {problem}") from None


def _parse(lines: Iterable[str], on_line: Callable[[], object]) -> Trace:
    trace, keys = Trace(), dict[int | str, bytes]()
    latest, sized_blocks, size = 0.0, 0, 0.0
    for number, line in enumerate(lines, 1):
        on_line()
        if line.isspace():
            continue
        try:
            fields = _fields(line)
            ids = _ids(fields.get("hash_ids"))
            timestamp, block_bytes = _number(fields.get("timestamp")), _number(fields.get("block_bytes"))
        except ValueError as problem:
            raise ValueError(f"is bad at line {number}: {problem}") from None
        if timestamp is not None:
            if timestamp < latest:
                trace.notices.setdefault("time goes back, but requests are replayed in the file's order", number)
            latest = timestamp
        prefix = dict.fromkeys(keys.get(own) or keys.setdefault(own, len(keys).to_bytes(KEY_BYTES)) for own in ids)
        if len(prefix) < len(ids):
            trace.notices.setdefault("an id is repeated, and counts once: each should stand for a whole prefix", number)
        if prefix:
            trace.requests.append(tuple(prefix))
            trace.blocks += len(prefix)
        if block_bytes:
            sized_blocks, size = sized_blocks + len(prefix), size + len(prefix) * block_bytes
        if trace.blocks > MAX_BLOCKS:
            raise ValueError(f"has over {MAX_BLOCKS:,} blocks by line {number}: plan on a part of it")
    if not trace.blocks:
        raise ValueError(f"names no blocks: {_EXAMPLE}")
    trace.unique_blocks, trace.block_bytes = len(keys), round(size / max(1, sized_blocks)) or None
    return trace


def _fields(line: str) -> dict[str, Any]:
    if len(line) == MAX_LINE:
        raise ValueError(f"it is over {format_size(MAX_LINE)} long; {_EXAMPLE}")
    try:
        found = json.loads(line)
    except (ValueError, RecursionError) as error:
        if re.search("[\0\ud800-\udfff]", line):
            raise ValueError("it is not UTF-8 text; unpack the file, or save it as UTF-8") from None
        where = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) and error.lineno == 1 else ""
        raise ValueError(f"it is not valid JSON{where}; {_EXAMPLE}") from None
    if not isinstance(found, dict):
        raise ValueError(f"it is not a JSON object; {_EXAMPLE}")
    return {name.strip().lower(): value for name, value in found.items()}


def _ids(found: object) -> list[int | str]:
    if not isinstance(found, list):
        raise ValueError(f"it has no list of hash_ids; {_EXAMPLE}")
    if len(found) > MAX_KEYS:
        raise ValueError(f"it has over {MAX_KEYS:,} hash_ids")
    return found if set(map(type, found)) <= {int} else [*map(_id, found)]


def _id(found: object) -> int | str:
    """7, 7.0 and "7" are one id. Beyond 2**53 a float has lost digits, and may stand for several."""
    if type(found) is int or (isinstance(found, float) and found.is_integer() and abs(found) <= 2**53):
        return int(found)
    if isinstance(found, str) and (text := found.strip()):
        return int(text) if re.fullmatch(r"-?\d{1,100}", text) else text
    raise ValueError(f"{json.dumps(found)[:40]} is among its hash_ids, which must be whole numbers or text")


def _number(found: Any) -> float | None:
    """Of a field that the replay can do without."""
    try:
        return number if 0 <= (number := float(found)) < 2**63 else None
    except (TypeError, ValueError, OverflowError):
        return None
