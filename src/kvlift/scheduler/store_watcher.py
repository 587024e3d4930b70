"""Keeps a `ChunkAnnouncer` up to date with the store, over a connection of its own. No call waits."""

import time
from collections.abc import Sequence

from kvlift.client.multi_host import SchedulerClient
from kvlift.core.groups import KVGroupSpec
from kvlift.scheduler.announcer import Announcement, ChunkAnnouncer

POLL_SECONDS = 0.5
"""How often the store is asked what has changed."""


class StoreWatcher:
    def __init__(self, client: SchedulerClient, groups: Sequence[KVGroupSpec], spaces: list[list[bytes]]) -> None:
        """Nobody else may use the `client`. `spaces` has, for each group, the space of each shard over all ranks."""
        self.announcer = ChunkAnnouncer(groups, [group_spaces[0] for group_spaces in spaces])
        self._spaces = spaces
        self._client = client
        self._next_poll = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether `take_announcements` should be called again soon, rather than after `POLL_SECONDS`."""
        if self.announcer.has_announcements or self._client.has_pending_io or self._client.reports:
            return True
        return self._client.is_up and self.announcer.has_questions

    def take_announcements(self) -> list[Announcement]:
        """Call it at every step of the engine, and while the engine is idle."""
        client = self._client
        client.poll()
        while client.reports:
            report = client.reports.popleft()
            self.announcer.apply(report)
            if report.has_more:
                self._next_poll = 0.0
        if not client.is_connected:
            self.announcer.forget_all()
        is_due = self.announcer.has_questions or time.monotonic() >= self._next_poll
        if is_due and client.is_up and not client.has_pending_io and not client.reports:
            self._next_poll = time.monotonic() + POLL_SECONDS
            client.watch(self._spaces, self.announcer.take_questions())
        return self.announcer.take_announcements()

    def close(self) -> None:
        self._client.close()
