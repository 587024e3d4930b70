"""Keys are the same in every process, and are what docs/format.md says."""

import json
import os
import shutil
import struct
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvlift
from kvlift.cache.arguments import CacheLayout
from kvlift.core import keys
from tests.support.kv import Pool

DERIVE = """
import struct
from kvlift.core import keys
*_, last = keys.token_digests(struct.pack("<128I", *range(128)), 64, "tenant/é")
print((keys.space([1, "org/näme", None, True]) + last).hex())
"""
EXPECTED = "01752a339c24445e948457b1de3256b6e1a7f5b2c4daae3a018ed5c5e8958446"


def pythons():
    others = filter(None, map(shutil.which, (f"python3.{minor}" for minor in range(11, 16))))
    return [sys.executable, *(p for p in others if subprocess.run([p, "-V"], capture_output=True).returncode == 0)]


@pytest.mark.parametrize("seed", [None, "0", "1"])
def test_fresh_processes_derive_the_checked_in_key(seed):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    environment |= {"PYTHONPATH": str(Path(kvlift.__file__).parents[1])} | ({"PYTHONHASHSEED": seed} if seed else {})
    for python in pythons():
        assert subprocess.check_output([python, "-c", DERIVE], env=environment, text=True).strip() == EXPECTED


def test_a_caches_keys_follow_the_documented_recipe():
    kv = Pool().kv
    layers = [[n, "bfloat16", 2, 2, 64, 128, ""] for n in range(2)]
    space = json.dumps([1, "m", "", 64, "kv", None, False, layers], separators=(",", ":")).encode()
    prefix = sha256(b"tokens:s").digest() + struct.pack("<128I", *range(128))
    assert (
        CacheLayout(kv, "m", 64).check_tokens(range(130), "s", kv).prefix.keys(2)[1]
        == sha256(space).digest()[:16] + sha256(prefix).digest()[:16]
    )


@given(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=20), st.data())
def test_a_changed_token_changes_every_hash_from_its_chunk_on(tokens, data):
    at = data.draw(st.integers(0, len(tokens) - 1))
    changed = [*tokens[:at], tokens[at] ^ 1, *tokens[at + 1 :]]
    ours, theirs = (keys.token_digests(struct.pack(f"<{len(ids)}I", *ids), 4, None) for ids in (tokens, changed))
    assert [a == b for a, b in zip(ours, theirs, strict=True)] == [n < at // 4 for n in range(len(tokens) // 4)]


def test_an_engines_hashes_do_not_run_together():
    ours, theirs = (
        next(keys.hash_digests(keys.Hashes(values, 32), 64, None)) for values in ([b"ab", b"c"], [b"a", b"bc"])
    )
    assert ours != theirs
