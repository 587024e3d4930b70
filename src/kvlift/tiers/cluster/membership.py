"""This host's place in the pool: its children, each started again when it has ended.

One child transfers, and may be ended at any time. Another holds the segment of an embedded host, so that a peer's
failure doesn't also cost the pool our memory.
"""

import logging
import os
import time
from concurrent.futures import wait
from contextlib import suppress

from kvlift.errors import ConfigError
from kvlift.tiers.cluster.child import Child
from kvlift.tiers.cluster.messages import MEANINGS, NOT_INSTALLED
from kvlift.tiers.cluster.options import Options

FIRST_JOIN_SECONDS, REJOIN_SECONDS = 30.0, 3.0
# An owner that is back before the master has given it up, after 10 seconds, finds its SSD's objects ignored.
OWNER_PAUSE_SECONDS = 12.0

log = logging.getLogger("kvlift")


class Membership:
    """For one thread at a time. Only the constructor and `check` wait."""

    def __init__(self, options: Options, arena: int) -> None:
        self._options, self._arena = options, arena
        if options.segment_size and options.offload and options.offload_path:
            try:
                os.makedirs(options.offload_path, 0o700, exist_ok=True)
            except OSError as error:
                raise ConfigError(f"cluster_offload_path can't be made: {error.strerror}; choose another") from None
        self.client = Child(options, arena)
        self._owner = Child(options, None) if options.segment_size else None
        self._owner_due: float | None = None
        self.restarts = 0
        for joined in wait([own.joined for own in (self.client, self._owner) if own], FIRST_JOIN_SECONDS).done:
            if not joined.exception() and joined.result().error == NOT_INSTALLED:
                raise ConfigError(
                    f"cluster_master needs Mooncake's client, which can't be imported ({joined.result().text}): "
                    "install kvlift's extra [mooncake], and the system's libibverbs, libnuma and libcurl"
                )
        if self._owner and not _failure(self.client) and (why := _failure(self._owner)):
            log.warning("kvlift could not give the pool its segment, and keeps trying: %s", why)

    def check(self, name: str) -> str | None:
        """Why the pool can't be asked about this object, after starting what has ended."""
        with suppress(OSError):
            self._keep_owner()
        try:
            if self.client.ended:
                self.restarts += not _failure(self.client)
                self.client = Child(self._options, self._arena)
            wait([self.client.joined], REJOIN_SECONDS)
            if why := _failure(self.client):
                return why
            # Mooncake's own health check reports a dead master as well.
            return explain(self.client.start("size", [name]).result().error)
        except OSError as error:
            return str(error)

    def _keep_owner(self) -> None:
        if not self._owner or not self._owner.ended:
            return
        if self._owner_due is None:
            had_joined = not _failure(self._owner)
            self._owner_due = time.monotonic() + OWNER_PAUSE_SECONDS * had_joined
            self.restarts += had_joined
            if had_joined:
                log.warning("kvlift lost its segment of the pool, and will give it a new one")
        if time.monotonic() >= self._owner_due:
            self._owner, self._owner_due = Child(self._options, None), None


def explain(code: int) -> str | None:
    return f"{MEANINGS.get(code, 'it failed')} (Mooncake's error {code})" if code else None


def _failure(child: Child) -> str | None:
    """Why it has not joined."""
    if not child.joined.done():
        return "it is still connecting"
    if error := child.joined.exception():
        return str(error)
    code = child.joined.result().error
    return f"its client could not connect (Mooncake's error {code})" if code else None
