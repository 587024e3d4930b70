"""The fuzzers' targets on a little noise, so that they keep working, and what `make fuzz` has found with them.

`test_bad_clients.py` has the findings that need a client.
"""

import math
import struct

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift.core.places import PAGE
from kvlift.tiers import checksum
from kvlift.tiers.disk import DiskTier
from kvlift.tiers.disk.catalog import DiskCatalog
from kvlift.tiers.disk.files import MODELS_FILE
from kvlift.tiers.tier import ChunkInfo
from kvlift.transfer.chunk import ENTRY, FRONT
from kvlift.units import MIB
from tests.fuzz import frames, headers, index


@pytest.mark.parametrize("module", [frames, headers, index], ids=lambda module: module.__name__)
def test_noise_does_no_harm(module):
    with module.target() as run:

        @settings(max_examples=50)
        @given(st.randoms(use_true_random=True), st.integers(0, 300))
        def feed(rng, length):
            run(rng.randbytes(length))

        feed()


@pytest.mark.parametrize(
    ("layers", "side", "expected"),
    [(2, 10, 4000), (2, (1 << 32) - 1, 0), (2, 1 << 11, 0), (1000, 10, 0), ((1 << 32) - 1, 10, 0)],
    ids=["sound", "beyond the index", "beyond a record", "layers past the end", "most layers"],
)
def test_a_header_that_cannot_be_right_gives_no_size(layers, side, expected):
    """Such a chunk ended each store that read it from a cluster."""
    header = FRONT.pack(b"KVLC", 1, 0, layers, PAGE, bytes(32)) + 2 * ENTRY.pack(0, side, side, side, 2, 0, b"")
    assert checksum.kv_bytes([memoryview(header.ljust(PAGE, b"\0"))]) == expected


@pytest.mark.parametrize("saved_at", [math.nan, math.inf])
def test_a_record_that_would_never_expire_is_dropped(saved_at):
    catalog = DiskCatalog(2, b"", 0)
    for key, time in ((b"a" * 32, saved_at), (b"b" * 32, 1.0)):
        catalog.add(key, ChunkInfo(1, 1, time), catalog.allocate(1))
    assert [*DiskCatalog(2, b"".join(catalog.unsaved_records.values()), 2).entries] == [b"b" * 32]


@pytest.mark.parametrize("content", [b"", b"\xc1", b"\x81\xc4\x01a\xa1\xff", struct.pack(">BI", 0xDF, 1 << 31)])
def test_a_damaged_list_of_models_costs_only_the_names(tmp_path, content):
    """With msgspec 0.19, whose errors are not `ValueError`s, it cost the whole folder."""
    (tmp_path / MODELS_FILE).write_bytes(content)
    with pytest.raises((msgspec.DecodeError, UnicodeDecodeError)):
        msgspec.msgpack.decode(content, type=dict[bytes, str])
    tier = DiskTier(tmp_path, MIB)
    assert (tier.problem, tier.model_names) == (None, {})
