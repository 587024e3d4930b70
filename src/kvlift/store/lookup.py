"""Finding out which tier has a chunk. Only the tiers that hosts share have to be asked."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from kvlift.core.context import RequestContext
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.tiers import ABSENT, IN_HOST, TIER_FLAGS
from kvlift.store.index import HostIndex
from kvlift.store.prefetcher import Prefetcher
from kvlift.tiers.executor import SharedTierExecutor, TierExecutor
from kvlift.tiers.tier import LookupQuery


class TierLookup:
    def __init__(self, index: HostIndex, prefetcher: Prefetcher, executors: Sequence[TierExecutor]) -> None:
        """`executors` are those of all lower tiers, the fastest first."""
        self._index = index
        self._prefetcher = prefetcher
        self._executors = executors
        self._shared_executors = [executor for executor in executors if isinstance(executor, SharedTierExecutor)]

    def start(
        self,
        keys: Sequence[bytes],
        lookback_chunks: Sequence[int],
        context: RequestContext,
        on_answer: Callable[[bytes], object],
        probe_spaces: Sequence[bytes] = (),
    ) -> bytes | None:
        """Return the `tier_flags`. If a shared tier has to be asked first, return None, and call `on_answer` later.

        The arguments and the flags are those of a `protocol.LookupRequest`.
        """
        if not self._executors and self._index.tally.chunks.keys().isdisjoint(probe_spaces):
            return self._index.lookup(keys) + bytes(len(probe_spaces))
        missing_positions = self._not_on_this_host(keys) if self._shared_executors else ()
        if not missing_positions:
            tier_flags = self.tier_flags(keys)
            probe_keys = _probe_keys(probe_spaces, keys, lookback_chunks, tier_flags)
            return tier_flags + self.tier_flags(probe_keys).ljust(len(probe_spaces), bytes([ABSENT]))
        flags_on_host = bytearray([IN_HOST]) * len(keys)
        for position in missing_positions:
            flags_on_host[position] = ABSENT
        probe_keys = _probe_keys(probe_spaces, keys, lookback_chunks, flags_on_host)
        query = LookupQuery(keys, missing_positions, lookback_chunks, context, probe_keys)
        too_slow = [executor for executor in self._shared_executors if not executor.tier.is_worth_asking(query)]
        awaited: set[SharedTierExecutor] = set()

        def all_flags() -> bytes:
            return self.tier_flags(keys, too_slow) + self.tier_flags(probe_keys, too_slow)

        def after_answer(executor: SharedTierExecutor) -> None:
            awaited.remove(executor)
            if not awaited:
                on_answer(all_flags())

        for executor in self._shared_executors:
            if executor not in too_slow and executor.find(query, partial(after_answer, executor)):
                awaited.add(executor)
        if awaited:
            return None
        return all_flags()

    def tier_flags(self, keys: Sequence[bytes], left_out: Collection[TierExecutor] = ()) -> bytes:
        """For each key: the flag of the fastest tier that is known to have its chunk, or `ABSENT`.

        A prefetched chunk keeps the flag of the tier that it came from, until it has been loaded.
        """
        if not self._executors:
            return self._index.lookup(keys)
        host_keys = self._index.keys
        source_tiers = self._prefetcher.source_tiers
        flags = [TIER_FLAGS[source_tiers.get(key, "host")] if key in host_keys else ABSENT for key in keys]
        for executor in self._executors:
            if ABSENT not in flags:
                break
            if not executor.serves_lookups or executor in left_out:
                continue
            tier_keys = executor.tier.keys
            tier_flag = TIER_FLAGS[executor.tier.name]
            for position, key in enumerate(keys):
                if not flags[position] and key in tier_keys:
                    flags[position] = tier_flag
        return bytes(flags)

    def prefetched_among(self, keys: Sequence[bytes]) -> dict[int, int]:
        """For each chunk that was prefetched and not yet loaded: its position, and the flag of its tier."""
        source_tiers = self._prefetcher.source_tiers
        if not source_tiers:
            return {}
        return {position: TIER_FLAGS[source_tiers[key]] for position, key in enumerate(keys) if key in source_tiers}

    def may_arrive(self, keys: Sequence[bytes], context: RequestContext) -> bool:
        """Whether the first of a load's chunks, which is not in host memory, is worth waiting for."""
        if self._prefetcher.is_coming(keys[0], context):
            return True
        if not self._shared_executors:
            return False
        # The load's lookup may be long past, and did not ask about chunks that have left this host since.
        absent_keys = [keys[position] for position in self._not_on_this_host(keys)]
        if not absent_keys or absent_keys[0] != keys[0]:
            # A disk's pause ends by the clock, so the first chunk may have come within reach just now.
            return True
        answers_to_come = [executor.inquire(absent_keys, context) for executor in self._shared_executors]
        return any(answers_to_come)

    def _not_on_this_host(self, keys: Sequence[bytes]) -> list[int]:
        """Their positions among `keys`."""
        host_keys = self._index.keys
        positions = [position for position, key in enumerate(keys) if key not in host_keys]
        for executor in self._executors:
            if executor not in self._shared_executors and executor.is_readable:
                tier_keys = executor.tier.keys
                positions = [position for position in positions if keys[position] not in tier_keys]
        return positions


def _probe_keys(
    spaces: Sequence[bytes], keys: Sequence[bytes], lookback_chunks: Sequence[int], tier_flags: bytes | bytearray
) -> list[bytes]:
    """For each space, its key for the first chunk that is absent. Empty if none is."""
    if not spaces or ABSENT not in tier_flags:
        return []
    num_shards = len(lookback_chunks)
    # A hit lacks most of its earlier windows, so full attention shows best where it ends.
    gaps = [tier_flags[index::num_shards].find(ABSENT) for index in range(num_shards) if not lookback_chunks[index]]
    chunk = min((gap for gap in gaps if gap >= 0), default=tier_flags.find(ABSENT) // num_shards)
    digest = keys[chunk * num_shards][SPACE_BYTES:]
    return [space + digest for space in spaces]
