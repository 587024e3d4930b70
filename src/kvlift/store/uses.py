"""From the store's many calls for a request, to one use of its prefix, which is what a policy learns from.

A request is looked up, loaded in parts and saved in batches, and an engine mixes the saves of several. Counted as they
come, those would look like a prefix that returns again and again within moments.

| client | names the whole prefix | and so it counts |
|---|---|---|
| `Cache` | in a save's last commit | at once |
| vLLM | in the touch that closes the request | at once |
| SGLang | in a touch after each save | once it goes beyond the prompt that was looked up, which only the last does |
| any other | in each touch or load | when nothing has extended it for a while |
"""

from collections.abc import Callable, Container, Sequence
from math import inf

from kvlift.core.keys import MAX_KEYS, SPACE_BYTES
from kvlift.eviction import last_chunk

QUIET_SECONDS = 30.0
MAX_OPEN, MAX_PROMPTS, MAX_SPACES = 256, 4096, 4096


class Uses:
    """A state machine: time is an argument."""

    def __init__(self, clock: Callable[[], float], on_use: Callable[[Sequence[bytes]], None]) -> None:
        self._clock, self._on_use = clock, on_use
        self._open: dict[bytes, tuple[float, Sequence[bytes]]] = {}
        """By a key that any longer prefix has too: when it will count, and the prefix. The earliest first."""
        self._open_keys = 0
        self._prompt_ends: dict[bytes, None] = {}
        """Of lookups that missed."""
        self._reported: set[bytes] = set()
        """The spaces of engines that say when a request ends. Their loads tell nothing more."""

    def ended(self, prefix: Sequence[bytes]) -> None:
        if prefix:
            self._absorb(prefix)
            self.close(self._clock())
            self._count(prefix)

    def touched(self, prefix: Sequence[bytes], ends: bool | None) -> None:
        if not prefix:
            return
        if ends is not None:
            self._reported = self._reported if len(self._reported) < MAX_SPACES else set()
            self._reported.update(key[:SPACE_BYTES] for key in prefix[-last_chunk(prefix) :])
        if ends or (ends is None and (self._prompt_ends.keys() & prefix) - {_anchor(prefix)}):
            self.ended(prefix)
        elif ends is None:
            self._extend(prefix)
        else:
            self._absorb(prefix)

    def loaded(self, keys: Sequence[bytes], stored: Container[bytes]) -> None:
        """A load, or one of SGLang's lookups, asked for these."""
        if not keys or keys[0][:SPACE_BYTES] in self._reported:
            return
        if (end := _anchor(keys)) not in stored:
            self._prompt_ends[end] = None
            if len(self._prompt_ends) > MAX_PROMPTS:
                del self._prompt_ends[next(iter(self._prompt_ends))]
        if hit := [*filter(stored.__contains__, keys)]:
            self._extend(hit)

    def close(self, until: float = inf) -> None:
        """Count the prefixes that are due by then, and the oldest of too many."""
        while self._open:
            anchor, (due, prefix) = next(iter(self._open.items()))
            if due > until and len(self._open) <= MAX_OPEN and self._open_keys <= MAX_KEYS:
                return
            self._drop(anchor)
            self._count(prefix)

    def _count(self, prefix: Sequence[bytes]) -> None:
        for key in filter(self._prompt_ends.__contains__, prefix) if self._prompt_ends else ():
            del self._prompt_ends[key]
        self._on_use(prefix)

    def _extend(self, prefix: Sequence[bytes]) -> None:
        anchor = _anchor(prefix)
        # A mere repeat doesn't put it off, or the most popular prefix would never count.
        if anchor not in self._open or len(self._open[anchor][1]) < len(prefix):
            self._absorb(prefix)
            self._open[anchor] = self._clock() + QUIET_SECONDS, prefix
            self._open_keys += len(prefix)
        self.close(self._clock())

    def _absorb(self, prefix: Sequence[bytes]) -> None:
        for anchor in filter(self._open.__contains__, prefix) if self._open else ():
            self._drop(anchor)

    def _drop(self, anchor: bytes) -> None:
        self._open_keys -= len(self._open.pop(anchor)[1])


def _anchor(prefix: Sequence[bytes]) -> bytes:
    """The last key of the group that leads. A longer prefix has moved on from the windows and states of this one."""
    space = prefix[0][:SPACE_BYTES]
    return next(key for key in reversed(prefix) if key.startswith(space))
