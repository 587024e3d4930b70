"""This host's place in the pool: its Mooncake processes, each started again when it has ended.

One process transfers, and may be ended at any time. Another owns the segment of an embedded host, so that a peer's
failure doesn't also cost the pool our memory. The price is that a host reads its own segment through the network stack.
"""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

from kvlift.errors import ConfigError
from kvlift.tiers.cluster.messages import NOT_INSTALLED, PoolReply, explain_error
from kvlift.tiers.cluster.options import ClusterOptions
from kvlift.tiers.cluster.process import SLOW_SECONDS, MooncakeProcess

FIRST_JOIN_SECONDS = 30.0
REJOIN_SECONDS = 3.0
MIN_PAUSE_SECONDS = 0.5
MAX_PAUSE_SECONDS = 8.0
OWNER_PAUSE_SECONDS = 12.0
"""An owner that is back before the master has given it up, after 10 seconds, finds its SSD's objects ignored."""

log = logging.getLogger("kvlift")


class _ProcessSupervisor:
    """It starts one process after another. Each that fails to join doubles the pause before the next."""

    def __init__(self, start: Callable[[], MooncakeProcess], pause_after_crash: float) -> None:
        self.process = start()
        self.num_restarts = 0
        """Of processes that had joined."""
        self._start = start
        self._pause_after_crash = pause_after_crash
        self._pause = MIN_PAUSE_SECONDS
        self._restart_at: float | None = None

    @property
    def join_failure(self) -> str | None:
        """Why the process has not joined."""
        joined = self.process.joined
        if not joined.done():
            return "it is still connecting"
        if joined.exception():
            return str(joined.exception())
        code = joined.result().error
        if code:
            return f"joining failed with Mooncake's error {code}; check cluster_master, cluster_metadata and the log"
        return None

    def restart_if_due(self) -> None:
        if not self.process.exit_error:
            return
        if self._restart_at is None:
            if self.join_failure:
                self._pause = min(2 * self._pause, MAX_PAUSE_SECONDS)
                self._restart_at = time.monotonic() + self._pause
            else:
                self.num_restarts += 1
                self._pause = MIN_PAUSE_SECONDS
                self._restart_at = time.monotonic() + self._pause_after_crash
        if time.monotonic() >= self._restart_at:
            self.process = self._start()
            self._restart_at = None


class PoolMembership:
    """The constructor, `check` and `wipe` wait, and are for one thread at a time."""

    def __init__(self, options: ClusterOptions, *buffer_fds: int) -> None:
        """`buffer_fds` are as for `MooncakeProcess`."""
        self._options = options
        is_embedded = bool(options.segment_size)
        if is_embedded and options.offload and options.offload_path:
            _make_offload_folder(options.offload_path)
        client_options = options.as_guest if is_embedded else options
        self._client = _ProcessSupervisor(partial(MooncakeProcess, client_options, *buffer_fds), pause_after_crash=0)
        self._supervisors = [self._client]
        self._owner: _ProcessSupervisor | None = None
        if is_embedded:
            self._owner = _ProcessSupervisor(partial(MooncakeProcess, options), OWNER_PAUSE_SECONDS)
            self._supervisors.append(self._owner)
        self._wait_for_first_join()

    @property
    def client(self) -> MooncakeProcess:
        """The process that transfers."""
        return self._client.process

    @property
    def num_restarts(self) -> int:
        return sum(supervisor.num_restarts for supervisor in self._supervisors)

    def check(self, name: str) -> str | None:
        """Start the processes that have ended. Return why the pool can't be asked about this object, if it can't."""
        if self._owner:
            _check_owner(self._owner)
        try:
            self._client.restart_if_due()
            wait([self.client.joined], REJOIN_SECONDS)
            failure = self._client.join_failure
            if failure:
                return failure
            # Mooncake's own health check reports a dead master as well.
            return explain_error(self.client.submit("find", [name]).result().error)
        except OSError as error:
            return str(error)

    def wipe(self, patterns: list[str]) -> PoolReply:
        """Remove the objects whose names match."""
        # A client has one timeout for all its calls, and this one takes seconds. So it gets a process of its own.
        timeout_ms = 0.9 * 1000 * SLOW_SECONDS["wipe"]
        process = MooncakeProcess(self._options.as_guest, MC_RPC_TIMEOUT_MS=f"{timeout_ms:.0f}")
        try:
            return process.submit("wipe", patterns).result()
        finally:
            process.kill()

    def _wait_for_first_join(self) -> None:
        joins = [supervisor.process.joined for supervisor in self._supervisors]
        for joined in wait(joins, FIRST_JOIN_SECONDS).done:
            if not joined.exception() and joined.result().error == NOT_INSTALLED:
                raise ConfigError(
                    f"cluster_master needs Mooncake's client, which can't be imported ({joined.result().text}): "
                    "install kvlift's extra [mooncake], and the system's libibverbs, libnuma and libcurl"
                )
        if self._owner and self._owner.join_failure and not self._client.join_failure:
            log.warning("kvlift could not give the pool its segment, and keeps trying: %s", self._owner.join_failure)


def _make_offload_folder(path: bytes) -> None:
    try:
        os.makedirs(path, 0o700, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cluster_offload_path can't be made: {error.strerror}; choose another") from None


def _check_owner(owner: _ProcessSupervisor) -> None:
    num_restarts_before = owner.num_restarts
    with suppress(OSError):
        owner.restart_if_due()
        # Nothing else is ever asked of it, and only a process that owes an answer is seen to hang.
        if not owner.join_failure and not owner.process.exit_error:
            owner.process.submit("ping")
    if owner.num_restarts > num_restarts_before:
        log.warning("kvlift lost its segment of the pool, and will give it a new one")
