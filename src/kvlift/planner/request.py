"""What a planner remembers of a request."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice
from typing import Any, NamedTuple

from kvlift.planner.ports import Prompt


class State(NamedTuple):
    """A block that holds a lane's recurrent state after `tokens` tokens, once this step has run."""

    lane: int
    block: int
    tokens: int


class Phase(Enum):
    WAITING = auto()
    LOADING = auto()
    RUNNING = auto()


@dataclass(eq=False)
class Lookup:
    question: Any
    chunks: int
    asked: float
    stored: list[bytes] | None = None
    """For each lane, a flag for each chunk that all its shards have."""
    below: dict[str, list[bytes]] = field(default_factory=dict)
    """For lower tiers, the nearest first: likewise, for each chunk of which it has to serve a shard."""
    present: bytes = b""
    """A flag for each chunk that any lane or shard has."""
    promised: bool = False


@dataclass(eq=False)
class Request:
    id: str
    prompt: Prompt
    phase: Phase = Phase.WAITING
    jobs: int = 0
    local: int = 0
    """The tokens that the engine had at the last lookup."""
    loaded: dict[str, int] = field(default_factory=dict)
    """Tokens by tier."""
    failures: int = 0
    why_missed: str = "absent"
    awaited: tuple[int, float] | None = None
    """Of a prompt that another host is saving: the most chunks seen so far, and since when."""
    counted: bool = False
    outdated: bool = False
    """Its KV is from before a reset, and must not be saved under today's keys."""

    # All below is of one epoch.
    lookup: Lookup | None = None
    sent: list[bytearray] = field(default_factory=list)
    """For each lane, a flag for each chunk that is stored or on its way there."""
    has_gaps: bool = False
    offered: int = 0
    """The longest hit, in chunks, that saves have been ordered for."""
    touched: int = 0
    """What `offered` was when the store was last told of the prefix's use."""
    _digests: list[bytes] = field(default_factory=list)
    _hashes: Iterator[bytes] = field(default_factory=lambda: iter(()))

    def enter(self, epoch: str, lanes: int) -> None:
        self.lookup, self.sent, self.offered = None, [bytearray() for _ in range(lanes)], 0
        self._digests, self._hashes, self.touched, self.has_gaps = [], self.prompt.hashes(epoch), 0, False

    def digests(self, chunks: int) -> list[bytes]:
        """At least those of the first `chunks` chunks."""
        if (more := chunks - len(self._digests)) > 0:
            self._digests += islice(self._hashes, more)
            for flags in self.sent:
                flags += bytes(more)
        return self._digests
