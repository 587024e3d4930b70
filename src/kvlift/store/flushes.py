"""Making all that was committed durable in the lower tiers. That takes time, so the client gets a ticket."""

from collections.abc import Collection
from functools import partial
from itertools import count

from kvlift.store.tier_writer import TierWriter
from kvlift.tiers.executor import SharedTierExecutor, TierExecutor

MAX_TICKETS = 1024
"""An older flush is forgotten, and counts as failed."""

_Outcomes = dict[TierExecutor, bool | None]
"""Whether each tier has synced. None until it has tried."""


class FlushTracker:
    def __init__(self, writers: Collection[TierWriter]) -> None:
        self._writers = writers
        self._tickets = count(1)
        self._outcomes_by_ticket: dict[int, _Outcomes] = {}

    def start(self) -> int:
        """Wait for the pending writes, then write what was skipped, then sync. Return a ticket for `succeeded`."""
        ticket = next(self._tickets)
        outcomes: _Outcomes = {}
        self._outcomes_by_ticket[ticket] = outcomes
        self._outcomes_by_ticket.pop(ticket - MAX_TICKETS, None)
        for writer in self._writers:
            outcomes.update(dict.fromkeys(writer.executors))
            writer.after_pending(partial(_write_skipped_and_sync, writer, outcomes))
        return ticket

    def succeeded(self, ticket: int) -> bool | None:
        """Whether every local tier has made the flush durable, as no cluster would. None until all have tried."""
        outcomes = self._outcomes_by_ticket.get(ticket)
        if outcomes is None:
            return False
        if None in outcomes.values():
            return None
        return all(synced for executor, synced in outcomes.items() if not isinstance(executor, SharedTierExecutor))


def _write_skipped_and_sync(writer: TierWriter, outcomes: _Outcomes) -> None:
    writer.retry_skipped(patient=True)
    writer.after_pending(partial(_sync, writer, outcomes))


def _sync(writer: TierWriter, outcomes: _Outcomes) -> None:
    for executor in writer.executors:
        executor.sync(partial(outcomes.__setitem__, executor))
