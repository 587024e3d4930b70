"""A ghost cache: it holds runs but no data, and so shows how many hits an eviction order would have had."""

from collections.abc import Sequence

from kvlift.eviction.order import EvictionOrder, PrefixTTLs


class GhostCache:
    def __init__(self) -> None:
        self._order = EvictionOrder[int]()
        self._keys_by_run: dict[int, int] = {}
        """How many of each run's keys are still cached."""
        self._num_keys = 0

    @property
    def next_victim(self) -> int | None:
        """The run that would be evicted next."""
        return next(self._order.victims(), None)

    def remove(self, run_id: int, num_keys: int) -> int:
        """Remove up to `num_keys` of a run's keys, and return how many were there to remove."""
        num_cached = self._keys_by_run.get(run_id)
        if not num_cached:
            return 0
        if num_keys < num_cached:
            self._keys_by_run[run_id] -= num_keys
            self._num_keys -= num_keys
            return num_keys
        del self._keys_by_run[run_id]
        self._order.forget(run_id)
        self._num_keys -= num_cached
        return num_cached

    def add(self, run_ids: Sequence[int], run_lengths: Sequence[int], ttls: PrefixTTLs, capacity: int) -> None:
        """Admit a prefix's runs, and evict others for them. `ttls` counts runs, where a store's counts keys."""
        self._num_keys += sum(run_lengths)
        if self._num_keys > capacity:
            self._evict(self._num_keys - capacity)
        self._keys_by_run.update(zip(run_ids, run_lengths, strict=True))
        self._order.touch(run_ids)
        self._order.apply_ttls(run_ids, ttls)

    def _evict(self, num_keys: int) -> None:
        # The order must not change while its victims are read.
        victims = []
        for run_id in self._order.victims():
            victims.append((run_id, num_keys))
            num_keys -= self._keys_by_run[run_id]
            if num_keys <= 0:
                break
        for run_id, max_keys in victims:
            self.remove(run_id, max_keys)
