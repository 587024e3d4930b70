"""What a client has seen, in memory that it shares with the soak: a kill loses none of it, and a hang shows."""

import ctypes
import time
from contextlib import contextmanager

from kvlift.client.connection import DEADLINE_SECONDS
from kvlift.engines.sglang.linker_scheduler import WAIT_SECONDS
from kvlift.tiers.executor import DEADLINE_SECONDS as TIER_SECONDS
from kvlift.worker.prefix_load import STALL_SECONDS
from kvlift.worker.session import ENGINE_DEADLINE_SECONDS

TIERS = ("host", "disk", "cluster", "object")
DEADLINES = {
    "lookup": DEADLINE_SECONDS,
    # A lookup, and then the hint itself.
    "hint": 2 * DEADLINE_SECONDS,
    "load": STALL_SECONDS + DEADLINE_SECONDS,
    # It waits for room, or for a store, and then for an answer.
    "save": 2 * DEADLINE_SECONDS,
    # The writes under way, those that were put off, and the sync.
    "flush": 3 * TIER_SECONDS,
    "open": DEADLINE_SECONDS,
    "engine step": ENGINE_DEADLINE_SECONDS,
    "engine job": STALL_SECONDS + ENGINE_DEADLINE_SECONDS,
    "claim": WAIT_SECONDS + ENGINE_DEADLINE_SECONDS,
}
CALLS = [*DEADLINES]
GRACE_SECONDS = 2.0
"""For the work itself, and for waiting for a core."""


class Slate(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("checked_bytes", "wrong_bytes", "calls", "aborts", "resets", "held")),
        *((name, ctypes.c_int64) for name in ("hints", "events", "wrong_events", "outdated_chunks")),
        ("tokens", ctypes.c_int64 * len(TIERS)),
        ("slowest", ctypes.c_double * len(CALLS)),
        ("late", ctypes.c_int64),
        ("began", ctypes.c_double * len(CALLS)),  # of the oldest call under way, or 0
        ("idle", ctypes.c_bool),
        # The soak writes these.
        ("thawed", ctypes.c_double),
        ("must_compare", ctypes.c_bool),  # until the client has found its router to agree with the store
        ("paused", ctypes.c_bool),
        ("stopped", ctypes.c_bool),
    )

    def count(self, by_tier):
        for tier, tokens in by_tier.items():
            self.tokens[TIERS.index(tier)] += tokens

    @contextmanager
    def timing(self, call):
        self.began[CALLS.index(call)] = began = time.monotonic()
        try:
            yield
        finally:
            self.began[CALLS.index(call)] = 0
            self.ended(call, began)

    def ended(self, call, began):
        """A client that was frozen has its whole deadline again."""
        seconds, number = time.monotonic() - max(began, self.thawed), CALLS.index(call)
        self.calls += 1
        self.slowest[number] = max(self.slowest[number], seconds)
        if seconds > DEADLINES[call] + GRACE_SECONDS:
            self.late += 1
            print(f"late: {call} took {seconds:.1f} s")

    def close(self):
        """The client is dead, so its calls end here."""
        for number, call in enumerate(CALLS):
            if began := self.began[number]:
                self.ended(call, began)
            self.began[number] = 0
        self.idle = False
