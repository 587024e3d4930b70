"""Mooncake's calls, with what it takes to rely on them. Only a child of the store runs this."""

import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kvlift.core.places import PAGE
from kvlift.tiers.cluster import messages as codes
from kvlift.tiers.cluster.messages import DISK, FAILED, MEMORY, OUTCOMES, SIZED_AT_ONCE, UNKNOWN, UNSIZED, Call, Reply
from kvlift.tiers.cluster.options import Options

RETRY_SECONDS = 2.5
"""For a full pool or a full staging buffer, both of which refuse rather than wait."""
# One bad file fails every key of its batch.
_SHARED = (codes.STAGING_FULL, codes.BAD_ARGUMENT, codes.CANT_OPEN, codes.CANT_READ)
# After any other code, a transfer may still be under way.
_SETTLED = {
    *(0, *_SHARED, codes.NO_ROOM, codes.UNFINISHED, codes.MISSING, codes.LEASE_EXPIRED),
    *(codes.BAD_CHECKSUM, codes.NO_CONNECTION, codes.TIMED_OUT, codes.WRONG_SIZE, codes.TOO_LARGE),
    *(codes.NO_REPLICA, codes.OVER_QUOTA, codes.UNKNOWN_TENANT),
}
_FULL = (codes.NO_ROOM, codes.OVER_QUOTA)

Outcome = tuple[int, list[int]]
"""A reply's error and numbers."""


class Unsafe(Exception):
    """Mooncake may yet touch the arena, so this process has to end."""


class Staging:
    """This host's share of the buffer through which an owner reads its SSD."""

    def __init__(self, size: int, ratio: float) -> None:
        self.size, self._share = size, int(size * ratio)
        self._used = 0
        self._changed = threading.Condition()

    @staticmethod
    def cost(call: Call) -> int:
        return call.size + 2 * PAGE

    def split(self, calls: Sequence[Call]) -> Iterator[list[Call]]:
        """Batches that fit the share. A chunk that exceeds it goes alone."""
        batch, room = list[Call](), self._share
        for call in calls:
            if batch and self.cost(call) > room:
                yield batch
                batch, room = [], self._share
            batch.append(call)
            room -= self.cost(call)
        if batch:
            yield batch

    @contextmanager
    def room_for(self, batch: Sequence[Call]) -> Iterator[None]:
        cost = sum(map(self.cost, batch))
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + cost <= self._share)
            self._used += cost
        try:
            yield
        finally:
            with self._changed:
                self._used -= cost
                self._changed.notify_all()


class Pool:
    """Each method yields replies as soon as it has them."""

    def __init__(self, client: Any, new_placement: Callable[[], Any], address: int, options: Options) -> None:
        self._client, self._address = client, address
        self._placement, self._pinned = new_placement(), new_placement()
        self._placement.preferred_segment = options.preferred_segment or ""
        self._pinned.with_hard_pin = True
        self._staging = Staging(options.staging_size, options.staging_ratio)
        self._logs = options.tier_log

    def get(self, calls: list[Call]) -> Iterator[list[Reply]]:
        found = self._locate([call.names[0] for call in calls])
        origins, refused, in_memory, staged = {}, [], [], []
        for call in calls:
            origins[call.id], size = found.get(call.names[0], (UNKNOWN, UNSIZED))
            if size == call.size:
                in_memory.append(call)
            elif size != UNSIZED:
                refused.append(Reply(call.id, codes.WRONG_SIZE))
            elif origins[call.id] == DISK and Staging.cost(call) > self._staging.size:
                refused.append(Reply(call.id, codes.TOO_LARGE))
            else:
                staged.append(call)
        served: dict[int, str] = {}
        try:
            for replies in filter(None, self._get(refused, in_memory, staged)):
                for reply in replies:
                    reply.text = served[reply.id] = FAILED if reply.error else origins[reply.id]
                yield replies
        finally:
            if self._logs:
                print(_log_line(calls, served), file=sys.stderr, flush=True)

    def put(self, calls: list[Call]) -> Iterator[list[Reply]]:
        """A reply's number is the bytes that were sent: none if the pool had the chunk."""
        had = dict(zip([call.id for call in calls], self._client.batch_is_exist(_names(calls)), strict=True))
        yield [Reply(call.id, min(0, had[call.id]), [0]) for call in calls if had[call.id]]
        calls, pauses = [call for call in calls if not had[call.id]], _pauses()
        while calls:
            results = self._client.batch_put_from_multi_buffers(*self._buffers(calls), self._placement)
            again = _FULL if any(code in _FULL for code in results) and (pause := next(pauses, 0)) else ()
            outcomes = [*zip(calls, results, strict=True)]
            yield from _settled([Reply(call.id, code, [call.size]) for call, code in outcomes if code not in again])
            if calls := [call for call, code in outcomes if code in again]:
                time.sleep(pause)

    def claim(self, calls: list[Call]) -> Iterator[list[Reply]]:
        """Put a small pinned object, unless there is one. This goes through Mooncake's buffer, not the arena."""
        for call in calls:
            name, value = call.names
            error = self._client.put(name, value.encode(), self._pinned)
            held = b"" if error else self._client.get(name)
            yield [Reply(call.id, error, text=held.decode(errors="replace"))]

    def chore(self, calls: list[Call]) -> Iterator[list[Reply]]:
        chores: dict[str, Callable[[list[str]], Outcome]] = {
            "ping": lambda _: (0, []),
            "exist": self._exist,
            "find": self._find,
            "size": self._size,
            "erase": self._erase,
            "wipe": self._wipe,
        }
        yield [Reply(call.id, *chores[call.verb](call.names)) for call in calls]

    def _exist(self, names: list[str]) -> Outcome:
        exist = self._client.batch_is_exist(names)
        return min(0, *exist), exist

    def _find(self, names: list[str]) -> Outcome:
        exist = self._client.batch_is_exist(names)
        sizes = [UNSIZED * (own == 1) for own in exist]
        head = [at for at, size in enumerate(sizes) if size][:SIZED_AT_ONCE]
        for at, size in zip(head, self._size([names[at] for at in head])[1], strict=True):
            sizes[at] = size
        return min(0, max(exist)), sizes

    def _erase(self, names: list[str]) -> Outcome:
        return min({0, *self._client.batch_remove(names, True)} - {codes.MISSING, codes.UNFINISHED}), []

    def _wipe(self, patterns: list[str]) -> Outcome:
        counts = [self._client.remove_by_regex(pattern, True) for pattern in patterns]
        return min(0, *counts), counts

    def _size(self, names: list[str]) -> Outcome:
        """0 for an object that can't be had."""
        found = self._locate(names)
        sizes = [found[name][1] if name in found else 0 for name in names]
        # Only a call for each object tells the size of one on disk.
        return 0, [
            max(0, self._client.get_size(n)) if size == UNSIZED else size for n, size in zip(names, sizes, strict=True)
        ]

    def _locate(self, names: list[str]) -> dict[str, tuple[str, int]]:
        """Origin and size. Mooncake reads from memory where it can."""
        found = {}
        for name, replicas in (self._client.batch_get_replica_desc(names) if names else {}).items():
            if memory := [own for own in replicas if own.is_memory_replica()]:
                found[name] = MEMORY, memory[0].get_memory_descriptor().buffer_descriptor.size
            elif replicas:
                on_disk = any(own.is_local_disk_replica() or own.is_disk_replica() for own in replicas)
                found[name] = DISK if on_disk else UNKNOWN, UNSIZED
        return found

    def _get(self, refused: list[Reply], in_memory: list[Call], staged: list[Call]) -> Iterator[list[Reply]]:
        yield refused
        if in_memory:
            yield from self._read(in_memory)
        for batch in self._staging.split(staged):
            with self._staging.room_for(batch):
                yield from self._read(batch)

    def _read(self, calls: list[Call]) -> Iterator[list[Reply]]:
        """Other hosts fill the owner's buffer too, so a batch that is refused is halved, and a lone chunk waits."""
        for pause in _pauses():
            results = self._client.batch_get_into_multi_buffers(*self._buffers(calls))
            if len(calls) > 1 or results[0] != codes.STAGING_FULL:
                break
            time.sleep(pause)
        again, replies = [], []
        for call, code in zip(calls, results, strict=True):
            if code in _SHARED and len(calls) > 1:
                again.append(call)
            elif code == codes.BAD_ARGUMENT and self._client.get_size(call.names[0]) == call.size:
                # An owner has the same code for a chunk that exceeds its whole buffer as for one of the wrong size.
                replies.append(Reply(call.id, codes.TOO_LARGE))
            else:
                replies.append(Reply(call.id, 0 if code == call.size else code if code < 0 else codes.WRONG_SIZE))
        yield from _settled(replies)
        for half in filter(None, (again[: len(again) // 2], again[len(again) // 2 :])):
            yield from self._read(half)

    def _buffers(self, calls: Sequence[Call]) -> tuple[list[str], list[list[int]], list[list[int]]]:
        addresses = [[self._address + offset for offset, _ in call.spans] for call in calls]
        return _names(calls), addresses, [[length for _, length in call.spans] for call in calls]


def _names(calls: Sequence[Call]) -> list[str]:
    return [call.names[0] for call in calls]


def _settled(replies: list[Reply]) -> Iterator[list[Reply]]:
    """A reply gives its pages back to the store, so one that can't is left to this process's end."""
    yield [reply for reply in replies if reply.error in _SETTLED]
    if any(reply.error not in _SETTLED for reply in replies):
        raise Unsafe


def _pauses() -> Iterator[float]:
    deadline, pause = time.monotonic() + RETRY_SECONDS, 0.002
    while time.monotonic() < deadline:
        # At random, or hosts that collided would collide again.
        yield random.uniform(pause / 2, pause)
        pause = min(2 * pause, 0.1)


def _log_line(calls: Sequence[Call], served: dict[int, str]) -> str:
    chunks, sizes = Counter[str](), Counter[str]()
    for call in calls:
        chunks[origin := served.get(call.id, FAILED)] += 1
        sizes[origin] += call.size
    requests = ", ".join(map(repr, dict.fromkeys(call.request for call in calls if call.request))) or "a load"
    parts = (f"{origin} {chunks[origin]} ({sizes[origin]} B)" for origin in OUTCOMES)
    return f"kvlift: cluster chunks for {requests}: {', '.join(parts)}"
