"""The answer to `Observe`. These are maps, so that a later store can add to them."""

import msgspec

from kvlift.namespaces import Fields


class Namespace(msgspec.Struct):
    id: str
    """The same in any store for the same fields."""
    model: str
    fields: Fields
    chunks: dict[str, int]
    """By tier."""


class Client(msgspec.Struct):
    pid: int
    """0 if the store can't see that process."""
    role: str
    """Its KV's device, or "scheduler". Empty for a client that doesn't introduce itself."""
    model: str
    namespace: str | None
    node: int | None
    leases: int
    errors: int


class Node(msgspec.Struct):
    node: int
    capacity_bytes: int
    stored_bytes: int


class Observed(msgspec.Struct):
    """The defaults stand for a store that can't be asked."""

    age: float = 0
    totals: dict[str, float] = msgspec.field(default_factory=dict)
    recent: dict[str, float] = msgspec.field(default_factory=dict)
    recent_seconds: float = 0
    breakers: dict[str, list[bool]] = msgspec.field(default_factory=dict)
    """For each tier's reads and writes: whether each of its drives takes them."""
    namespaces: list[Namespace] = msgspec.field(default_factory=list)
    clients: list[Client] = msgspec.field(default_factory=list)
    nodes: list[Node] = msgspec.field(default_factory=list)
    """Empty unless the arena is split."""
