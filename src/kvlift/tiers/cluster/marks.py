"""Counters in a pool, kept as tiny pinned objects (*marks*) whose mere existence tells a count.

A mark is lost with its owner, so every host that knows a count puts its marks again.
"""

import time
from collections.abc import Mapping, Sequence

from kvlift.tiers.cluster.messages import raise_on_error
from kvlift.tiers.cluster.process import MooncakeProcess

COUNT_BITS = 20
MARK_SECONDS = 5.0
"""How long a clear tries to put its marks. A full pool refuses a put until it has evicted."""

_Mark = tuple[str, int]
"""A scope, and a number of clears that it has reached."""


class ClearMarks:
    """Counts are by scope. Every method waits for the pool, and fails with an `OSError`."""

    def __init__(self, name_prefix: str) -> None:
        self.name_prefix = name_prefix

    def read(self, client: MooncakeProcess, known_counts: Mapping[str, int]) -> dict[str, int]:
        """Climb from the counts that we know, until the pool has no higher mark."""
        counts = dict(known_counts)
        climbing_scopes = set(counts)
        while climbing_scopes:
            marks = [(scope, count) for scope in climbing_scopes for count in _marks_after(counts[scope])]
            climbing_scopes = set()
            for scope, count in self._existing(client, marks):
                counts[scope] = max(counts[scope], count)
                climbing_scopes.add(scope)
        return counts

    def put(self, client: MooncakeProcess, counts: Mapping[str, int]) -> bool:
        """Return whether the pool now has all marks of these counts."""
        marks = [(scope, mark) for scope, count in counts.items() for mark in _marks_of(count)]
        existing = self._existing(client, marks)
        for mark in marks:
            if mark in existing:
                continue
            reply = client.submit("claim", [self._name_of(mark), "1"]).result()
            if not reply.text:
                return False
        return True

    def put_or_raise(self, client: MooncakeProcess, counts: Mapping[str, int]) -> None:
        deadline = time.monotonic() + MARK_SECONDS
        while not self.put(client, counts):
            if time.monotonic() > deadline:
                raise OSError("the pool has no room to record the clear, as when its owners are down")
            time.sleep(0.1)

    def _existing(self, client: MooncakeProcess, marks: Sequence[_Mark]) -> set[_Mark]:
        if not marks:
            return set()
        reply = client.submit("exist", [self._name_of(mark) for mark in marks]).result()
        raise_on_error(reply)
        return {mark for mark, exists in zip(marks, reply.numbers, strict=True) if exists}

    def _name_of(self, mark: _Mark) -> str:
        scope, count = mark
        return f"{self.name_prefix}{scope}/{count}"


def _marks_of(count: int) -> set[int]:
    """A count with ever more of its low bits cleared: 13 has 13, 12 and 8. So few are kept, however large it gets."""
    return {(count >> bit) << bit for bit in range(count.bit_length())}


def _marks_after(count: int) -> set[int]:
    """Every larger count has one of these among its marks."""
    return {((count >> bit) + 1) << bit for bit in range(COUNT_BITS)}
