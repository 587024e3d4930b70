"""The cipher of the tiers below RAM, and its key file."""

import random
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvlift import ConfigError
from kvlift.core.places import MAX_RUNS, PAGE
from kvlift.tiers.checksum import KEY_FIELD
from kvlift.tiers.encryption import NO_KEY_ID, ChunkCipher
from kvlift.tiers.tier import ChunkDamaged

# `make test-gpu` collects this file too, and may lack the extra.
pytest.importorskip("cryptography")

SECRET = bytes(range(32))
DIGITS = SECRET.hex()
CIPHER = ChunkCipher(SECRET)


def in_runs(data, rng):
    """Views of the same memory, cut at random pages."""
    num_pages = len(data) // PAGE
    cuts = rng.sample(range(1, num_pages), rng.randrange(min(MAX_RUNS, num_pages)))
    return [memoryview(data)[PAGE * start : PAGE * end] for start, end in pairwise([0, *sorted(cuts), num_pages])]


def encrypt(plain, rng):
    encrypted = bytearray(len(plain))
    source = bytearray(plain)
    CIPHER.encrypt(in_runs(source, rng), memoryview(encrypted))
    assert source == plain
    return encrypted


@settings(max_examples=50)
@given(st.integers(1, 200), st.integers())
def test_a_chunk_comes_back_however_its_runs_are_cut_and_only_if_nothing_differs(num_pages, seed):
    rng = random.Random(seed)
    plain = rng.randbytes(num_pages * PAGE)
    key = plain[KEY_FIELD]
    encrypted = encrypt(plain, rng)
    assert encrypted[:32] != encrypt(plain, rng)[:32]
    assert all(plain[start : start + 16] != encrypted[start : start + 16] for start in range(0, len(plain), 1024))

    flipped = encrypted.copy()
    flipped[rng.choice([rng.randrange(64), rng.randrange(len(plain))])] ^= 1 << rng.randrange(8)
    for cipher, data, asked_key in [
        (CIPHER, flipped, key),
        (CIPHER, encrypted + bytes(PAGE), key),
        (CIPHER, encrypted.copy(), bytes(32)),
        (ChunkCipher(bytes(32)), encrypted.copy(), key),
    ]:
        with pytest.raises(ChunkDamaged):
            cipher.decrypt(in_runs(data, rng), asked_key)

    CIPHER.decrypt(in_runs(encrypted, rng), key)
    assert encrypted == plain


@pytest.mark.parametrize(
    "text", [DIGITS, f"{DIGITS}\n", f"\ufeff{DIGITS}\r\n", DIGITS.upper(), f"\n\n  {DIGITS} \t\n\n"], ids=ascii
)
def test_a_key_file_may_be_saved_in_any_usual_way(tmp_path, text):
    (tmp_path / "key").write_bytes(text.encode())
    assert ChunkCipher.from_file(tmp_path / "key").key_id == CIPHER.key_id != NO_KEY_ID


@pytest.mark.parametrize(
    "content",
    [b"", DIGITS[:-2].encode(), f"{DIGITS}\n{DIGITS}".encode(), DIGITS.encode("utf-16"), b"\xff" * 32],
    ids=["empty", "short", "two keys", "UTF-16", "binary"],
)
def test_a_bad_key_file_is_refused_without_being_quoted(tmp_path, content):
    (tmp_path / "key").write_bytes(content)
    with pytest.raises(ConfigError, match=r"^encryption_key_file: .*64 hexadecimal digits.*openssl") as refusal:
        ChunkCipher.from_file(tmp_path / "key")
    assert DIGITS[:8] not in str(refusal.value)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(ConfigError, match=r"\[encryption\]"):
        ChunkCipher(SECRET)
