"""Tenants and their sessions. A tenant is a cache salt, of which the store only ever sees a hash."""

from hashlib import sha256

TENANT_BYTES = 16
SESSION_BYTES = 16
UNKNOWN_TENANT = bytes(TENANT_BYTES)
"""Of chunks that 07e2d2f stored, or whose engine can't tell their salt."""
NO_SESSION = b""


def tenant_of(salt: str | None) -> bytes:
    """The id under which a salt's chunks are stored, so the derivation is frozen. All unsalted requests share one."""
    text = "tenant" if salt is None else f"tenant:{salt}"
    return sha256(text.encode(errors="surrogatepass")).digest()[:TENANT_BYTES]


def short_id(tenant: bytes) -> str:
    """How operators see a tenant."""
    if tenant == UNKNOWN_TENANT:
        return "unknown"
    if tenant == tenant_of(None):
        return "unsalted"
    return tenant.hex()[:12]


def session_of(tenant: bytes, session_id: str | None) -> bytes:
    """The id of a client's session. Two tenants that choose the same `session_id` have different sessions."""
    if not session_id:
        return NO_SESSION
    return sha256(tenant + session_id.encode(errors="surrogatepass")).digest()[:SESSION_BYTES]
