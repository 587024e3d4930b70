"""What a chunk's object is called in the pool. `docs/format.md` specifies it."""

from collections.abc import Collection
from typing import NamedTuple

from kvlift.core.keys import KEY_BYTES, SPACE_BYTES
from kvlift.core.tenants import UNKNOWN_TENANT
from kvlift.tiers.encryption import NO_KEY_ID


class PoolChunk(NamedTuple):
    """What the name of a chunk's object is made from."""

    key: bytes
    """The chunk's own key, or a former one."""
    tenant: bytes
    """`UNKNOWN_TENANT` for a name without one."""


def name_suffix(tenant: bytes, key_id: bytes, generation: tuple[int, int]) -> str:
    """What follows the chunk's key. It is empty for the objects that 07e2d2f has stored."""
    space_count, tenant_count = generation
    suffix = ""
    if tenant != UNKNOWN_TENANT:
        suffix += f"-t{tenant.hex()}"
    if key_id != NO_KEY_ID:
        suffix += f"-k{key_id.hex()}"
    if space_count or tenant_count:
        suffix += f".{space_count}"
    if tenant_count:
        suffix += f".{tenant_count}"
    return suffix


def name_pattern(prefix: str, spaces: Collection[bytes] | None, tenants: Collection[bytes] | None) -> str:
    """A regular expression for the names of all such chunks, of any encryption key and any generation."""
    space_choices = "|".join(space.hex() for space in spaces or ())
    pattern = f"^{prefix}({space_choices})"
    if tenants is None:
        return pattern
    num_digits_left = 2 * KEY_BYTES if spaces is None else 2 * (KEY_BYTES - SPACE_BYTES)
    endings = [r"$|-k|\." if tenant == UNKNOWN_TENANT else f"-t{tenant.hex()}" for tenant in tenants]
    return f"{pattern}.{{{num_digits_left}}}({'|'.join(endings)})"
