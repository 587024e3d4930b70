"""Bringing a folder within a quota that has been lowered, or that it now shares with more folders.

Chunks beyond the file's new end stay readable while they move, a batch at a time, into free room before it or in
another folder. The old copy goes only once the new one is synced. Only what fits nowhere is dropped, and the file is
cut last.
"""

import logging
import mmap
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from kvlift.core.places import PAGE
from kvlift.tiers import checksum
from kvlift.tiers.allocator import Run
from kvlift.tiers.disk.adopted import AdoptedKeys
from kvlift.tiers.disk.catalog import DiskCatalog
from kvlift.tiers.disk.files import FolderFiles
from kvlift.tiers.tier import ChunkDamaged, ChunkInfo, LocalTier, TierFull, TierOperation, Views
from kvlift.units import MIB, format_size

BATCH_PAGES = 32 * MIB // PAGE
BATCH_CHUNKS = 256

log = logging.getLogger("kvlift")


class MoveTarget(LocalTier, Protocol):
    """What moving chunks needs of a `DiskTier`."""

    def place(self, key: bytes, chunk: ChunkInfo, views: Views, evict: bool) -> TierOperation | None:
        """Write a chunk, into free room alone unless it may `evict`. None if there is no room."""

    def after_sync(self, on_synced: Callable[[bool], object]) -> None:
        """Make all that has been written durable. `on_synced` is told False if the folder was lost first."""


@dataclass
class _ChunkMove:
    stored_key: bytes
    new_key: bytes
    """Another folder may not know of an adoption, so there a chunk gets its present key."""
    old_runs: list[Run]
    buffer: memoryview
    write: TierOperation
    target: MoveTarget
    error: Exception | None = None


class FolderShrinker:
    def __init__(self, folder: MoveTarget, files: FolderFiles, catalog: DiskCatalog) -> None:
        self.num_dropped = 0
        self.is_done = False
        self._folder = folder
        self._files = files
        self._catalog = catalog
        self._has_begun = False
        self._keys_to_move: deque[bytes] = deque()
        self._is_copying = False
        self._num_moved = 0
        self._num_unsynced = 0
        """Chunks that have arrived in another folder, which has yet to sync."""

    @property
    def is_moving(self) -> bool:
        """Whether a batch is on its way. Its chunks have room, so nothing may evict them."""
        return self._is_copying or bool(self._num_unsynced)

    def step(self, neighbours: Sequence[MoveTarget], adopted: AdoptedKeys) -> TierOperation | None:
        """The next batch, and after the last the cut. The catalog's records must be saved between any two steps."""
        # What fits can't be told while a folder is out of use.
        if not all(neighbour.capacity_pages for neighbour in neighbours):
            return None
        if self._num_unsynced:
            return None
        if not self._has_begun:
            self._has_begun = True
            self._erase_duplicates(neighbours, adopted)
            self._drop_excess(neighbours)
            self._keys_to_move.extend(filter(self._catalog.is_beyond_quota, self._catalog.order.victims()))
        moves = self._next_batch(neighbours, adopted)
        if moves:
            self._is_copying = True
            return TierOperation(partial(self._copy, moves), partial(self._after_copy, moves))
        if self._keys_to_move or self._catalog.limit_slots(self._folder.capacity_pages):
            return None
        return TierOperation(self._files.truncate, self._after_truncate)

    def _erase_duplicates(self, neighbours: Sequence[MoveTarget], adopted: AdoptedKeys) -> None:
        """A store that was killed during a move has left its chunks in both folders."""
        for neighbour in neighbours:
            neighbour_keys = neighbour.keys
            duplicates = [key for key in self._catalog.entries if _key_elsewhere(key, adopted) in neighbour_keys]
            self._catalog.erase([key for key in duplicates if self._catalog.is_beyond_quota(key)])

    def _drop_excess(self, neighbours: Sequence[MoveTarget]) -> None:
        pages_free_elsewhere = max(0, sum(map(_spare_pages, neighbours)))
        excess_pages = -_spare_pages(self._folder) - pages_free_elsewhere
        num_dropped = self._catalog.erase_oldest(excess_pages)
        if num_dropped:
            log.warning(
                "kvlift drops the %s least recently used chunks (%s) of %r: they don't fit in disk_size",
                f"{num_dropped:,}",
                format_size(PAGE * excess_pages),
                str(self._files.folder),
            )

    def _next_batch(self, neighbours: Sequence[MoveTarget], adopted: AdoptedKeys) -> list[_ChunkMove]:
        moves: list[_ChunkMove] = []
        num_pages = 0
        while self._keys_to_move and num_pages < BATCH_PAGES and len(moves) < BATCH_CHUNKS:
            stored_key = self._keys_to_move.popleft()
            if not self._catalog.is_beyond_quota(stored_key):
                continue
            move = self._plan_move(stored_key, neighbours, adopted, may_evict=not moves)
            if move:
                moves.append(move)
                num_pages += len(move.buffer) // PAGE
            elif moves or self._folder.is_erasing:
                self._keys_to_move.appendleft(stored_key)
                break
            else:
                self._drop(stored_key)
        return moves

    def _plan_move(
        self, stored_key: bytes, neighbours: Sequence[MoveTarget], adopted: AdoptedKeys, may_evict: bool
    ) -> _ChunkMove | None:
        """Find free room in any folder, or else take the place of this folder's less recently used chunks."""
        chunk = self._catalog.describe(stored_key)
        old_runs = self._catalog.runs(stored_key)
        buffer = memoryview(mmap.mmap(-1, PAGE * chunk.num_pages))
        for target in (self._folder, *neighbours):
            new_key = stored_key if target is self._folder else _key_elsewhere(stored_key, adopted)
            write = target.place(new_key, chunk, [buffer], evict=False)
            if write:
                return _ChunkMove(stored_key, new_key, old_runs, buffer, write, target)
        if not may_evict or stored_key == next(self._catalog.order.victims()):
            return None
        num_chunks_before = len(self._catalog.entries)
        write = self._folder.place(stored_key, chunk, [buffer], evict=True)
        self.num_dropped += num_chunks_before - len(self._catalog.entries)
        if not write:
            return None
        return _ChunkMove(stored_key, stored_key, old_runs, buffer, write, self._folder)

    def _copy(self, moves: list[_ChunkMove]) -> None:
        for move in moves:
            try:
                self._files.read(move.old_runs, [move.buffer], move.stored_key)
                checksum.rekey([move.buffer], move.stored_key, move.new_key)
                move.write.run()
            except (OSError, ChunkDamaged, TierFull) as error:
                move.error = error.with_traceback(None)
        # Within the file, a chunk's only record is about to point to the new copy.
        if any(move.target is self._folder for move in moves):
            self._files.sync()

    def _after_copy(self, moves: list[_ChunkMove], succeeded: bool) -> None:
        self._is_copying = False
        for move in moves:
            # The chunk may have been erased or evicted meanwhile.
            is_wanted = self._catalog.is_beyond_quota(move.stored_key)
            has_arrived = succeeded and not move.error
            move.write.end(is_wanted and has_arrived)
            if not is_wanted:
                continue
            if has_arrived and move.target is self._folder:
                self._num_moved += 1
            elif has_arrived:
                self._num_unsynced += 1
                move.target.after_sync(partial(self._after_target_sync, move))
            elif not succeeded or isinstance(move.error, TierFull):
                self._keys_to_move.append(move.stored_key)
            else:
                self._drop(move.stored_key)

    def _after_target_sync(self, move: _ChunkMove, synced: bool) -> None:
        self._num_unsynced -= 1
        if not synced:
            self._keys_to_move.append(move.stored_key)
        elif move.new_key in move.target.keys:
            self._num_moved += 1
            self._catalog.erase([move.stored_key])
        else:
            self._drop(move.stored_key)

    def _drop(self, stored_key: bytes) -> None:
        if stored_key in self._catalog.entries:
            self.num_dropped += 1
            self._catalog.erase([stored_key])

    def _after_truncate(self, succeeded: bool) -> None:
        self.is_done = succeeded
        if not succeeded:
            return
        level = logging.INFO
        losses = ""
        if self.num_dropped:
            level = logging.WARNING
            losses = f", and dropped {self.num_dropped:,}"
        log.log(
            level,
            "kvlift has shrunk %r to its share of disk_size: it moved %s chunks%s",
            str(self._files.folder),
            f"{self._num_moved:,}",
            losses,
        )


def _spare_pages(folder: MoveTarget) -> int:
    """Negative for a folder that holds more than its quota."""
    return folder.capacity_pages - folder.tally.pages.total()


def _key_elsewhere(stored_key: bytes, adopted: AdoptedKeys) -> bytes:
    """The key that a chunk gets in another folder: its present one, if that is how this folder serves it."""
    present_key = adopted.table.present_key(stored_key)
    if adopted.stored_key(present_key) == stored_key:
        return present_key
    return stored_key
