"""Cutting a prefix into runs, and telling each one's kind from what is remembered of its keys.

All traits are counts on a scale of doublings, so none depends on a chunk's size or on how fast requests come.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvlift.core.keys import SPACE_BYTES

Kind = tuple[int, int, int]
"""A role, and two traits."""

OWN, LAST, SHARED = range(3)
"""Part of one conversation, or its new last chunk, which the next turn often rewrites: by turn, and by the chunks that
the request added. Or a head from which several branch: by uses, and by the time since the last."""

# Beyond about 8 turns and 32 uses, there are too few of each to tell apart.
MAX_TURN, MAX_USES = 4, 6


class Past(NamedTuple):
    """A run's last use."""

    time: int
    role: int
    uses: int
    due: int
    """Until when it was to be kept, for its own sake or for what followed it."""
    turn: int
    length: int
    """Of the whole prefix."""


class Part(NamedTuple):
    size: int
    kind: Kind
    uses: int = 0
    due: int = 0


def split(found: Sequence[tuple[int, Past | None]], width: int, now: int) -> tuple[list[Part], int]:
    """The prefix's parts, and which turn of a conversation it is.

    `found` has it from its head on, as so many keys with one past or none. A chunk has `width` keys.
    """
    seen, added = sum(size for size, past in found if past), sum(size for size, past in found if not past)
    deepest = next((past for _, past in reversed(found) if past), None)
    # A conversation goes on if this repeats most of an earlier request, beyond the head that others have too.
    before = deepest if deepest and deepest.role != SHARED and 2 * seen > deepest.length else None
    turn = before.turn + 1 if before else 0
    traits = min(turn.bit_length(), MAX_TURN), (added // width + 1).bit_length()
    parts: list[Part] = []
    for size, past in found:
        kind, uses, due = (OWN, *traits), past.uses + 1 if past else 0, past.due if past else 0
        if past and not (before and past.time == before.time and past.role != SHARED):
            kind = SHARED, min(uses.bit_length(), MAX_USES), (now - past.time).bit_length() // 2
        if parts and parts[-1].kind == kind:
            earlier = parts.pop()
            size, uses, due = size + earlier.size, max(uses, earlier.uses), max(due, earlier.due)
        parts.append(Part(size, kind, uses, due))
    if found and not found[-1][1]:
        tail, last = parts.pop(), min(found[-1][0], width)
        parts += [tail._replace(size=tail.size - last)] if tail.size > last else []
        parts.append(Part(last, (LAST, *traits)))
    return parts, turn


def last_chunk(keys: Sequence[bytes]) -> int:
    """How many keys at the end are the groups and shards of one chunk."""
    others = (size for size, key in enumerate(reversed(keys)) if key[SPACE_BYTES:] != keys[-1][SPACE_BYTES:])
    return next(others, len(keys))
