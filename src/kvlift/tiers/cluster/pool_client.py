"""Mooncake's calls, with what it takes to rely on them. Only a `MooncakeProcess` runs this."""

import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kvlift.tiers.cluster import messages as codes
from kvlift.tiers.cluster.messages import (
    DISK,
    FAILED,
    MEMORY,
    OUTCOMES,
    SIZED_AT_ONCE,
    UNKNOWN,
    UNSIZED,
    PoolCall,
    PoolReply,
)
from kvlift.tiers.cluster.options import ClusterOptions
from kvlift.tiers.cluster.staging import StagingBudget

RETRY_SECONDS = 2.5
"""For a full pool or a full staging buffer, both of which refuse rather than wait."""
_BATCH_ERRORS = (codes.STAGING_FULL, codes.BAD_ARGUMENT, codes.CANT_OPEN, codes.CANT_READ)
"""One chunk can cause these for every chunk of its batch, as one bad file does."""
_FULL_ERRORS = (codes.NO_ROOM, codes.OVER_QUOTA)
_SETTLED_CODES = {
    0,
    *_BATCH_ERRORS,
    *_FULL_ERRORS,
    codes.UNFINISHED,
    codes.MISSING,
    codes.LEASE_EXPIRED,
    codes.BAD_CHECKSUM,
    codes.NO_CONNECTION,
    codes.TIMED_OUT,
    codes.WRONG_SIZE,
    codes.TOO_LARGE,
    codes.NO_REPLICA,
    codes.UNKNOWN_TENANT,
}
"""After any other code, a transfer may still be under way."""

_ErrorAndNumbers = tuple[int, list[int]]


class TransferUnsettled(Exception):
    """Mooncake may yet touch the arena, so this process has to end."""


class _ObjectLocation(NamedTuple):
    origin: str
    """`MEMORY`, `DISK` or `UNKNOWN`."""
    size: int
    """`UNSIZED` unless the object is in memory."""


_NOT_LOCATED = _ObjectLocation(UNKNOWN, UNSIZED)


class _BatchBuffers(NamedTuple):
    """The arguments of Mooncake's batched transfers, with an item for each object."""

    names: list[str]
    addresses: list[list[int]]
    lengths: list[list[int]]


class PoolClient:
    """Each public method takes a batch of calls, and yields replies as soon as it has them."""

    def __init__(
        self, client: Any, new_placement: Callable[[], Any], get_address: int, put_address: int, options: ClusterOptions
    ) -> None:
        """`client` is Mooncake's `MooncakeDistributedStore`, and `new_placement` its `ReplicateConfig`.

        The spans of gets count from `get_address`, and those of puts from `put_address`.
        """
        self._client = client
        self._get_address = get_address
        self._put_address = put_address
        self._chunk_placement = new_placement()
        self._chunk_placement.preferred_segment = options.preferred_segment or ""
        self._pinned_placement = new_placement()
        self._pinned_placement.with_hard_pin = True
        self._staging = StagingBudget(options.staging_size, options.staging_ratio)
        self._logs_gets = options.tier_log

    def get(self, calls: list[PoolCall]) -> Iterator[list[PoolReply]]:
        locations = self._locate(_names_of(calls))
        origins = {}
        refusals = []
        in_memory = []
        staged = []
        for call in calls:
            location = locations.get(call.names[0], _NOT_LOCATED)
            origins[call.id] = location.origin
            if location.size == call.size:
                in_memory.append(call)
            elif location.size != UNSIZED:
                refusals.append(PoolReply(call.id, codes.WRONG_SIZE))
            elif location.origin == DISK and self._staging.exceeds_buffer(call):
                refusals.append(PoolReply(call.id, codes.TOO_LARGE))
            else:
                staged.append(call)
        outcomes: dict[int, str] = {}
        try:
            for replies in self._read_all(refusals, in_memory, staged):
                for reply in replies:
                    reply.text = FAILED if reply.error else origins[reply.id]
                    outcomes[reply.id] = reply.text
                if replies:
                    yield replies
        finally:
            if self._logs_gets:
                print(_log_line(calls, outcomes), file=sys.stderr, flush=True)

    def put(self, calls: list[PoolCall]) -> Iterator[list[PoolReply]]:
        """A reply's number is the bytes that were sent: none if the pool had the chunk."""
        replies = []
        unsent = []
        for call, exists in zip(calls, self._client.batch_is_exist(_names_of(calls)), strict=True):
            if exists:
                # A negative value is an error.
                replies.append(PoolReply(call.id, min(0, exists), [0]))
            else:
                unsent.append(call)
        yield replies
        pauses = _retry_pauses()
        while unsent:
            buffers = _buffers_of(unsent, self._put_address)
            results = self._client.batch_put_from_multi_buffers(*buffers, self._chunk_placement)
            pause = 0.0
            if any(code in _FULL_ERRORS for code in results):
                pause = next(pauses, 0.0)
            replies = []
            refused = []
            for call, code in zip(unsent, results, strict=True):
                if pause and code in _FULL_ERRORS:
                    refused.append(call)
                else:
                    replies.append(PoolReply(call.id, code, [call.size]))
            yield from _settled_only(replies)
            unsent = refused
            if unsent:
                time.sleep(pause)

    def claim(self, calls: list[PoolCall]) -> Iterator[list[PoolReply]]:
        """Put a small pinned object, unless there is one. This goes through Mooncake's buffer, not the arena."""
        for call in calls:
            name, value = call.names
            error = self._client.put(name, value.encode(), self._pinned_placement)
            if error:
                yield [PoolReply(call.id, error)]
            else:
                yield [PoolReply(call.id, text=self._client.get(name).decode(errors="replace"))]

    def ask_master(self, calls: list[PoolCall]) -> Iterator[list[PoolReply]]:
        """Answer the calls that move no data."""
        methods: dict[str, Callable[[list[str]], _ErrorAndNumbers]] = {
            "ping": lambda _: (0, []),
            "exist": self._exist,
            "find": self._find,
            "size": lambda names: (0, self._sizes(names)),
            "erase": self._erase,
            "wipe": self._wipe,
        }
        for call in calls:
            error, numbers = methods[call.verb](call.names)
            yield [PoolReply(call.id, error, numbers)]

    def _exist(self, names: list[str]) -> _ErrorAndNumbers:
        # For each object, Mooncake gives 1, 0 or a negative error.
        results = self._client.batch_is_exist(names)
        return min(0, *results), results

    def _find(self, names: list[str]) -> _ErrorAndNumbers:
        """For each object: its size, `UNSIZED`, or 0 if it is absent. It is an error only if all failed."""
        results = self._client.batch_is_exist(names)
        sizes = [UNSIZED if result == 1 else 0 for result in results]
        found_positions = [position for position, size in enumerate(sizes) if size]
        head_positions = found_positions[:SIZED_AT_ONCE]
        head_sizes = self._sizes([names[position] for position in head_positions])
        for position, size in zip(head_positions, head_sizes, strict=True):
            sizes[position] = size
        return min(0, max(results)), sizes

    def _erase(self, names: list[str]) -> _ErrorAndNumbers:
        results = set(self._client.batch_remove(names, True))
        results -= {codes.MISSING, codes.UNFINISHED}
        return min({0, *results}), []

    def _wipe(self, patterns: list[str]) -> _ErrorAndNumbers:
        counts = [self._client.remove_by_regex(pattern, True) for pattern in patterns]
        return min(0, *counts), counts

    def _sizes(self, names: list[str]) -> list[int]:
        """0 for an object that can't be had."""
        locations = self._locate(names)
        sizes = []
        for name in names:
            if name not in locations:
                sizes.append(0)
            elif locations[name].size == UNSIZED:
                # Only a call for each object tells the size of one on disk.
                sizes.append(max(0, self._client.get_size(name)))
            else:
                sizes.append(locations[name].size)
        return sizes

    def _locate(self, names: list[str]) -> dict[str, _ObjectLocation]:
        """Where each object that has a replica would be read from. Mooncake reads from memory where it can."""
        if not names:
            return {}
        locations = {}
        for name, replicas in self._client.batch_get_replica_desc(names).items():
            in_memory = [replica for replica in replicas if replica.is_memory_replica()]
            if in_memory:
                size = in_memory[0].get_memory_descriptor().buffer_descriptor.size
                locations[name] = _ObjectLocation(MEMORY, size)
            elif any(replica.is_local_disk_replica() or replica.is_disk_replica() for replica in replicas):
                locations[name] = _ObjectLocation(DISK, UNSIZED)
            elif replicas:
                locations[name] = _NOT_LOCATED
        return locations

    def _read_all(
        self, refusals: list[PoolReply], in_memory: list[PoolCall], staged: list[PoolCall]
    ) -> Iterator[list[PoolReply]]:
        yield refusals
        if in_memory:
            yield from self._read(in_memory)
        for batch in self._staging.split(staged):
            with self._staging.room_for(batch):
                yield from self._read(batch)

    def _read(self, calls: list[PoolCall]) -> Iterator[list[PoolReply]]:
        """Other hosts fill the owner's buffer too, so a batch that is refused is halved, and a lone chunk waits."""
        for pause in _retry_pauses():
            results = self._client.batch_get_into_multi_buffers(*_buffers_of(calls, self._get_address))
            if len(calls) > 1 or results[0] != codes.STAGING_FULL:
                break
            time.sleep(pause)
        replies = []
        refused = []
        for call, result in zip(calls, results, strict=True):
            if result in _BATCH_ERRORS and len(calls) > 1:
                refused.append(call)
            else:
                replies.append(PoolReply(call.id, self._error_of_read(call, result)))
        yield from _settled_only(replies)
        middle = len(refused) // 2
        for half in (refused[:middle], refused[middle:]):
            if half:
                yield from self._read(half)

    def _error_of_read(self, call: PoolCall, result: int) -> int:
        """`result` is the number of bytes that Mooncake has read, or a negative error."""
        if result == call.size:
            return 0
        if result >= 0:
            return codes.WRONG_SIZE
        # An owner has the same code for a chunk that exceeds its whole buffer as for one of the wrong size.
        if result == codes.BAD_ARGUMENT and self._client.get_size(call.names[0]) == call.size:
            return codes.TOO_LARGE
        return result


def _buffers_of(calls: Sequence[PoolCall], base_address: int) -> _BatchBuffers:
    addresses = []
    lengths = []
    for call in calls:
        addresses.append([base_address + offset for offset, _ in call.spans])
        lengths.append([length for _, length in call.spans])
    return _BatchBuffers(_names_of(calls), addresses, lengths)


def _names_of(calls: Sequence[PoolCall]) -> list[str]:
    return [call.names[0] for call in calls]


def _settled_only(replies: list[PoolReply]) -> Iterator[list[PoolReply]]:
    """A reply gives its pages back to the store. A call whose pages aren't safe yet is left to this process's end."""
    settled = [reply for reply in replies if reply.error in _SETTLED_CODES]
    yield settled
    if len(settled) < len(replies):
        raise TransferUnsettled


def _retry_pauses() -> Iterator[float]:
    deadline = time.monotonic() + RETRY_SECONDS
    pause = 0.002
    while time.monotonic() < deadline:
        # At random, or hosts that collided would collide again.
        yield random.uniform(pause / 2, pause)
        pause = min(2 * pause, 0.1)


def _log_line(calls: Sequence[PoolCall], outcomes: dict[int, str]) -> str:
    num_chunks = Counter[str]()
    num_bytes = Counter[str]()
    for call in calls:
        outcome = outcomes.get(call.id, FAILED)
        num_chunks[outcome] += 1
        num_bytes[outcome] += call.size
    request_ids = dict.fromkeys(call.request_id for call in calls if call.request_id)
    requests = ", ".join(map(repr, request_ids)) or "a load"
    parts = [f"{outcome} {num_chunks[outcome]} ({num_bytes[outcome]} B)" for outcome in OUTCOMES]
    return f"kvlift: cluster chunks for {requests}: {', '.join(parts)}"
