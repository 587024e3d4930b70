"""How much of a tier each tenant takes up, and which tenants take more than their share."""

from collections.abc import Collection

MAX_LISTED = 1024
"""Among more tenants than this, only those with at least this part of the tier count as its largest."""


class TenantShares:
    """It has an entry for each tenant that has pages in the tier, and no call's time depends on their number."""

    def __init__(self, capacity_pages: int) -> None:
        self.pages: dict[bytes, int] = {}
        """By tenant. Chunks that are being written count too."""
        self.over_share: set[bytes] = set()
        self.are_enforced = False
        self._capacity_pages = capacity_pages
        self._share_pages = float("inf")
        self._listed_pages = capacity_pages // MAX_LISTED
        self._listed: set[bytes] = set()

    @property
    def largest(self) -> Collection[bytes]:
        """At most about `MAX_LISTED` tenants, in no order."""
        if len(self.pages) <= MAX_LISTED:
            return self.pages
        return self._listed

    def set_share(self, share: float) -> None:
        """`share` is a fraction of the tier. Nobody can exceed a share of 1."""
        self.are_enforced = share < 1
        self._share_pages = share * self._capacity_pages if self.are_enforced else float("inf")
        self.over_share = {tenant for tenant, num_pages in self.pages.items() if num_pages > self._share_pages}

    def add(self, tenant: bytes, num_pages: int) -> None:
        total = self.pages.get(tenant, 0) + num_pages
        self.pages[tenant] = total
        if total > self._listed_pages:
            self._listed.add(tenant)
        if total > self._share_pages:
            self.over_share.add(tenant)

    def remove(self, tenant: bytes, num_pages: int) -> None:
        total = self.pages[tenant] - num_pages
        if total:
            self.pages[tenant] = total
        else:
            del self.pages[tenant]
        if total <= self._listed_pages:
            self._listed.discard(tenant)
        if self.over_share and total <= self._share_pages:
            self.over_share.discard(tenant)
