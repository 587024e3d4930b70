"""One lookup's questions to a bucket. It is made on the store's thread, and run on another."""

import time
from collections.abc import Collection, Container

from kvlift.tiers.executor import LOOKUP_DEADLINE_SECONDS
from kvlift.tiers.object_store.objects import ChunkObjects, StoredObject
from kvlift.tiers.object_store.search import PrefixSearch
from kvlift.tiers.tier import LookupQuery

SEARCH_SECONDS = 0.8 * LOOKUP_DEADLINE_SECONDS
"""A search that takes longer ends with the hit that it has found so far."""


class BucketLookup:
    def __init__(self, objects: ChunkObjects, query: LookupQuery, holes: Container[bytes], max_size: int) -> None:
        """An object larger than `max_size` counts as absent."""
        self.query = query
        self.answers: dict[int, StoredObject | None] = {}
        """By position, for the chunks that were asked about."""
        self.probe_answers: dict[bytes, StoredObject | None] = {}
        """For the query's `probe_keys`, which go with the first round."""
        self.first_round_seconds = 0.0
        self.stored_hashes: list[str] = []
        """For each of `result.stored`."""
        self._objects = objects
        self._max_size = max_size
        self._search = PrefixSearch(query, holes, self._probe)
        self.result = self._search.result
        self._started_at = 0.0

    def run(self) -> None:
        self._started_at = time.monotonic()
        try:
            self._search.run()
        except TimeoutError:
            if not self.answers:
                raise TimeoutError(f"no answer in {SEARCH_SECONDS:g} seconds") from None
        self.stored_hashes = [
            self._objects.names.key_hash(self.query.keys[position]) for position in self.result.stored
        ]

    def _probe(self, positions: Collection[int]) -> set[int]:
        unasked = [position for position in positions if position not in self.answers]
        keys = [self.query.keys[position] for position in unasked]
        probe_keys = [key for key in self.query.probe_keys if key not in self.probe_answers]
        seconds_left = self._started_at + SEARCH_SECONDS - time.monotonic()
        answers = self._objects.head_all(keys + probe_keys, self.query.context.tenant, seconds_left)
        self.answers.update(zip(unasked, answers[: len(keys)], strict=True))
        self.probe_answers.update(zip(probe_keys, answers[len(keys) :], strict=True))
        self.first_round_seconds = self.first_round_seconds or time.monotonic() - self._started_at
        return {position for position in positions if self._is_loadable(self.answers[position])}

    def _is_loadable(self, stored: StoredObject | None) -> bool:
        return stored is not None and stored.is_whole_pages and stored.size <= self._max_size
