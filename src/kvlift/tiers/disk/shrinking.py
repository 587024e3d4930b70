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
from kvlift.tiers.arena import Run
from kvlift.tiers.disk.adopted import AdoptedKeys
from kvlift.tiers.disk.catalog import Catalog
from kvlift.tiers.disk.files import Files
from kvlift.tiers.tier import Chunk, Damaged, Full, LocalTier, Operation, Views
from kvlift.units import MIB, format_size

BATCH_PAGES, BATCH_CHUNKS = 32 * MIB // PAGE, 256

log = logging.getLogger("kvlift")


class Folder(LocalTier, Protocol):
    @property
    def free_pages(self) -> int: ...

    def place(self, key: bytes, chunk: Chunk, views: Views, evict: bool) -> Operation | None:
        """`write`, into free room alone unless it may `evict`."""

    def after_sync(self, then: Callable[[bool], object]) -> None:
        """Make all that has been written durable. `then` is told False if the folder was lost first."""


@dataclass
class _Move:
    stored_key: bytes
    key: bytes
    """What it is written as. Another folder may not know the adoption, so there a chunk gets its present key."""
    runs: list[Run]
    buffer: memoryview
    write: Operation
    target: Folder
    error: Exception | None = None


class Shrinking:
    def __init__(self, folder: Folder, files: Files, catalog: Catalog) -> None:
        self._folder, self._files, self._catalog = folder, files, catalog
        self._waiting: deque[bytes] | None = None
        self._moved = self.dropped = 0
        self._unsynced = 0
        """Chunks that have arrived in another folder, which has yet to sync."""
        self._copying = self.done = False

    @property
    def moving(self) -> bool:
        """Whether a batch is on its way. Its chunks have room, so nothing may evict them."""
        return self._copying or bool(self._unsynced)

    def step(self, others: Sequence[Folder], adopted: AdoptedKeys) -> Operation | None:
        """The next batch, and after the last the cut. The catalog's changes must be saved between any two."""
        # What fits can't be told while a folder is out of use.
        if not all(other.pages for other in others):
            return None
        if self._unsynced:
            return None
        if self._waiting is None:
            self._erase_moved(others, adopted)
            self._drop_excess(others)
            self._waiting = deque(filter(self._catalog.overhangs, self._catalog.order.victims()))
        if moves := self._next_batch(self._waiting, others, adopted):
            self._copying = True
            return Operation(partial(self._copy, moves), partial(self._settle, self._waiting, moves))
        if self._waiting or self._catalog.limit_slots(self._folder.pages):
            return None
        return Operation(self._files.cut, self._finish)

    def _erase_moved(self, others: Sequence[Folder], adopted: AdoptedKeys) -> None:
        """A store that was killed during a move has left its chunks in both folders."""
        for other in others:
            keys = other.keys
            doubles = [key for key in self._catalog.entries if _key_elsewhere(key, adopted) in keys]
            self._catalog.erase([*filter(self._catalog.overhangs, doubles)])

    def _drop_excess(self, others: Sequence[Folder]) -> None:
        def excess(folder: Folder) -> int:
            return folder.tally.pages.total() - folder.pages

        pages = excess(self._folder) + min(0, sum(map(excess, others)))
        if dropped := self._catalog.drop_oldest(pages):
            log.warning(
                "kvlift drops the %s least recently used chunks (%s) of %r: they don't fit in disk_size",
                *(f"{dropped:,}", format_size(PAGE * pages), str(self._files.folder)),
            )

    def _next_batch(self, waiting: deque[bytes], others: Sequence[Folder], adopted: AdoptedKeys) -> list[_Move]:
        moves, pages = list[_Move](), 0
        while waiting and pages < BATCH_PAGES and len(moves) < BATCH_CHUNKS:
            stored_key = waiting.popleft()
            if not self._catalog.overhangs(stored_key):
                continue
            if move := self._plan(stored_key, others, adopted, evict=not moves):
                moves.append(move)
                pages += len(move.buffer) // PAGE
            elif moves or self._folder.erasing:
                waiting.appendleft(stored_key)
                break
            else:
                self._drop(stored_key)
        return moves

    def _plan(self, stored_key: bytes, others: Sequence[Folder], adopted: AdoptedKeys, evict: bool) -> _Move | None:
        """Into any folder's free room, or else in place of this folder's less recently used chunks."""
        chunk, runs = self._catalog.describe(stored_key), self._catalog.runs(stored_key)
        buffer = memoryview(mmap.mmap(-1, PAGE * chunk.pages))
        for target in (self._folder, *others):
            key = stored_key if target is self._folder else _key_elsewhere(stored_key, adopted)
            if write := target.place(key, chunk, [buffer], evict=False):
                return _Move(stored_key, key, runs, buffer, write, target)
        if not evict or stored_key == next(self._catalog.order.victims()):
            return None
        chunks = len(self._catalog.entries)
        write = self._folder.place(stored_key, chunk, [buffer], evict=True)
        self.dropped += chunks - len(self._catalog.entries)
        return write and _Move(stored_key, stored_key, runs, buffer, write, self._folder)

    def _copy(self, moves: list[_Move]) -> None:
        for move in moves:
            try:
                self._files.read(move.runs, [move.buffer])
                checksum.rekey([move.buffer], move.stored_key, move.key)
                move.write.run()
            except (OSError, Damaged, Full) as error:
                move.error = error.with_traceback(None)
        # Within the file, a chunk's only record is about to point to the new copy.
        if any(move.target is self._folder for move in moves):
            self._files.sync()

    def _settle(self, waiting: deque[bytes], moves: list[_Move], ran: bool) -> None:
        self._copying = False
        for move in moves:
            # It may have been erased or evicted meanwhile.
            wanted = self._catalog.overhangs(move.stored_key)
            move.write.end(arrived := ran and wanted and not move.error)
            if arrived and move.target is self._folder:
                self._moved += 1
            elif arrived:
                self._unsynced += 1
                move.target.after_sync(partial(self._leave, waiting, move))
            elif wanted and (not ran or isinstance(move.error, Full)):
                waiting.append(move.stored_key)
            elif wanted and move.error:
                self._drop(move.stored_key)

    def _leave(self, waiting: deque[bytes], move: _Move, synced: bool) -> None:
        self._unsynced -= 1
        if not synced:
            waiting.append(move.stored_key)
        elif move.key in move.target.keys:
            self._moved += 1
            self._catalog.erase([move.stored_key])
        else:
            self._drop(move.stored_key)

    def _drop(self, stored_key: bytes) -> None:
        self.dropped += stored_key in self._catalog.entries
        self._catalog.erase([stored_key])

    def _finish(self, ok: bool) -> None:
        self.done = ok
        if ok:
            log.log(
                logging.WARNING if self.dropped else logging.INFO,
                "kvlift has shrunk %r to its share of disk_size: it moved %s chunks%s",
                *(
                    str(self._files.folder),
                    f"{self._moved:,}",
                    f", and dropped {self.dropped:,}" * bool(self.dropped),
                ),
            )


def _key_elsewhere(stored_key: bytes, adopted: AdoptedKeys) -> bytes:
    present = adopted.present_key(stored_key)
    return present if adopted.stored_key(present) == stored_key else stored_key
