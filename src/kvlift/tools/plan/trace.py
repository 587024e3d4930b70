"""Reading a trace in Mooncake's format: JSON Lines, whose `hash_ids` name each prompt's blocks."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kvlift.core.keys import KEY_BYTES, MAX_KEYS
from kvlift.errors import UsageError
from kvlift.units import MIB, format_size

MAX_LINE, MAX_BLOCKS = 32 * MIB, 100_000_000
ANY_BLOCK_TOKENS = range(1, (1 << 20) + 1)

_EXAMPLE = 'write one request a line, as in {"hash_ids": [0, 1, 2]}'


@dataclass
class Trace:
    requests: list[tuple[bytes, ...]] = field(default_factory=list)
    """In the file's order, with a key in place of each id."""
    blocks: int = 0
    unique_blocks: int = 0
    block_bytes: int | None = None
    """The mean, if a store recorded it."""
    block_tokens: range = ANY_BLOCK_TOKENS
    """The sizes of a block, in tokens, that all lines allow. Empty if they contradict each other."""
    notices: dict[str, int] = field(default_factory=dict)
    """What may surprise, with the first line where it is so."""

    @property
    def ceiling(self) -> float:
        """The hit ratio with room for everything."""
        return 1 - self.unique_blocks / self.blocks


class _Keys:
    """A key for each prefix. Some traces' ids name only a block's content, which can't hit after another prefix."""

    def __init__(self) -> None:
        self.is_chained = True
        """Whether each id has stood for one prefix so far."""
        self._by_id: dict[int | str, bytes] = {}
        self._by_parent_and_id: dict[tuple[bytes, int | str], bytes] = {}
        self._parents: list[bytes] = []

    def __len__(self) -> int:
        return len(self._parents)

    def of(self, ids: list[int | str], recorded: bool) -> tuple[bytes, ...]:
        """A store's `recorded` ids are chained for sure, though its line may begin in the middle of a prefix."""
        keys, parent = [], b""
        for block in ids:
            if (key := self._by_id.get(block)) is None:
                key = self._by_id[block] = self._new(parent)
            elif not recorded and self._parents[int.from_bytes(key)] != parent:
                self.is_chained = False
                if (key := self._by_parent_and_id.get((parent, block))) is None:
                    key = self._by_parent_and_id[parent, block] = self._new(parent)
            keys.append(parent := key)
        return tuple(dict.fromkeys(keys))

    def _new(self, parent: bytes) -> bytes:
        self._parents.append(parent)
        return (len(self._parents) - 1).to_bytes(KEY_BYTES)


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
    trace, keys = Trace(), _Keys()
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
        prefix = keys.of(ids, recorded=bool(block_bytes))
        if not keys.is_chained:
            trace.notices.setdefault("an id follows another prefix than before, so it counts as another block", number)
        known, allowed = trace.block_tokens, _allowed_block_tokens(fields, len(ids))
        trace.block_tokens = range(max(known.start, allowed.start), min(known.stop, allowed.stop))
        if prefix:
            trace.requests.append(prefix)
            trace.blocks += len(prefix)
        if block_bytes:
            sized_blocks, size = sized_blocks + len(prefix), size + len(prefix) * block_bytes
        if trace.blocks > MAX_BLOCKS:
            raise ValueError(f"has over {MAX_BLOCKS:,} blocks by line {number}: plan on a part of it")
    if not trace.blocks:
        raise ValueError(f"names no blocks: {_EXAMPLE}")
    trace.unique_blocks, trace.block_bytes = len(keys), round(size / max(1, sized_blocks)) or None
    return trace


def _allowed_block_tokens(fields: dict[str, Any], blocks: int) -> range:
    """A prompt's last, partial block may have an id or not."""
    if stated := _number(fields.get("block_size")):
        return range(int(stated), int(stated) + 1)
    if not blocks or not (tokens := int(_number(fields.get("input_length")) or 0)):
        return ANY_BLOCK_TOKENS
    most = (tokens - 1) // (blocks - 1) if blocks > 1 else ANY_BLOCK_TOKENS[-1]
    return range(tokens // (blocks + 1) + 1, most + 1)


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
