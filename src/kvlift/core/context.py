"""What the store is told about the request that a call is for."""

import time
from typing import Annotated, Self

import msgspec

from kvlift.core.tenants import NO_SESSION, SESSION_BYTES, TENANT_BYTES, UNKNOWN_TENANT

MAX_REQUEST_ID = 200
"""In characters."""

Tenant = Annotated[bytes, msgspec.Meta(min_length=TENANT_BYTES, max_length=TENANT_BYTES)]


class RequestContext(msgspec.Struct, frozen=True, omit_defaults=True):
    """It goes to the store with each lookup, lease, touch and saved chunk. It is in no key."""

    request_id: Annotated[str, msgspec.Meta(max_length=MAX_REQUEST_ID)] = ""
    """The engine's name for the request, for logs. Empty if the call is for no request, or for several."""
    tenant: Tenant = UNKNOWN_TENANT
    """A prefix must have the same one in all calls, since a shared tier has it in its objects' names."""
    session: Annotated[bytes, msgspec.Meta(max_length=SESSION_BYTES)] = NO_SESSION
    started_at: float | None = None
    """By `time.monotonic`. A clear also drops what the requests that began before it go on to save."""
    chunk_seconds: Annotated[float, msgspec.Meta(ge=0, le=3600)] = 0.0
    """How long the engine has lately taken to compute a chunk's tokens. 0 if that isn't known."""
    is_second_save: bool = False
    """The chunk is stored only if the store has left it to the engine's own KV cache, and nothing has erased it."""

    @classmethod
    def for_request(
        cls, request_id: str, tenant: bytes = UNKNOWN_TENANT, session: bytes = NO_SESSION, chunk_seconds: float = 0.0
    ) -> Self:
        """The context of a request that begins now."""
        # Clients choose their requests' ids, which may be long or no valid Unicode.
        printable_id = request_id[:MAX_REQUEST_ID].encode(errors="replace").decode()
        return cls(printable_id, tenant, session, time.monotonic(), min(chunk_seconds, 3600.0))


NO_REQUEST = RequestContext()
