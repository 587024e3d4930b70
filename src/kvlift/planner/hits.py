"""The hit rule: a hit is the longest length at which every group can be restored.

Full attention needs the whole prefix, a sliding window its last tokens, and recurrent layers the state
after the very last one. They differ only in how far back from the end they reach.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Rule(NamedTuple):
    chunk_tokens: int
    block_size: int
    reach: int | None
    """The tokens before a hit's end that the group needs; None for all."""

    def needed(self, hit: int) -> range:
        """The chunks to load for a hit of `hit` chunks."""
        return range(self._first_token(hit) // self.chunk_tokens, hit)

    def shorten(self, hit: int, stored: bytes | bytearray, held: bytes | None) -> int:
        """`hit` if the group can restore it, else a shorter length with nothing restorable in between."""
        first, end = self._first_token(hit), hit * self.chunk_tokens
        # No hit can end within reach after a gap. Where the whole prefix counts, the first gap decides.
        find = stored.find if self.reach is None else stored.rfind
        if (gap := find(0, first // self.chunk_tokens, hit)) >= 0:
            return gap
        if held is not None and (gap := held.rfind(0, first // self.block_size, end // self.block_size)) >= 0:
            return gap * self.block_size // self.chunk_tokens
        return hit

    def _first_token(self, hit: int) -> int:
        return 0 if self.reach is None else max(0, hit * self.chunk_tokens - self.reach)


def longest_hit(
    rules: Sequence[Rule], stored: Sequence[bytes | bytearray], held: Sequence[bytes | None] | None = None
) -> int:
    """In chunks. For each group, `stored` flags the chunks that exist, and `held` the blocks to load into."""
    hit = len(stored[0])
    groups = list(zip(rules, stored, held or [None] * len(rules), strict=True))
    while (shorter := min(rule.shorten(hit, chunks, blocks) for rule, chunks, blocks in groups)) < hit:
        hit = shorter
    return hit
