"""One round of bringing a folder's files up to date with its catalog."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from kvlift.core.places import PAGE
from kvlift.tiers.allocator import Run
from kvlift.tiers.disk.adopted import AdoptionRecord
from kvlift.tiers.disk.files import ADOPTED_FILE, MODELS_FILE, FilesVanished, FolderFiles
from kvlift.tiers.disk.page_io import is_drive_full
from kvlift.tiers.disk.stale_records import StaleRecords
from kvlift.tiers.tier import UpkeepUnfinished


@dataclass
class UpkeepRound:
    """It is made on the store's thread, and run on another. Afterwards its fields hold what is still to be done."""

    files: FolderFiles
    records: dict[int, bytes]
    """By slot."""
    stale_records: StaleRecords
    num_removals: int
    """Of `stale_records`, when `records` were taken."""
    runs_to_destroy: list[Run]
    model_names: Mapping[bytes, str] | None
    adoptions: Mapping[bytes, AdoptionRecord] | None
    clock_lead: float
    new_key_id: bytes | None
    """The key that an empty folder is to take, once all that is left of its former chunks has gone."""
    durable: bool
    may_make_room: bool
    """Whether the tier will give up chunks for a table that doesn't fit, so that another round is worth waiting for."""
    is_shrinking: bool
    """If so, pages to destroy may be a moved chunk's old copy, which must last until its new record is safe."""

    # What `run` has found.
    destroyed_runs: list[Run] = field(default_factory=list)
    max_slots: int | None = None
    """How many records the index has room for, if it could not grow."""
    tables_lack_room: bool = False
    vanished: FilesVanished | None = None

    @property
    def table_pages(self) -> int:
        """The room that the unwritten tables need."""
        tables = [table for table in (self.model_names, self.adoptions) if table is not None]
        return sum(len(msgspec.msgpack.encode(table)) // PAGE + 1 for table in tables)

    def run(self) -> None:
        try:
            self.files.check_still_there()
        except FilesVanished as error:
            self.vanished = error.with_traceback(None)
            raise
        try:
            # Names first, or a crash could leave chunks that `clear --model` doesn't find.
            self._write_tables()
            self._write_records()
            if self.is_shrinking and self.runs_to_destroy:
                self.files.sync()
        finally:
            self.destroyed_runs, self.runs_to_destroy = self.files.destroy(self.runs_to_destroy)
        if self.tables_lack_room:
            # The destroyed pages may have made room.
            self._write_tables()
        self.files.write_clock_lead(self.clock_lead)
        if self.runs_to_destroy or self.records or (self.tables_lack_room and self.may_make_room):
            raise UpkeepUnfinished
        if self.durable or self.new_key_id:
            self.files.sync()
        if self.new_key_id:
            self.files.write_key_id(self.new_key_id)

    def _write_records(self) -> None:
        with self.stale_records.saving(self.records, self.num_removals) as records:
            self.max_slots = self.files.write_records(records)
        if self.max_slots is None:
            self.records = {}

    def _write_tables(self) -> None:
        self.tables_lack_room = False
        try:
            if self.adoptions is not None:
                self.files.write_table(ADOPTED_FILE, self.adoptions)
                self.adoptions = None
            if self.model_names is not None:
                self.files.write_table(MODELS_FILE, self.model_names)
                self.model_names = None
        except OSError as error:
            self.tables_lack_room = is_drive_full(error)
            # Only `stats` and `clear` need the models' names, so those can wait.
            if self.adoptions is not None and not self.tables_lack_room:
                raise
