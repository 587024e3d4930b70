"""Which chunk is evicted next.

A `Policy` sees each request's prefix and gives its chunks a TTL. Each tier keeps its chunks in an `Order`, which
ranks them by those TTLs. A TTL is only a weight: nothing is evicted until the room is needed.
"""

from collections.abc import Callable, Mapping

from kvlift.config import Eviction
from kvlift.eviction.learned import LearnedPolicy
from kvlift.eviction.order import LRUPolicy, Order, Policy, Verdict
from kvlift.eviction.reuse_classes import last_chunk

POLICIES: Mapping[Eviction, Callable[[], Policy]] = {"learned": LearnedPolicy, "lru": LRUPolicy}

__all__ = ["POLICIES", "Order", "Policy", "Verdict", "last_chunk"]
