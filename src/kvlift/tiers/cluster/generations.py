"""How often a pool has been cleared, which is part of each object's name.

An owner that restarts lists all that its SSD ever held, also what was removed. So a clear moves its chunks on to new
names, and nobody asks for the old ones again.

The counts of the whole deployment and of its spaces are few, and are read from the pool every second. A tenant's are
read only while it is in use, and kept only if it has been cleared. They start anew when everything is cleared.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from itertools import islice

from kvlift.tiers.cluster.marks import ClearMarks
from kvlift.tiers.cluster.process import MooncakeProcess

EVERY_SPACE = "all"
ANY_TENANT = "tenants"
"""Its count is 1 once any tenant has been cleared. Until then, nobody asks for a tenant's count."""
TENANT_SCOPE_PREFIX = "tenant-"
MAX_TENANT_SCOPES = 16384
"""A clear that would exceed so many counts of tenants clears everything instead."""
TENANT_FRESH_SECONDS = 1.0
TENANT_SCOPES_PER_REFRESH = 1024
"""Of how many, in turn, one refresh checks that the pool still has their marks."""

SpaceAndTenant = tuple[bytes, bytes]


class ClearGenerations:
    """Any thread may use it. The methods that take a client wait for the pool, and fail with an `OSError`."""

    def __init__(self, marks: ClearMarks, clears: Mapping[str, int], tenant_clears: Mapping[str, int]) -> None:
        self.clears = {EVERY_SPACE: 0, ANY_TENANT: 0, **clears}
        """By scope: `EVERY_SPACE`, `ANY_TENANT`, or a space in hex. It is replaced, and never changed."""
        self.tenant_clears = dict(tenant_clears)
        """By the scope of a tenant that has been cleared. It too is only ever replaced."""
        self._marks = marks
        self._lock = threading.Lock()
        self._learnt_scopes: set[str] = set()
        self._tenant_scopes_read_at: OrderedDict[str, float] = OrderedDict()
        self._next_tenant_scope = 0
        """The position in `tenant_clears` at which the next refresh goes on."""

    def generation_of(self, space: bytes, tenant: bytes) -> tuple[int, int]:
        """How often the space has been cleared, and how often the tenant's chunks in it."""
        clears = self.clears
        tenant_count = sum(self.tenant_clears.get(scope, 0) for scope in self._scopes_over(space, tenant))
        return clears[EVERY_SPACE] + clears.get(space.hex(), 0), tenant_count

    def watch(self, client: MooncakeProcess, pairs: Collection[SpaceAndTenant]) -> None:
        """Bring `generation_of` up to date for these."""
        scopes = {EVERY_SPACE, ANY_TENANT, *(space.hex() for space, _ in pairs)}
        new_scopes = scopes - self._learnt_scopes
        if new_scopes:
            self._learn(client, new_scopes)
        if not self.clears[ANY_TENANT]:
            return
        tenant_scopes = {scope for space, tenant in pairs for scope in self._scopes_over(space, tenant)}
        stale_scopes = self._not_read_lately(tenant_scopes)
        if stale_scopes:
            self._learn_of_tenants(client, stale_scopes)

    def refresh(self, client: MooncakeProcess) -> None:
        """Learn of other hosts' clears, and put back the marks that the pool has lost."""
        self._learn(client, self.clears)
        tenant_clears = self.tenant_clears
        start = self._next_tenant_scope
        end = start + TENANT_SCOPES_PER_REFRESH
        if self._marks.put(client, self.clears | dict(islice(tenant_clears.items(), start, end))):
            self._next_tenant_scope = end if end < len(tenant_clears) else 0

    def advance(self, client: MooncakeProcess, spaces: Collection[bytes] | None) -> None:
        """Count one more clear of these spaces, or of all. This host goes by it even if the pool can't be told yet."""
        scopes = [EVERY_SPACE] if spaces is None else [space.hex() for space in spaces]
        self._learn(client, scopes)
        self._raise_to({scope: self.clears[scope] + 1 for scope in scopes})
        self._marks.put_or_raise(client, self.clears)

    def has_room_for(self, spaces: Collection[bytes] | None, tenants: Collection[bytes]) -> bool:
        new_scopes = set(self._tenant_scopes(spaces, tenants)).difference(self.tenant_clears)
        return len(self.tenant_clears) + len(new_scopes) <= MAX_TENANT_SCOPES

    def advance_tenants(
        self, client: MooncakeProcess, spaces: Collection[bytes] | None, tenants: Collection[bytes]
    ) -> None:
        """As `advance`, for these tenants' chunks alone."""
        self._learn(client, [EVERY_SPACE])
        scopes = self._tenant_scopes(spaces, tenants)
        self._learn_of_tenants(client, scopes)
        counts = {scope: self.tenant_clears.get(scope, 0) + 1 for scope in scopes}
        self._raise_tenants_to(counts)
        self._raise_to({ANY_TENANT: 1})
        self._marks.put_or_raise(client, counts | self.clears)

    def _tenant_scopes(self, spaces: Collection[bytes] | None, tenants: Collection[bytes]) -> list[str]:
        prefix = _tenant_scope_prefix(self.clears)
        if spaces is None:
            return [prefix + tenant.hex() for tenant in tenants]
        return [f"{prefix}{tenant.hex()}-{space.hex()}" for tenant in tenants for space in spaces]

    def _scopes_over(self, space: bytes, tenant: bytes) -> list[str]:
        """The scopes of the clears that take this tenant's chunks in this space, and no other tenant's."""
        return self._tenant_scopes(None, [tenant]) + self._tenant_scopes([space], [tenant])

    def _not_read_lately(self, tenant_scopes: set[str]) -> list[str]:
        read_at = self._tenant_scopes_read_at
        fresh_since = time.monotonic() - TENANT_FRESH_SECONDS
        with self._lock:
            while read_at and next(iter(read_at.values())) < fresh_since:
                read_at.popitem(last=False)
            return [scope for scope in tenant_scopes if scope not in read_at]

    def _learn(self, client: MooncakeProcess, scopes: Iterable[str]) -> None:
        counts = self._marks.read(client, {scope: self.clears.get(scope, 0) for scope in scopes})
        self._raise_to(counts)
        self._learnt_scopes.update(counts)

    def _learn_of_tenants(self, client: MooncakeProcess, scopes: Iterable[str]) -> None:
        counts = self._marks.read(client, {scope: self.tenant_clears.get(scope, 0) for scope in scopes})
        self._raise_tenants_to(counts)
        with self._lock:
            for scope in counts:
                self._tenant_scopes_read_at.setdefault(scope, time.monotonic())

    def _raise_to(self, counts: Mapping[str, int]) -> None:
        with self._lock:
            is_all_cleared = counts.get(EVERY_SPACE, 0) > self.clears[EVERY_SPACE]
            raised = {scope: max(count, self.clears.get(scope, 0)) for scope, count in counts.items()}
            self.clears = self.clears | raised
            if is_all_cleared:
                self.tenant_clears = {}

    def _raise_tenants_to(self, counts: Mapping[str, int]) -> None:
        with self._lock:
            raised = {scope: count for scope, count in counts.items() if count > self.tenant_clears.get(scope, 0)}
            if raised:
                self.tenant_clears = self.tenant_clears | since_last_full_clear(raised, self.clears)


def since_last_full_clear(tenant_clears: Mapping[str, int], clears: Mapping[str, int]) -> dict[str, int]:
    """Those of the tenants' counts that are still in force."""
    prefix = _tenant_scope_prefix(clears)
    return {scope: count for scope, count in tenant_clears.items() if scope.startswith(prefix)}


def _tenant_scope_prefix(clears: Mapping[str, int]) -> str:
    return f"{TENANT_SCOPE_PREFIX}{clears.get(EVERY_SPACE, 0)}-"
