"""Bringing a folder within a quota that has been lowered, or that it now shares with more folders.

Chunks beyond the file's new end stay readable while they move, a batch at a time, into free room before it or in
another folder. Only what fits nowhere is dropped, and the file is cut last.
"""

import logging
import mmap
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from kvlift.tiers import checksum
from kvlift.tiers.arena import PAGE, Run
from kvlift.tiers.disk.adopted import AdoptedKeys
from kvlift.tiers.disk.catalog import Catalog
from kvlift.tiers.disk.files import Files
from kvlift.tiers.tier import Damaged, Full, LocalTier, Operation
from kvlift.units import MIB, format_size

BATCH_PAGES, BATCH_CHUNKS = 32 * MIB // PAGE, 256

log = logging.getLogger("kvlift")


class Folder(LocalTier, Protocol):
    @property
    def free_pages(self) -> int: ...


@dataclass
class _Move:
    stored_key: bytes
    key: bytes
    """What it is written as. Another folder may not know the adoption, so there a chunk gets its present key."""
    runs: list[Run]
    buffer: memoryview
    write: Operation
    leaves_folder: bool
    error: Exception | None = None


class Shrinking:
    def __init__(self, folder: Folder, files: Files, catalog: Catalog) -> None:
        self._folder, self._files, self._catalog = folder, files, catalog
        self._waiting: deque[bytes] | None = None
        self._moved = self._dropped = 0
        self.done = False

    def step(self, others: Sequence[Folder], adopted: AdoptedKeys) -> Operation | None:
        """The next batch, and after the last the cut. The catalog's changes must be saved between any two."""
        # What fits can't be told while a folder is out of use.
        if not all(other.pages for other in others):
            return None
        if self._waiting is None:
            self._drop_excess(others)
            self._waiting = deque(filter(self._catalog.overhangs, self._catalog.order.victims()))
        if moves := self._next_batch(self._waiting, others, adopted):
            return Operation(partial(self._copy, moves), partial(self._settle, self._waiting, moves))
        if self._waiting or self._catalog.limit_slots(self._folder.pages):
            return None
        return Operation(self._files.cut, self._finish)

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
            if move := self._plan(stored_key, others, adopted):
                moves.append(move)
                pages += len(move.buffer) // PAGE
            elif moves or self._folder.erasing:
                waiting.appendleft(stored_key)
                break
            else:
                self._drop(stored_key)
        return moves

    def _plan(self, stored_key: bytes, others: Sequence[Folder], adopted: AdoptedKeys) -> _Move | None:
        chunk, runs, key = self._catalog.describe(stored_key), self._catalog.runs(stored_key), stored_key
        target = next((own for own in (self._folder, *others) if own.free_pages >= chunk.pages), self._folder)
        if target is not self._folder and adopted.stored_key(present := adopted.present_key(key)) == stored_key:
            key = present
        buffer, chunks = memoryview(mmap.mmap(-1, PAGE * chunk.pages)), len(self._catalog.entries)
        write = target.write(key, chunk, [buffer])
        self._dropped += chunks - len(self._catalog.entries)
        return write and _Move(stored_key, key, runs, buffer, write, target is not self._folder)

    def _copy(self, moves: list[_Move]) -> None:
        for move in moves:
            try:
                self._files.read(move.runs, [move.buffer])
                checksum.rekey([move.buffer], move.stored_key, move.key)
                move.write.run()
            except (OSError, Damaged, Full) as error:
                move.error = error.with_traceback(None)

    def _settle(self, waiting: deque[bytes], moves: list[_Move], ran: bool) -> None:
        for move in moves:
            # It may have been erased or evicted meanwhile.
            wanted = self._catalog.overhangs(move.stored_key)
            move.write.end(arrived := ran and wanted and not move.error)
            self._moved += arrived
            if arrived and move.leaves_folder:
                self._catalog.erase([move.stored_key])
            elif wanted and (not ran or isinstance(move.error, Full)):
                waiting.append(move.stored_key)
            elif wanted and move.error:
                self._drop(move.stored_key)

    def _drop(self, stored_key: bytes) -> None:
        self._dropped += stored_key in self._catalog.entries
        self._catalog.erase([stored_key])

    def _finish(self, ok: bool) -> None:
        self.done = ok
        if ok:
            log.log(
                logging.WARNING if self._dropped else logging.INFO,
                "kvlift has shrunk %r to its share of disk_size: it moved %s chunks%s",
                *(
                    str(self._files.folder),
                    f"{self._moved:,}",
                    f", and dropped {self._dropped:,}" * bool(self._dropped),
                ),
            )
