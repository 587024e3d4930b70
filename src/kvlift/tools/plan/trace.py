"""Reads a trace in Mooncake's format: JSON Lines, whose `hash_ids` name each prompt's blocks."""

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

MAX_LINE_CHARS = 32 * MIB
MAX_BLOCKS = 100_000_000
ANY_BLOCK_TOKENS = range(1, (1 << 20) + 1)

_EXAMPLE = 'write one request a line, as in {"hash_ids": [0, 1, 2]}'
_TIME_NOTICE = "time goes back, but requests are replayed in the file's order"
_UNCHAINED_NOTICE = "an id follows another prefix than before, so it counts as another block"

BlockId = int | str


@dataclass
class Trace:
    requests: list[tuple[bytes, ...]] = field(default_factory=list)
    """In the file's order, with a key in place of each id."""
    blocks: int = 0
    unique_blocks: int = 0
    block_bytes: int | None = None
    """The mean size of a block, if a store recorded the trace."""
    block_tokens: range = ANY_BLOCK_TOKENS
    """The sizes of a block, in tokens, that all lines allow. Empty if they contradict each other."""
    notices: dict[str, int] = field(default_factory=dict)
    """What may surprise the user, each with the first line where it is so."""

    @property
    def ceiling(self) -> float:
        """The hit ratio with room for everything."""
        return 1 - self.unique_blocks / self.blocks


class _BlockKeys:
    """Gives each block a key that stands for it and all blocks before it. Keys are numbered from 0.

    Some traces' ids name only a block's content. Such a block can't hit after another prefix, so it gets another key.
    """

    def __init__(self) -> None:
        self.ids_are_chained = True
        """Whether each id has stood for one prefix so far."""
        self._first_key_by_id: dict[BlockId, bytes] = {}
        self._other_keys: dict[tuple[bytes, BlockId], bytes] = {}
        """By parent key and id, for the ids that have followed more than one prefix."""
        self._parents: list[bytes] = []
        """By a key's number: the key of the block before it."""

    def __len__(self) -> int:
        return len(self._parents)

    def keys_for(self, block_ids: list[BlockId], from_store: bool) -> tuple[bytes, ...]:
        """The ids that a store records are chained for sure, though its line may begin in the middle of a prefix."""
        keys = []
        parent = b""
        for block_id in block_ids:
            key = self._first_key_by_id.get(block_id)
            if key is None:
                key = self._new_key(parent)
                self._first_key_by_id[block_id] = key
            elif not from_store and self._parents[int.from_bytes(key)] != parent:
                self.ids_are_chained = False
                key = self._other_keys.get((parent, block_id))
                if key is None:
                    key = self._new_key(parent)
                    self._other_keys[parent, block_id] = key
            keys.append(key)
            parent = key
        return tuple(dict.fromkeys(keys))

    def _new_key(self, parent: bytes) -> bytes:
        key = len(self._parents).to_bytes(KEY_BYTES)
        self._parents.append(parent)
        return key


def read_trace(path: Path, on_line: Callable[[], object] = lambda: None) -> Trace:
    try:
        # Bad bytes become surrogates, so that their line can be named.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = iter(partial(file.readline, MAX_LINE_CHARS), "")
            return _parse_trace(lines, on_line)
    except OSError as error:
        raise UsageError(f"can't read the trace {str(path)!r}: {error.strerror}") from None
    except ValueError as problem:
        raise UsageError(f"the trace {str(path)!r} {problem}") from None


def _parse_trace(lines: Iterable[str], on_line: Callable[[], object]) -> Trace:
    trace = Trace()
    block_keys = _BlockKeys()
    previous_timestamp = 0.0
    # These two count only the lines that give `block_bytes`.
    num_sized_blocks = 0
    total_bytes = 0.0
    for line_number, line in enumerate(lines, 1):
        on_line()
        if line.isspace():
            continue
        try:
            fields = _parse_line(line)
            block_ids = _parse_block_ids(fields.get("hash_ids"))
        except ValueError as problem:
            raise ValueError(f"is bad at line {line_number}: {problem}") from None

        timestamp = _optional_number(fields.get("timestamp"))
        if timestamp is not None:
            if timestamp < previous_timestamp:
                trace.notices.setdefault(_TIME_NOTICE, line_number)
            previous_timestamp = timestamp

        block_bytes = _optional_number(fields.get("block_bytes"))
        prefix = block_keys.keys_for(block_ids, from_store=bool(block_bytes))
        if not block_keys.ids_are_chained:
            trace.notices.setdefault(_UNCHAINED_NOTICE, line_number)
        if prefix:
            trace.requests.append(prefix)
            trace.blocks += len(prefix)
        if block_bytes:
            num_sized_blocks += len(prefix)
            total_bytes += len(prefix) * block_bytes
        trace.block_tokens = _intersection(trace.block_tokens, _possible_block_tokens(fields, len(block_ids)))
        if trace.blocks > MAX_BLOCKS:
            raise ValueError(f"has over {MAX_BLOCKS:,} blocks by line {line_number}: plan on a part of it")

    if not trace.blocks:
        raise ValueError(f"names no blocks: {_EXAMPLE}")
    trace.unique_blocks = len(block_keys)
    mean_block_bytes = round(total_bytes / max(1, num_sized_blocks))
    if mean_block_bytes:
        trace.block_bytes = mean_block_bytes
    return trace


def _possible_block_tokens(fields: dict[str, Any], num_blocks: int) -> range:
    """Return the sizes of a block that fit one line. A prompt's last, partial block may have an id or not."""
    stated_size = _optional_number(fields.get("block_size"))
    if stated_size:
        return range(int(stated_size), int(stated_size) + 1)
    num_tokens = int(_optional_number(fields.get("input_length")) or 0)
    if not num_blocks or not num_tokens:
        return ANY_BLOCK_TOKENS
    smallest = num_tokens // (num_blocks + 1) + 1
    if num_blocks == 1:
        return range(smallest, ANY_BLOCK_TOKENS.stop)
    largest = (num_tokens - 1) // (num_blocks - 1)
    return range(smallest, largest + 1)


def _intersection(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _parse_line(line: str) -> dict[str, Any]:
    if len(line) == MAX_LINE_CHARS:
        raise ValueError(f"it is over {format_size(MAX_LINE_CHARS)} long; {_EXAMPLE}")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        if re.search("[\0\ud800-\udfff]", line):
            raise ValueError("it is not UTF-8 text; unpack the file, or save it as UTF-8") from None
        location = ""
        if isinstance(error, json.JSONDecodeError) and error.lineno == 1:
            location = f" at column {error.colno}"
        raise ValueError(f"it is not valid JSON{location}; {_EXAMPLE}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"it is not a JSON object; {_EXAMPLE}")
    return {name.strip().lower(): value for name, value in fields.items()}


def _parse_block_ids(hash_ids: object) -> list[BlockId]:
    if not isinstance(hash_ids, list):
        raise ValueError(f"it has no list of hash_ids; {_EXAMPLE}")
    if len(hash_ids) > MAX_KEYS:
        raise ValueError(f"it has over {MAX_KEYS:,} hash_ids")
    if set(map(type, hash_ids)) <= {int}:
        return hash_ids
    return list(map(_parse_block_id, hash_ids))


def _parse_block_id(hash_id: object) -> BlockId:
    """7, 7.0 and "7" are one id."""
    if type(hash_id) is int:
        return hash_id
    # Beyond 2**53 a float has lost digits, and may stand for several ids.
    if isinstance(hash_id, float) and hash_id.is_integer() and abs(hash_id) <= 2**53:
        return int(hash_id)
    if isinstance(hash_id, str):
        text = hash_id.strip()
        if re.fullmatch(r"-?\d{1,100}", text):
            return int(text)
        if text:
            return text
    raise ValueError(f"{json.dumps(hash_id)[:40]} is among its hash_ids, which must be whole numbers or text")


def _optional_number(value: Any) -> float | None:
    """Read a field that the replay can do without. Return None if it is missing or unusable."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if 0 <= number < 2**63:
        return number
    return None
