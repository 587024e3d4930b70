"""An arena that is split among NUMA nodes, so that a GPU's chunks mostly lie on its own side of the host.

It stays one file with one index, and any client can load any chunk. Only where room is taken, and made, differs.
"""

import ctypes
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from pathlib import Path

from kvlift.core import status as observed
from kvlift.core.places import PAGE
from kvlift.host import numa
from kvlift.tiers.arena import Arena, Run
from kvlift.units import GIB, MIB

LEAST_PART = GIB + 2 * MIB
"""The largest chunk must fit in any part."""
HUGE_PAGE = 2 * MIB
LOOKAHEAD = 1024
"""How many of the chunks that are next to go a save may pass over, for one on its own node. Also at most an eighth."""

log = logging.getLogger("kvlift")


def nodes_for(ranks: int, root: Path = Path("/")) -> tuple[numa.Node, ...]:
    """The nodes over which a store for so many ranks spreads its memory.

    A policy from `numactl` is obeyed. But an engine may bind each rank to its GPU's node, and the one that starts
    the store passes that on: it says nothing about an engine with more ranks than a node has GPUs.
    """
    found = numa.nodes(root)
    if len(found) < 2:
        return ()
    homes = [node for node in numa.gpus(root).values() if node is not None]
    spans = ranks > max(map(homes.count, homes), default=ranks)
    return tuple(found) if spans or not numa.policy(root) else ()


class SplitArena:
    """Each node has a stretch of the pages, in proportion to its memory. No chunk lies in two."""

    def __init__(self, nodes: Sequence[numa.Node], capacity: int) -> None:
        self.pages = capacity // PAGE
        self._stretches = dict(zip((node.id for node in nodes), _stretches(nodes, capacity), strict=True))
        # With the pages before its own in use, each allocator counts from the arena's start.
        self._parts = {node: Arena(own.stop, [(0, own.start)]) for node, own in self._stretches.items()}
        self._latest = nodes[0].id
        self.home: int | None = None
        """The node of the client that is being served."""

    @classmethod
    def over(cls, nodes: Sequence[numa.Node], memory: memoryview) -> "SplitArena | None":
        """Place `memory`, which nobody has touched yet. None if it is too small to split, or can't be placed."""
        if not nodes or PAGE * min(map(len, _stretches(nodes, len(memory)))) < LEAST_PART:
            return None
        arena, address = cls(nodes, len(memory)), ctypes.addressof(ctypes.c_char.from_buffer(memory))
        try:
            for node, own in arena._stretches.items():
                numa.prefer(address + PAGE * own.start, PAGE * len(own), node)
        except OSError as error:
            log.warning(
                "kvlift can't split its host memory among the NUMA nodes (%s), so some GPUs will load more slowly. "
                "In a container, add the capability SYS_NICE.",
                error.strerror or error,
            )
            return None
        return arena

    @property
    def free(self) -> int:
        return sum(part.free for part in self._parts.values())

    def take(self, pages: int) -> list[Run] | None:
        """At home, or else where the last chunk went, which it can then follow. Room elsewhere beats an eviction."""
        for node in dict.fromkeys((self.home, self._latest, *self._parts)):
            if node in self._parts and (runs := self._parts[node].take(pages)):
                self._latest = node
                return runs
        return None

    def give(self, runs: list[Run]) -> None:
        next(self._parts[node] for node, own in self._stretches.items() if runs[0][0] in own).give(runs)

    def holes(self) -> list[Run]:
        return [hole for part in self._parts.values() for hole in part.holes()]

    def nearest_first(self, victims: Iterator[bytes], chunks: int, page_of: Callable[[bytes], int]) -> Iterator[bytes]:
        """The same `victims`, of all the `chunks`, with those at home moved up.

        A full arena would otherwise have room wherever its oldest chunk happens to be.
        """
        if self.home in self._stretches:
            own, passed = self._stretches[self.home], []
            for key in islice(victims, min(LOOKAHEAD, chunks // 8)):
                if page_of(key) in own:
                    yield key
                else:
                    passed.append(key)
            yield from passed
        yield from victims

    def observe(self) -> list[observed.NodeStatus]:
        sizes = {node: len(own) for node, own in self._stretches.items()}
        return [
            observed.NodeStatus(node, PAGE * size, PAGE * (size - self._parts[node].free))
            for node, size in sizes.items()
        ]


def _stretches(nodes: Sequence[numa.Node], capacity: int) -> list[range]:
    *before, total = accumulate((node.memory for node in nodes), initial=0)
    starts = [capacity * memory // total // HUGE_PAGE * HUGE_PAGE for memory in before]
    return [range(start // PAGE, end // PAGE) for start, end in pairwise([*starts, capacity])]
