"""What the store is told about the request that a call is for."""

from typing import Annotated, Self

import msgspec

MAX_REQUEST_ID = 200
"""In characters."""


class RequestContext(msgspec.Struct, frozen=True, omit_defaults=True):
    """It goes to the store with each lookup, lease and touch, where the lower tiers log it. It is in no key."""

    request_id: Annotated[str, msgspec.Meta(max_length=MAX_REQUEST_ID)] = ""
    """The engine's name for the request, for logs. Empty if the call is for no request, or for several."""

    @classmethod
    def for_request(cls, request_id: str) -> Self:
        """Clients choose their requests' ids, so this cuts one to length and replaces what isn't valid Unicode."""
        return cls(request_id[:MAX_REQUEST_ID].encode(errors="replace").decode())


NO_REQUEST = RequestContext()
