"""Finding out which tier has a chunk. Only a tier that hosts share, the cluster, has to be asked."""

from collections.abc import Callable, Sequence

from kvlift.core.context import RequestContext
from kvlift.core.tiers import ABSENT, TIER_FLAGS
from kvlift.store.index import HostIndex
from kvlift.store.prefetcher import Prefetcher
from kvlift.tiers.executor import SharedTierExecutor, TierExecutor


class TierLookup:
    def __init__(
        self,
        index: HostIndex,
        prefetcher: Prefetcher,
        executors: Sequence[TierExecutor],
        shared_executor: SharedTierExecutor | None,
    ) -> None:
        """`executors` are those of all lower tiers, the fastest first. `shared_executor` is one of them."""
        self.has_shared_tier = shared_executor is not None
        self._index = index
        self._prefetcher = prefetcher
        self._executors = executors
        self._shared_executor = shared_executor

    def tier_flags(self, keys: Sequence[bytes]) -> bytes:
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
            if not executor.serves_lookups:
                continue
            tier_keys = executor.tier.keys
            tier_flag = TIER_FLAGS[executor.tier.name]
            for position, key in enumerate(keys):
                if not flags[position] and key in tier_keys:
                    flags[position] = tier_flag
        return bytes(flags)

    def ask_shared_tier(self, keys: Sequence[bytes], context: RequestContext, on_answer: Callable[[], object]) -> bool:
        """Ask about the chunks that this host lacks. If it returns True, `tier_flags` should wait for `on_answer`."""
        if not self._shared_executor:
            return False
        return self._shared_executor.find(self._not_on_this_host(keys), context, on_answer)

    def prefetched_among(self, keys: Sequence[bytes]) -> dict[int, int]:
        """For each chunk that was prefetched and not yet loaded: its position, and the flag of its tier."""
        source_tiers = self._prefetcher.source_tiers
        if not source_tiers:
            return {}
        return {position: TIER_FLAGS[source_tiers[key]] for position, key in enumerate(keys) if key in source_tiers}

    def may_arrive(self, keys: Sequence[bytes], context: RequestContext) -> bool:
        """Whether the first of a load's chunks, which is not in host memory, is worth waiting for."""
        if self._prefetcher.is_coming(keys[0]):
            return True
        if not self._shared_executor:
            return False
        # The load's lookup may be long past, and did not ask about chunks that have left this host since.
        absent_keys = self._not_on_this_host(keys)
        if not absent_keys or absent_keys[0] != keys[0]:
            # A disk's pause ends by the clock, so the first chunk may have come within reach just now.
            return True
        return self._shared_executor.inquire(absent_keys, context)

    def _not_on_this_host(self, keys: Sequence[bytes]) -> list[bytes]:
        host_keys = self._index.keys
        absent_keys = [key for key in keys if key not in host_keys]
        for executor in self._executors:
            if executor is not self._shared_executor and executor.is_readable:
                tier_keys = executor.tier.keys
                absent_keys = [key for key in absent_keys if key not in tier_keys]
        return absent_keys
