"""What a folder does when its drive fills up before its quota does: new chunks take the place of old ones."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from kvlift.tiers.allocator import Run
from kvlift.tiers.disk.catalog import DiskCatalog

FULL_SECONDS = 60.0
"""After the drive was full, the files don't grow for this long."""
TABLE_RETRY_SECONDS = 1.0

Tables = tuple[Mapping[bytes, str], Mapping[bytes, bytes]]
"""What the folder's small files are to hold: the models' names, and the offers of adoption."""

log = logging.getLogger("kvlift")


class FullDrivePolicy:
    def __init__(self, folder: Path) -> None:
        self.withheld_runs: list[Run] = []
        """Free pages that the drive may have no blocks for. While they are kept back, each write has to evict."""
        self.overwrites_fail = False
        """A full drive that copies on write refuses even the room of an evicted chunk."""
        self._folder = folder
        self._full_until = 0.0
        self._retry_tables_at = 0.0
        self._make_room_again_at = 0.0
        self._made_room_for: Tables | None = None

    @property
    def eviction_helps(self) -> bool:
        return not (self.overwrites_fail and self.withheld_runs)

    @property
    def may_retry_tables(self) -> bool:
        return time.monotonic() > self._retry_tables_at

    def after_full_write(self, catalog: DiskCatalog, runs: list[Run], was_overwrite: bool) -> None:
        """The drive had no room for a chunk in these runs."""
        self.withheld_runs += runs
        self.withheld_runs += catalog.allocator.allocate_all()
        self.overwrites_fail |= was_overwrite
        self._note_full()

    def after_full_index(self, catalog: DiskCatalog, num_slots: int) -> None:
        """The drive had no room for the index to grow beyond so many records."""
        self._note_full()
        catalog.limit_slots(num_slots)
        catalog.max_slots = num_slots

    def allow_growth_if_due(self, catalog: DiskCatalog) -> None:
        if time.monotonic() > self._full_until:
            self.release_withheld(catalog)
            catalog.max_slots = None

    def release_withheld(self, catalog: DiskCatalog) -> None:
        """They may hold KV, so they become free by way of being destroyed."""
        catalog.runs_to_destroy += self.withheld_runs
        self.withheld_runs = []

    def may_make_room_for(self, tables: Tables) -> bool:
        """Only once for the same tables: where holes can't be punched, dropping chunks frees nothing."""
        return time.monotonic() > self._make_room_again_at and tables != self._made_room_for

    def make_room_for(self, tables: Tables, catalog: DiskCatalog, num_pages: int) -> None:
        self._make_room_again_at = time.monotonic() + FULL_SECONDS
        self._made_room_for = tables
        self.release_withheld(catalog)
        num_dropped = catalog.erase_oldest(num_pages)
        if num_dropped:
            log.warning(
                "kvlift drops %s chunks of %r: its full drive has no room for the models' names",
                num_dropped,
                str(self._folder),
            )

    def postpone_tables(self) -> None:
        self._retry_tables_at = time.monotonic() + TABLE_RETRY_SECONDS

    def _note_full(self) -> None:
        if not self._full_until:
            log.warning("kvlift: the drive of %r is full, so new chunks take the place of old ones", str(self._folder))
        self._full_until = time.monotonic() + FULL_SECONDS
