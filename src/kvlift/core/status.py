"""What a store reports about itself."""

import msgspec

from kvlift.core.namespaces import Fields


class PendingErasure(msgspec.Struct):
    """What is still to be destroyed of the KV that has been cleared or has expired."""

    held_chunks: int = 0
    """In host memory, while a copy uses them."""
    host_blocks: int = 0
    """Stretches of free host memory that have not been zeroed yet."""
    folders: int = 0


class StoreContents(msgspec.Struct):
    gauges: dict[str, int]
    models: dict[str, dict[str, tuple[int, int]]]
    """By model and tier: the number of chunks, and their bytes."""
    problems: list[str]
    unerased: PendingErasure
    unknown_tenant_chunks: dict[str, int | None]
    """By shared tier, at the last count. None if that has failed."""


class NamespaceStatus(msgspec.Struct):
    id: str
    """The same in any store for the same fields."""
    model: str
    fields: Fields
    chunks: dict[str, int]
    """By tier."""


class ClientStatus(msgspec.Struct):
    pid: int
    """0 if the store can't see that process."""
    role: str
    """Its KV's device, or "scheduler". Empty for a client that doesn't introduce itself."""
    model: str
    namespace: str | None
    node: int | None
    leases: int
    errors: int


class NodeStatus(msgspec.Struct):
    """One NUMA node's part of the arena."""

    node: int
    capacity_bytes: int
    stored_bytes: int


class TenantStatus(msgspec.Struct):
    id: str
    """See `tenants.short_id`."""
    stored_bytes: dict[str, int]
    """By tier."""
    hit_chunks: int
    """How many of its chunks have been loaded."""


class StoreActivity(msgspec.Struct):
    """Who uses a store and how they fare, for `kvlift stats` and `kvlift top`."""

    age: float
    """In seconds."""
    totals: dict[str, float]
    """Counters since the store started, by name and label: "missed_tokens absent"."""
    recent: dict[str, float]
    """The same counters over the last `recent_seconds`."""
    recent_seconds: float
    breakers: dict[str, list[bool]]
    """For each tier's reads and writes: whether each of its drives takes them."""
    namespaces: list[NamespaceStatus]
    clients: list[ClientStatus]
    nodes: list[NodeStatus]
    """Empty unless the arena is split."""
    tenants: list[TenantStatus] = []
    """The largest few, the largest first."""
