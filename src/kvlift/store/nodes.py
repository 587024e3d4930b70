"""An arena that is split among NUMA nodes, so that a GPU's chunks mostly lie on its own side of the host.

It stays one file with one index, and any client can load any chunk. Only where room is taken, and made, differs.
"""

import ctypes
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Self

from kvlift.core.places import PAGE
from kvlift.core.status import NodeStatus
from kvlift.host import numa
from kvlift.tiers.allocator import Run, RunAllocator
from kvlift.units import GIB, MIB

MIN_NODE_BYTES = GIB + 2 * MIB
"""The largest chunk must fit in any node's part of the arena."""
HUGE_PAGE = 2 * MIB
LOOKAHEAD = 1024
"""How many of the chunks that are next to go a save may pass over, for one on its own node. Also at most an eighth."""

log = logging.getLogger("kvlift")


def nodes_for(num_ranks: int, root: Path = Path("/")) -> tuple[numa.NumaNode, ...]:
    """The nodes over which a store for so many ranks spreads its memory.

    A policy from `numactl` is obeyed. But an engine may bind each rank to its GPU's node, and the one that starts
    the store passes that on: it says nothing about an engine with more ranks than a node has GPUs.
    """
    nodes = numa.nodes(root)
    if len(nodes) < 2:
        return ()
    gpu_nodes = [node for node in numa.gpus(root).values() if node is not None]
    most_gpus_on_a_node = max(map(gpu_nodes.count, gpu_nodes), default=num_ranks)
    if num_ranks <= most_gpus_on_a_node and numa.policy(root):
        return ()
    return tuple(nodes)


class NumaAllocator:
    """Each node has a range of the pages, in proportion to its memory. No chunk lies in two."""

    def __init__(self, nodes: Sequence[numa.NumaNode], capacity: int) -> None:
        self.capacity_pages = capacity // PAGE
        self.client_node: int | None = None
        """The node of the client that is being served."""
        self._latest_node = nodes[0].id
        self._pages_by_node: dict[int, range] = {}
        self._allocator_by_node: dict[int, RunAllocator] = {}
        for node, pages in zip(nodes, _page_ranges(nodes, capacity), strict=True):
            self._pages_by_node[node.id] = pages
            # With the pages before the node's marked as used, each allocator counts from the arena's start.
            self._allocator_by_node[node.id] = RunAllocator(pages.stop, used=[(0, pages.start)])

    @classmethod
    def split(cls, nodes: Sequence[numa.NumaNode], arena: memoryview) -> Self | None:
        """Place an arena that nobody has touched yet. None if it is too small to split, or can't be placed."""
        if not nodes:
            return None
        fewest_pages = min(len(pages) for pages in _page_ranges(nodes, len(arena)))
        if PAGE * fewest_pages < MIN_NODE_BYTES:
            return None
        allocator = cls(nodes, len(arena))
        address = ctypes.addressof(ctypes.c_char.from_buffer(arena))
        try:
            for node, pages in allocator._pages_by_node.items():
                numa.prefer(address + PAGE * pages.start, PAGE * len(pages), node)
        except OSError as error:
            log.warning(
                "kvlift can't split its host memory among the NUMA nodes (%s), so some GPUs will load more slowly. "
                "In a container, add the capability SYS_NICE.",
                error.strerror or error,
            )
            return None
        return allocator

    @property
    def free_pages(self) -> int:
        return sum(allocator.free_pages for allocator in self._allocator_by_node.values())

    def allocate(self, num_pages: int) -> list[Run] | None:
        """Try the client's node, then that of the last chunk, which this one can follow, and then all others.

        Room on another node is better than an eviction.
        """
        for node in dict.fromkeys((self.client_node, self._latest_node, *self._allocator_by_node)):
            if node not in self._allocator_by_node:
                continue
            runs = self._allocator_by_node[node].allocate(num_pages)
            if runs:
                self._latest_node = node
                return runs
        return None

    def free(self, runs: list[Run]) -> None:
        first_page, _ = runs[0]
        for node, pages in self._pages_by_node.items():
            if first_page in pages:
                self._allocator_by_node[node].free(runs)
                return

    def holes(self) -> list[Run]:
        return [hole for allocator in self._allocator_by_node.values() for hole in allocator.holes()]

    def nearest_first(
        self, victims: Iterator[bytes], num_chunks: int, first_page_of: Callable[[bytes], int]
    ) -> Iterator[bytes]:
        """The same `victims`, of `num_chunks` in all, with those on the client's node moved up.

        A full arena would otherwise have room wherever its oldest chunk happens to be.
        """
        if self.client_node in self._pages_by_node:
            near_pages = self._pages_by_node[self.client_node]
            passed_over = []
            for key in islice(victims, min(LOOKAHEAD, num_chunks // 8)):
                if first_page_of(key) in near_pages:
                    yield key
                else:
                    passed_over.append(key)
            yield from passed_over
        yield from victims

    def status(self) -> list[NodeStatus]:
        statuses = []
        for node, pages in self._pages_by_node.items():
            used_pages = len(pages) - self._allocator_by_node[node].free_pages
            statuses.append(NodeStatus(node, PAGE * len(pages), PAGE * used_pages))
        return statuses


def _page_ranges(nodes: Sequence[numa.NumaNode], capacity: int) -> list[range]:
    """Each node's pages, which start at a huge page."""
    total_memory = sum(node.memory for node in nodes)
    memory_before = 0
    starts = []
    for node in nodes:
        start = capacity * memory_before // total_memory
        starts.append(start - start % HUGE_PAGE)
        memory_before += node.memory
    return [range(start // PAGE, end // PAGE) for start, end in pairwise([*starts, capacity])]
