"""How often a pool has been cleared, which is part of each object's name.

An owner that restarts lists all that its SSD ever held, also what was removed. So a clear moves its chunks on to new
names, and nobody asks for the old ones again. The count is kept for the whole deployment and for each space, as tiny
pinned objects whose mere existence tells it. Those are lost with their owner, so every host puts them again.
"""

import threading
import time
from collections.abc import Collection, Iterable, Mapping

from kvlift.tiers.cluster.child import Child
from kvlift.tiers.cluster.membership import check

EVERY_SPACE = "all"
BITS = 20
MARK_SECONDS = 5.0
"""A full pool refuses a put until it has evicted."""


class Generations:
    """Any thread may use it. All methods but `of` wait for the pool, and fail with an `OSError`."""

    def __init__(self, prefix: str, remembered: Mapping[str, int]) -> None:
        self._prefix, self._lock = prefix, threading.Lock()
        self.clears = {EVERY_SPACE: 0, **remembered}
        """By scope: `EVERY_SPACE`, or a space in hex. It is replaced, and never changed."""
        self._learnt: set[str] = set()

    def of(self, space: bytes) -> int:
        clears = self.clears
        return clears[EVERY_SPACE] + clears.get(space.hex(), 0)

    def watch(self, client: Child, spaces: Iterable[bytes]) -> None:
        """Call before naming an object in one of these."""
        if scopes := {EVERY_SPACE, *(space.hex() for space in spaces)} - self._learnt:
            self._learn(client, scopes)

    def keep(self, client: Child) -> None:
        """Learn of other hosts' clears, and put back the marks that the pool has lost."""
        self._learn(client, self.clears)
        self._mark(client)

    def advance(self, client: Child, scopes: Collection[str]) -> None:
        """Count one more clear. This host goes by it even if the pool can't be told yet."""
        self._learn(client, scopes)
        self._raise({scope: self.clears[scope] + 1 for scope in scopes})
        deadline = time.monotonic() + MARK_SECONDS
        while not self._mark(client):
            if time.monotonic() > deadline:
                raise OSError("the pool has no room to record the clear, as when its owners are down")
            time.sleep(0.1)

    def _learn(self, client: Child, scopes: Iterable[str]) -> None:
        known = {scope: self.clears.get(scope, 0) for scope in scopes}
        unsure = {*known}
        while unsure:
            asked = [(scope, count) for scope in unsure for count in _marks_after(known[scope])]
            found = [mark for mark, exists in zip(asked, self._exist(client, asked), strict=True) if exists]
            known |= dict(sorted(found))
            unsure = {scope for scope, _ in found}
        self._raise(known)
        self._learnt.update(known)

    def _mark(self, client: Child) -> bool:
        """Whether the pool now has all marks."""
        marks = [(scope, mark) for scope, count in self.clears.items() for mark in _marks_of(count)]
        lost = [mark for mark, exists in zip(marks, self._exist(client, marks), strict=True) if not exists]
        return all(client.start("claim", [self._name(*mark), "1"]).result().text for mark in lost)

    def _raise(self, clears: Mapping[str, int]) -> None:
        with self._lock:
            self.clears = self.clears | {scope: max(n, self.clears.get(scope, 0)) for scope, n in clears.items()}

    def _exist(self, client: Child, marks: Collection[tuple[str, int]]) -> list[int]:
        return check(client.start("exist", [self._name(*mark) for mark in marks]).result()).numbers if marks else []

    def _name(self, scope: str, count: int) -> str:
        return f"{self._prefix}{scope}/{count}"


def _marks_of(count: int) -> set[int]:
    """A count with ever more of its low bits cleared: 13 has 13, 12 and 8. So few are kept, however large it gets."""
    return {count >> bit << bit for bit in range(count.bit_length())}


def _marks_after(count: int) -> set[int]:
    """Every larger count has one of these among its marks."""
    return {(count >> bit) + 1 << bit for bit in range(BITS)}
