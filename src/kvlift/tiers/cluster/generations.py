"""How often a pool has been cleared, which is part of each object's name.

An owner that restarts lists all that its SSD ever held, also what was removed. So a clear moves its chunks on to new
names, and nobody asks for the old ones again. The count is kept for the whole deployment and for each space, as tiny
pinned objects (*marks*) whose mere existence tells it. Those are lost with their owner, so every host puts them again.
"""

import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from kvlift.tiers.cluster.messages import raise_on_error
from kvlift.tiers.cluster.process import MooncakeProcess

EVERY_SPACE = "all"
COUNT_BITS = 20
MARK_SECONDS = 5.0
"""How long a clear tries to put its marks. A full pool refuses a put until it has evicted."""

_Mark = tuple[str, int]
"""A scope, and a number of clears that it has reached."""


class ClearGenerations:
    """Any thread may use it. All methods but `generation_of` wait for the pool, and fail with an `OSError`."""

    def __init__(self, name_prefix: str, remembered_clears: Mapping[str, int]) -> None:
        self.clears = {EVERY_SPACE: 0, **remembered_clears}
        """By scope: `EVERY_SPACE`, or a space in hex. It is replaced, and never changed."""
        self._name_prefix = name_prefix
        self._lock = threading.Lock()
        self._learnt_scopes: set[str] = set()

    def generation_of(self, space: bytes) -> int:
        clears = self.clears
        return clears[EVERY_SPACE] + clears.get(space.hex(), 0)

    def watch(self, client: MooncakeProcess, spaces: Iterable[bytes]) -> None:
        """Call before naming an object in one of these spaces."""
        scopes = {EVERY_SPACE, *(space.hex() for space in spaces)}
        new_scopes = scopes - self._learnt_scopes
        if new_scopes:
            self._learn(client, new_scopes)

    def refresh(self, client: MooncakeProcess) -> None:
        """Learn of other hosts' clears, and put back the marks that the pool has lost."""
        self._learn(client, self.clears)
        self._put_marks(client)

    def advance(self, client: MooncakeProcess, scopes: Collection[str]) -> None:
        """Count one more clear. This host goes by it even if the pool can't be told yet."""
        self._learn(client, scopes)
        self._raise_to({scope: self.clears[scope] + 1 for scope in scopes})
        deadline = time.monotonic() + MARK_SECONDS
        while not self._put_marks(client):
            if time.monotonic() > deadline:
                raise OSError("the pool has no room to record the clear, as when its owners are down")
            time.sleep(0.1)

    def _learn(self, client: MooncakeProcess, scopes: Iterable[str]) -> None:
        """Climb from the counts that we know, until the pool has no higher mark."""
        clears = {scope: self.clears.get(scope, 0) for scope in scopes}
        climbing_scopes = set(clears)
        while climbing_scopes:
            marks = [(scope, count) for scope in climbing_scopes for count in _marks_after(clears[scope])]
            climbing_scopes = set()
            for scope, count in self._existing(client, marks):
                clears[scope] = max(clears[scope], count)
                climbing_scopes.add(scope)
        self._raise_to(clears)
        self._learnt_scopes.update(clears)

    def _put_marks(self, client: MooncakeProcess) -> bool:
        """Return whether the pool now has all marks."""
        marks = [(scope, mark) for scope, count in self.clears.items() for mark in _marks_of(count)]
        existing = self._existing(client, marks)
        for mark in marks:
            if mark in existing:
                continue
            reply = client.submit("claim", [self._name_of(mark), "1"]).result()
            if not reply.text:
                return False
        return True

    def _raise_to(self, clears: Mapping[str, int]) -> None:
        with self._lock:
            raised = {scope: max(count, self.clears.get(scope, 0)) for scope, count in clears.items()}
            self.clears = self.clears | raised

    def _existing(self, client: MooncakeProcess, marks: Sequence[_Mark]) -> set[_Mark]:
        if not marks:
            return set()
        reply = client.submit("exist", [self._name_of(mark) for mark in marks]).result()
        raise_on_error(reply)
        return {mark for mark, exists in zip(marks, reply.numbers, strict=True) if exists}

    def _name_of(self, mark: _Mark) -> str:
        scope, count = mark
        return f"{self._name_prefix}{scope}/{count}"


def _marks_of(count: int) -> set[int]:
    """A count with ever more of its low bits cleared: 13 has 13, 12 and 8. So few are kept, however large it gets."""
    return {(count >> bit) << bit for bit in range(count.bit_length())}


def _marks_after(count: int) -> set[int]:
    """Every larger count has one of these among its marks."""
    return {((count >> bit) + 1) << bit for bit in range(COUNT_BITS)}
