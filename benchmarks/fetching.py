"""All that a load from a shared tier asks of the store, without the copy to a device that runs beside it."""

import time

from kvlift.core.context import RequestContext
from kvlift.core.tenants import tenant_of
from kvlift.core.tiers import TIER_FLAGS
from kvlift.worker.prefix_load import poll_seconds


def time_fetch(store, keys, tier):
    """The seconds from a lookup until the last of these unsalted chunks has come from `tier` into host memory."""
    context = RequestContext(tenant=tenant_of(None))
    start = time.monotonic()
    assert all(store.lookup(keys, context))
    while keys:
        lease = store.lease(context, spin=False)
        leased = lease.fetch(keys)
        lease.release(loaded=True)
        assert not leased.gone
        assert [*leased.prefetched.values()] == [TIER_FLAGS[tier]] * len(leased.places)
        keys = keys[len(leased.places) :]
        if not leased.places:
            time.sleep(poll_seconds(start))
    return time.monotonic() - start
