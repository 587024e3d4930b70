"""Making all that was committed durable in the lower tiers. That takes time, so the asker gets a ticket."""

from collections.abc import Collection
from functools import partial
from itertools import count

from kvlift.store.tier_writer import TierWriter
from kvlift.tiers.executor import SharedTierExecutor, TierExecutor

MAX_TICKETS = 1024

_Outcomes = dict[TierExecutor, bool | None]


class Flushes:
    def __init__(self, cascades: Collection[TierWriter]) -> None:
        self._cascades = cascades
        self._tickets = count(1)
        self._outcomes: dict[int, _Outcomes] = {}

    def start(self) -> int:
        outcomes: _Outcomes = {guard: None for cascade in self._cascades for guard in cascade.guards}
        self._outcomes[ticket := next(self._tickets)] = outcomes
        self._outcomes.pop(ticket - MAX_TICKETS, None)
        for cascade in self._cascades:
            cascade.after_all(partial(_catch_up, cascade, outcomes))
        return ticket

    def worked(self, ticket: int) -> bool | None:
        """Whether every local tier has made it durable, as no cluster would; None until all have tried."""
        if (outcomes := self._outcomes.get(ticket)) is None:
            return False
        if None in outcomes.values():
            return None
        return all(ok or isinstance(guard, SharedTierExecutor) for guard, ok in outcomes.items())


def _catch_up(cascade: TierWriter, outcomes: _Outcomes) -> None:
    cascade.catch_up(patient=True)
    cascade.after_all(partial(_sync, cascade, outcomes))


def _sync(cascade: TierWriter, outcomes: _Outcomes) -> None:
    for guard in cascade.guards:
        guard.sync(partial(outcomes.__setitem__, guard))
