"""A disk's folder whose index and list of models hold anything. It must open, be sound, take chunks and keep them."""

import math
import mmap
import struct
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import msgspec

from kvlift.core.context import NO_REQUEST
from kvlift.core.places import MAX_RUNS, PAGE
from kvlift.errors import ConfigError
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE, MODELS_FILE
from kvlift.tiers.disk.header import HEADER, MAGIC, VERSION
from kvlift.tiers.disk.opening import OTHER_FILES
from kvlift.tiers.disk.records import HAS_TENANT, RECORD
from kvlift.tiers.tier import ChunkInfo
from tests.fuzz.choices import Choices

PAGES = 48
QUOTA = OTHER_FILES + PAGES * (PAGE + RECORD.size)


def record(choices):
    """Most have a good CRC, or nothing else about them would be read."""
    key = bytes([choices.below(16)]) * 32
    saved_at = choices.one_of([0.0, 1e9, -1.0, 1e308, math.inf, math.nan])
    numbers = [choices.number() % (1 << 32) for _ in range(1 + choices.below(2 * MAX_RUNS + 1))]
    front = struct.pack(f"<32sd{len(numbers)}I", key, saved_at, *numbers).ljust(RECORD.size - 8, b"\0")
    crc_mask = choices.one_of([0, HAS_TENANT])
    if crc_mask:
        front = front[:-16] + bytes([choices.below(3)]) * 16
    return front + struct.pack("<II", zlib.crc32(front) ^ crc_mask, choices.number() % (1 << 32))


def assert_sound(tier):
    catalog = tier._catalog
    pages = [page for key in tier.keys for start, count in catalog.runs(key) for page in range(start, start + count)]
    assert len(pages) == len({*pages}) == tier.capacity_pages - catalog.allocator.free_pages == tier.tally.pages.total()
    assert all(0 <= page < PAGES for page in pages)
    assert all(tier.describe(key).num_pages for key in tier.keys)
    assert {*tier.saved_outside(math.inf, math.inf)} == {*tier.keys}, "max_age would never take it"


def do(operation):
    operation.run()
    operation.end(True)


@contextmanager
def target():
    memory = memoryview(mmap.mmap(-1, PAGES * PAGE))

    def run(data):
        choices = Choices(data)
        front = HEADER.pack(MAGIC, version := choices.one_of([2, 1, 0, 3]))
        header = choices.one_of([front + struct.pack("<I", zlib.crc32(front)), front, choices.blob()])
        models = choices.one_of([msgspec.msgpack.encode({bytes(16): "model"}), choices.blob()])
        written, sizes = choices.below(2 * PAGES), [1 + choices.below(16) for _ in range(4)]
        records = bytearray()
        while choices:
            records += record(choices) if choices.below(8) else choices.blob().ljust(RECORD.size * choices.below(2))
        for file in folder.iterdir():
            file.unlink()
        (folder / INDEX_FILE).write_bytes(header.ljust(PAGE, b"\0") + records)
        (folder / DATA_FILE).write_bytes(bytes(written * PAGE))
        (folder / MODELS_FILE).write_bytes(models)

        try:
            tier = DiskTier(folder, QUOTA)
        except ConfigError:
            assert version > VERSION
            return
        assert tier.capacity_pages == PAGES
        while tier._shrinker:
            do(tier.upkeep(durable=False) or tier.upkeep(durable=True))
        assert (folder / DATA_FILE).stat().st_size <= PAGES * PAGE
        assert (folder / INDEX_FILE).stat().st_size <= PAGE + PAGES * RECORD.size
        assert_sound(tier)
        for key in tier.keys:
            do(tier.read(key, [memory[: PAGE * tier.describe(key).num_pages]], NO_REQUEST))
        for number, pages in enumerate(sizes):
            do(tier.write(bytes([15 + number]) * 32, ChunkInfo(pages, 1, 1.0, b"t" * 16), [memory[: PAGE * pages]]))
            do(tier.upkeep(durable=True))
            assert_sound(tier)
        kept = dict(tier._catalog.entries)
        del tier
        assert DiskTier(folder, QUOTA)._catalog.entries == kept

    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        folder = Path(name)
        yield run
