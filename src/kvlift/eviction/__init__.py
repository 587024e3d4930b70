"""Which chunk is evicted next.

An `EvictionPolicy` sees each request's prefix and gives its chunks a TTL. Each tier keeps its chunks in an
`EvictionOrder`, which ranks them by those TTLs. A TTL is only a weight: nothing is evicted until the room is needed.
A `TierOrder` puts clients' hints and the tenants' shares before that order. A `WindowPolicy` extends the TTLs to the
sliding windows and recurrent states of hybrid models.
"""

from collections.abc import Callable, Mapping

from kvlift.config import Eviction
from kvlift.eviction.learned import LearnedPolicy
from kvlift.eviction.order import EvictionOrder, EvictionPolicy, LRUPolicy, PrefixTTLs
from kvlift.eviction.reuse_classes import num_keys_in_last_chunk
from kvlift.eviction.shares import TenantShares
from kvlift.eviction.tier_order import TierOrder
from kvlift.eviction.windows import HybridPrefix, WindowPolicy, WindowSpaces

POLICIES: Mapping[Eviction, Callable[[], EvictionPolicy]] = {"learned": LearnedPolicy, "lru": LRUPolicy}

__all__ = [
    "POLICIES",
    "EvictionOrder",
    "EvictionPolicy",
    "HybridPrefix",
    "PrefixTTLs",
    "TenantShares",
    "TierOrder",
    "WindowPolicy",
    "WindowSpaces",
    "num_keys_in_last_chunk",
]
