"""A tier's order of eviction: the policy's, as changed by hints and by the tenants' shares.

Chunks go in this order:

1. those that were released, and have not been used since,
2. those of tenants that are over their share,
3. all others,
4. those that are retained.

Within 2 and 3, the policy's order holds. No order is kept for each tenant. Instead, a chunk that comes up for eviction
while another tenant is over its share is *spared*: it is set aside, once, so that later evictions don't meet it again.
"""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain, filterfalse, takewhile

from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.eviction.order import EvictionOrder, PrefixTTLs
from kvlift.eviction.shares import TenantShares

_Queue = OrderedDict[bytes, None]


class TierOrder:
    """Its methods take the keys of stored chunks, head first. Any call makes an iterator of victims invalid."""

    def __init__(self, capacity_pages: int, tenant_of_key: Callable[[bytes], bytes]) -> None:
        self.shares = TenantShares(capacity_pages)
        """The tier keeps them up to date."""
        self.retained_keys: Container[bytes] = ()
        """Stored or not. Whoever changes them must `touch` the stored ones afterwards."""
        self.on_retained_gone: Callable[[bytes], object] = lambda _: None
        self._tenant_of_key = tenant_of_key
        # Each key is in one of these four.
        self._by_policy = EvictionOrder[bytes]()
        self._released = _Queue()
        self._retained = _Queue()
        self._spared: OrderedDict[bytes, bytes] = OrderedDict()
        """With the tenant of each."""
        self._spared_by_tenant: dict[bytes, _Queue] = {}

    def touch(self, prefix: Sequence[bytes]) -> None:
        """Mark these chunks as in use. New ones are admitted."""
        if self._released or self._retained or self._spared:
            for key in prefix:
                self._take_back(key)
        if self.retained_keys:
            is_retained = self.retained_keys.__contains__
            for key in filter(is_retained, reversed(prefix)):
                self._by_policy.discard(key)
                self._retained[key] = None
            prefix = list(filterfalse(is_retained, prefix))
        self._by_policy.touch(prefix)

    def apply_ttls(self, prefix: Sequence[bytes], prefix_ttls: PrefixTTLs) -> None:
        """Keys that aren't stored, or that the policy has no say in, are passed over."""
        self._by_policy.apply_ttls(prefix, prefix_ttls)

    def demote(self, prefix: Sequence[bytes]) -> None:
        """Make these chunks the first to go, until they are used again. None may be retained."""
        for key in reversed(prefix):
            self._take_back(key)
            self._by_policy.discard(key)
            self._released[key] = None

    def forget(self, key: bytes) -> None:
        if self._by_policy.discard(key):
            return
        if key in self._retained:
            self.on_retained_gone(key)
        self._take_back(key)

    def victims(self) -> Iterator[bytes]:
        """All chunks, the next to be evicted first."""
        return chain(self.victims_for(UNKNOWN_TENANT), self._retained)

    def victims_for(self, tenant: bytes) -> Iterator[bytes]:
        """The chunks that may make room for one of this tenant's. Over its share, it can't take that of others."""
        if not self.shares.over_share:
            return chain(self._released, self._spared, self._by_policy.victims())
        if tenant in self.shares.over_share and tenant != UNKNOWN_TENANT:
            return self.surplus()
        return chain(self.surplus(), self._within_shares())

    def surplus(self) -> Iterator[bytes]:
        """The chunks that are released, or of a tenant that is over its share."""
        if not self.shares.over_share:
            return iter(self._released)
        self._spare_leading_victims()
        spared_earlier = [self._spared_by_tenant.get(tenant, ()) for tenant in self.shares.over_share]
        return chain(self._released, *spared_earlier, filterfalse(self._is_protected, self._by_policy.victims()))

    def _within_shares(self) -> Iterable[bytes]:
        over_share = self.shares.over_share
        yield from (key for key, tenant in self._spared.items() if tenant not in over_share)
        yield from filter(self._is_protected, self._by_policy.victims())

    def _is_protected(self, key: bytes) -> bool:
        tenant = self._tenant_of_key(key)
        # Chunks from before tenants were recorded have no share, or they would stay for ever.
        return tenant not in self.shares.over_share and tenant != UNKNOWN_TENANT

    def _spare_leading_victims(self) -> None:
        for key in list(takewhile(self._is_protected, self._by_policy.victims())):
            self._by_policy.forget(key)
            tenant = self._tenant_of_key(key)
            self._spared[key] = tenant
            self._spared_by_tenant.setdefault(tenant, _Queue())[key] = None

    def _take_back(self, key: bytes) -> None:
        """Remove a key from wherever it has been set aside."""
        self._released.pop(key, None)
        self._retained.pop(key, None)
        tenant = self._spared.pop(key, None)
        if tenant:
            del self._spared_by_tenant[tenant][key]
            if not self._spared_by_tenant[tenant]:
                del self._spared_by_tenant[tenant]
