"""One round of bringing a folder's files up to date with its catalog."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from kvlift.core.places import PAGE
from kvlift.tiers.arena import Run
from kvlift.tiers.disk.adopted import Taker
from kvlift.tiers.disk.files import ADOPTED, MODELS, Files, Vanished, is_full
from kvlift.tiers.tier import Unfinished


@dataclass
class Upkeep:
    """Made on the store's thread, and run on another. Afterwards its fields hold what is still to be done."""

    files: Files
    records: dict[int, bytes]
    doomed: list[Run]
    models: Mapping[bytes, str] | None
    takers: Mapping[bytes, Taker] | None
    clock_lead: float
    durable: bool
    may_make_room: bool
    """Whether the tier will give up chunks for a table that doesn't fit, so that another round is worth waiting for."""
    shrinking: bool
    """If so, doomed pages may be the old copy of a chunk that has moved, which must last until its record is safe."""
    destroyed: list[Run] = field(default_factory=list)
    index_slots: int | None = None
    """How many records the index has room for, if it could not grow."""
    tables_lack_room: bool = False
    vanished: Vanished | None = None

    @property
    def table_pages(self) -> int:
        """The room that the unwritten tables need."""
        tables = [table for table in (self.models, self.takers) if table is not None]
        return sum(len(msgspec.msgpack.encode(table)) // PAGE + 1 for table in tables)

    def run(self) -> None:
        try:
            self.files.check()
        except Vanished as error:
            self.vanished = error.with_traceback(None)
            raise
        try:
            # Names first, or a crash could leave chunks that `clear --model` doesn't find.
            self._write_tables()
            self._write_records()
            if self.shrinking and self.doomed:
                self.files.sync()
        finally:
            self.destroyed, self.doomed = self.files.destroy(self.doomed)
        if self.tables_lack_room:
            self._write_tables()
        self.files.write_clock_lead(self.clock_lead)
        if self.doomed or self.records or (self.tables_lack_room and self.may_make_room):
            raise Unfinished
        if self.durable:
            self.files.sync()

    def _write_records(self) -> None:
        self.index_slots = self.files.write_records(self.records)
        if self.index_slots is None:
            self.records = {}

    def _write_tables(self) -> None:
        self.tables_lack_room = False
        try:
            if self.takers is not None:
                self.files.write_table(ADOPTED, self.takers)
                self.takers = None
            if self.models is not None:
                self.files.write_table(MODELS, self.models)
                self.models = None
        except OSError as error:
            self.tables_lack_room = is_full(error)
            # Only `stats` and `clear` need the models' names, so those can wait.
            if self.takers is not None and not self.tables_lack_room:
                raise
