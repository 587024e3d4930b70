"""The table of a store's largest tenants, in `kvlift stats` and `top`."""

from collections.abc import Sequence

from rich.table import Table

from kvlift.core.status import TenantStatus
from kvlift.core.tenants import UNKNOWN_TENANT, short_id, tenant_of
from kvlift.units import format_size

_IDS_WITHOUT_SALT = {short_id(UNKNOWN_TENANT), short_id(tenant_of(None))}


def has_salts(tenants: Sequence[TenantStatus]) -> bool:
    """Without any, the table would only repeat the tiers' figures."""
    return any(tenant.id not in _IDS_WITHOUT_SALT for tenant in tenants)


def fill_tenant_table(table: Table, tenants: Sequence[TenantStatus]) -> None:
    table.add_column("tenant", overflow="fold")
    for tier in tenants[0].stored_bytes:
        table.add_column(f"{tier} size", justify="right")
    table.add_column("chunks hit", justify="right")
    for tenant in tenants:
        sizes = [format_size(num_bytes) for num_bytes in tenant.stored_bytes.values()]
        table.add_row(tenant.id, *sizes, f"{tenant.hit_chunks:,}")
