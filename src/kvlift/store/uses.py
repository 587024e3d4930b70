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
from typing import NamedTuple

from kvlift.core.keys import MAX_KEYS, SPACE_BYTES
from kvlift.eviction import num_keys_in_last_chunk

QUIET_SECONDS = 30.0
"""A prefix that nothing has extended for this long counts as a use."""
MAX_OPEN = 256
MAX_PROMPTS = 4096
MAX_SPACES = 4096


class _OpenPrefix(NamedTuple):
    """A prefix whose request may still go on."""

    due_at: float
    keys: Sequence[bytes]


class UseTracker:
    """A state machine: time is an argument."""

    def __init__(self, clock: Callable[[], float], on_use: Callable[[Sequence[bytes]], None]) -> None:
        self._clock = clock
        self._on_use = on_use
        self._open: dict[bytes, _OpenPrefix] = {}
        """By `_end_key`, the earliest first."""
        self._num_open_keys = 0
        self._prompt_ends: dict[bytes, None] = {}
        """The `_end_key` of each recent lookup that missed, the oldest first."""
        self._finishing_spaces: set[bytes] = set()
        """The spaces of engines that say when a request has finished. Their loads tell nothing more."""

    def on_finish(self, prefix: Sequence[bytes]) -> None:
        """A request with this whole prefix has ended."""
        if prefix:
            self._drop_shorter(prefix)
            self.count_due(self._clock())
            self._count(prefix)

    def on_touch(self, prefix: Sequence[bytes], finished: bool | None) -> None:
        """`finished` is None if the client can't tell whether its request has ended."""
        if not prefix:
            return
        if finished is None:
            if self._goes_beyond_a_prompt(prefix):
                self.on_finish(prefix)
            else:
                self._keep_open(prefix)
            return
        if len(self._finishing_spaces) >= MAX_SPACES:
            self._finishing_spaces.clear()
        self._finishing_spaces.update(key[:SPACE_BYTES] for key in prefix[-num_keys_in_last_chunk(prefix) :])
        if finished:
            self.on_finish(prefix)
        else:
            self._drop_shorter(prefix)

    def on_load(self, keys: Sequence[bytes], stored_keys: Container[bytes]) -> None:
        """A load, or one of SGLang's lookups, has asked for these chunks."""
        if not keys or keys[0][:SPACE_BYTES] in self._finishing_spaces:
            return
        end_key = _end_key(keys)
        if end_key not in stored_keys:
            self._prompt_ends[end_key] = None
            if len(self._prompt_ends) > MAX_PROMPTS:
                del self._prompt_ends[next(iter(self._prompt_ends))]
        hit_keys = list(filter(stored_keys.__contains__, keys))
        if hit_keys:
            self._keep_open(hit_keys)

    def count_due(self, now: float = inf) -> None:
        """Count the open prefixes that are due by `now`, and the oldest of too many. By default that is all."""
        while self._open:
            end_key, oldest = next(iter(self._open.items()))
            if oldest.due_at > now and len(self._open) <= MAX_OPEN and self._num_open_keys <= MAX_KEYS:
                return
            self._drop(end_key)
            self._count(oldest.keys)

    def _goes_beyond_a_prompt(self, prefix: Sequence[bytes]) -> bool:
        prompt_ends = self._prompt_ends.keys() & prefix
        prompt_ends.discard(_end_key(prefix))
        return bool(prompt_ends)

    def _count(self, prefix: Sequence[bytes]) -> None:
        if self._prompt_ends:
            for key in filter(self._prompt_ends.__contains__, prefix):
                del self._prompt_ends[key]
        self._on_use(prefix)

    def _keep_open(self, prefix: Sequence[bytes]) -> None:
        end_key = _end_key(prefix)
        # A mere repeat doesn't put it off, or the most popular prefix would never count.
        if end_key not in self._open or len(self._open[end_key].keys) < len(prefix):
            self._drop_shorter(prefix)
            self._open[end_key] = _OpenPrefix(self._clock() + QUIET_SECONDS, prefix)
            self._num_open_keys += len(prefix)
        self.count_due(self._clock())

    def _drop_shorter(self, prefix: Sequence[bytes]) -> None:
        """Forget the open prefixes that this one contains, since they were earlier calls for the same request."""
        if self._open:
            for end_key in filter(self._open.__contains__, prefix):
                self._drop(end_key)

    def _drop(self, end_key: bytes) -> None:
        self._num_open_keys -= len(self._open.pop(end_key).keys)


def _end_key(prefix: Sequence[bytes]) -> bytes:
    """The last key of the group that leads, which any longer prefix has too.

    The very last key won't do: a longer prefix has moved on from the windows and states of this one.
    """
    space = prefix[0][:SPACE_BYTES]
    return next(key for key in reversed(prefix) if key.startswith(space))
