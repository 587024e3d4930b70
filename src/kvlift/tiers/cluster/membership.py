"""This host's place in the pool: its children, each started again when it has ended.

One child transfers, and may be ended at any time. Another holds the segment of an embedded host, so that a peer's
failure doesn't also cost the pool our memory.
"""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

from kvlift.errors import ConfigError
from kvlift.tiers.cluster.child import SLOW_SECONDS, Child
from kvlift.tiers.cluster.messages import MEANINGS, NOT_INSTALLED, TIMED_OUT, Reply
from kvlift.tiers.cluster.options import Options

FIRST_JOIN_SECONDS, REJOIN_SECONDS = 30.0, 3.0
MAX_PAUSE_SECONDS = 8.0
# An owner that is back before the master has given it up, after 10 seconds, finds its SSD's objects ignored.
OWNER_PAUSE_SECONDS = 12.0

log = logging.getLogger("kvlift")


class _Post:
    """One child after another. Each that fails to join doubles the pause before the next."""

    def __init__(self, start: Callable[[], Child], after_crash: float) -> None:
        self._start, self._after_crash = start, after_crash
        self.child, self.restarts = start(), 0
        self._pause = 0.5
        self._due: float | None = None

    def keep(self) -> None:
        if not self.child.ended:
            return
        if self._due is None:
            crashed = not self.failure
            self.restarts += crashed
            self._pause = 0.5 if crashed else min(2 * self._pause, MAX_PAUSE_SECONDS)
            self._due = time.monotonic() + (self._after_crash if crashed else self._pause)
        if time.monotonic() >= self._due:
            self.child, self._due = self._start(), None

    @property
    def failure(self) -> str | None:
        """Why the child has not joined."""
        if not self.child.joined.done():
            return "it is still connecting"
        if error := self.child.joined.exception():
            return str(error)
        if code := self.child.joined.result().error:
            return f"joining failed with Mooncake's error {code}; check cluster_master, cluster_metadata and the log"
        return None


class Membership:
    """The constructor, `check` and `wipe` wait, and are for one thread at a time."""

    def __init__(self, options: Options, arena: int) -> None:
        self._options, embedded = options, bool(options.segment_size)
        if embedded and options.offload and options.offload_path:
            try:
                os.makedirs(options.offload_path, 0o700, exist_ok=True)
            except OSError as error:
                raise ConfigError(f"cluster_offload_path can't be made: {error.strerror}; choose another") from None
        self._client = _Post(partial(Child, options.as_guest if embedded else options, arena), 0)
        self._owners = [_Post(partial(Child, options), OWNER_PAUSE_SECONDS)] if embedded else []
        for joined in wait([post.child.joined for post in (self._client, *self._owners)], FIRST_JOIN_SECONDS).done:
            if not joined.exception() and joined.result().error == NOT_INSTALLED:
                raise ConfigError(
                    f"cluster_master needs Mooncake's client, which can't be imported ({joined.result().text}): "
                    "install kvlift's extra [mooncake], and the system's libibverbs, libnuma and libcurl"
                )
        for owner in self._owners:
            if owner.failure and not self._client.failure:
                log.warning("kvlift could not give the pool its segment, and keeps trying: %s", owner.failure)

    @property
    def client(self) -> Child:
        return self._client.child

    @property
    def restarts(self) -> int:
        return sum(post.restarts for post in (self._client, *self._owners))

    def check(self, name: str) -> str | None:
        """Why the pool can't be asked about this object, after starting what has ended."""
        for owner in self._owners:
            restarts = owner.restarts
            with suppress(OSError):
                owner.keep()
                # Nothing else is ever asked of it, and only a child that owes an answer is seen to hang.
                if not owner.failure and not owner.child.ended:
                    owner.child.start("ping")
            if owner.restarts > restarts:
                log.warning("kvlift lost its segment of the pool, and will give it a new one")
        try:
            self._client.keep()
            wait([self.client.joined], REJOIN_SECONDS)
            # Mooncake's own health check reports a dead master as well.
            return self._client.failure or explain(self.client.start("find", [name]).result().error)
        except OSError as error:
            return str(error)

    def wipe(self, patterns: list[str]) -> Reply:
        """By a child of its own, since a client has one timeout for all its calls, and this one takes seconds."""
        child = Child(self._options.as_guest, MC_RPC_TIMEOUT_MS=f"{900 * SLOW_SECONDS['wipe']:.0f}")
        try:
            return child.start("wipe", patterns).result()
        finally:
            child.kill()


def check(reply: Reply) -> Reply:
    if reply.error:
        raise (TimeoutError if reply.error == TIMED_OUT else OSError)(explain(reply.error))
    return reply


def explain(code: int) -> str | None:
    return f"{MEANINGS.get(code, 'it failed')} (Mooncake's error {code})" if code else None
