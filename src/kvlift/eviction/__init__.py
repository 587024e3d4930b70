"""Which chunk goes next. A `Policy` judges each request's prefix, and each tier keeps its chunks in an `Order`."""

from collections.abc import Callable, Mapping

from kvlift.config import Eviction
from kvlift.eviction.kinds import last_chunk
from kvlift.eviction.learned import Learned
from kvlift.eviction.order import LRU, Order, Policy, Verdict

POLICIES: Mapping[Eviction, Callable[[], Policy]] = {"learned": Learned, "lru": LRU}

__all__ = ["POLICIES", "Order", "Policy", "Verdict", "last_chunk"]
