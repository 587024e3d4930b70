"""A cache of runs that holds no data, and tells how an order of eviction would have done."""

from collections.abc import Sequence

from kvlift.eviction.order import Order, Verdict


class Shadow:
    def __init__(self) -> None:
        self._order = Order[int]()
        self._held: dict[int, int] = {}
        self._chunks = 0

    @property
    def next_victim(self) -> int | None:
        return next(self._order.victims(), None)

    def take(self, run: int, chunks: int) -> int:
        """Remove up to so many of a run's chunks, and return how many there were."""
        if not (held := self._held.get(run)):
            return 0
        if chunks < held:
            self._held[run] -= chunks
        else:
            del self._held[run]
            self._order.forget(run)
        self._chunks -= (taken := min(chunks, held))
        return taken

    def add(self, runs: Sequence[int], sizes: Sequence[int], verdict: Verdict, capacity: int) -> None:
        """The verdict counts runs, where a store's counts chunks."""
        self._chunks += sum(sizes)
        victims, excess = [], self._chunks - capacity
        for run in self._order.victims() if excess > 0 else ():
            victims.append((run, excess))
            if (excess := excess - self._held[run]) <= 0:
                break
        for victim in victims:
            self.take(*victim)
        self._held.update(zip(runs, sizes, strict=True))
        self._order.touch(runs)
        self._order.settle(runs, verdict)
