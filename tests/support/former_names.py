"""A small engine whose model may have had another name in release 07e2d2f."""

import os
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import torch

import kvlift
from kvlift.config import load_settings
from kvlift.core.context import NO_REQUEST
from kvlift.core.groups import KVGroupSpec
from kvlift.core.prefix import PrefixKeys
from kvlift.core.tiers import ABSENT, TIER_FLAGS
from kvlift.worker import OffloadWorker
from kvlift.worker.batches import KeyedBatch
from kvlift.worker.shards import engine_shard
from tests.support.kv import bits, gaussian
from tests.support.released import unpack_release

CHUNKS = 4
KV_SHAPE = (2, 2 * CHUNKS, 2, 32, 64)
DIGESTS = [sha256(b"%d" % number).digest()[:16] for number in range(CHUNKS)]
TIERS = {ABSENT: None} | {flag: tier for tier, flag in TIER_FLAGS.items()}


class Engine:
    """Every engine has the same KV, so only the names decide what hits."""

    def __init__(self, model, former=None, shown="shown", host=0, **settings):
        self.kv = gaussian(KV_SHAPE)
        group = kvlift.Group(self.kv, "block head token dim", block_size=32)
        self.shard = engine_shard(0, KVGroupSpec(64, 32), group, model, "", former_model=former)
        self.prefix = PrefixKeys([self.shard], DIGESTS)
        self.keys = self.prefix.keys(CHUNKS)
        self.batch = self.shard.batch(torch.arange(2 * CHUNKS).numpy(), CHUNKS)
        settings = load_settings({"host_size": "4MB", **settings})
        self.worker = OffloadWorker.for_rank([self.shard], settings, f"{model} on {host}", shown)
        self.close = self.worker.close
        self.store = self.worker.store_path

    @property
    def client(self):
        return self.worker._session._store.client

    def save(self):
        assert self.worker.save_chunks([KeyedBatch(self.batch, self.keys)], NO_REQUEST, None).result()
        self.worker.flush()

    def load(self):
        return self.worker.load(self.prefix, [self.batch], NO_REQUEST, None, all_or_nothing=True)

    def restored_from(self):
        """The one tier that a lookup finds all chunks in, and that they come back from bit for bit. Or None."""
        (tier,) = {TIERS[flag] for flag in self.client.lookup(self.keys, NO_REQUEST)}
        expected = self.kv.clone()
        self.kv.zero_()
        loaded = self.load().result()
        assert [*loaded.by_tier] == ([tier] if tier else [])
        assert torch.equal(bits(self.kv), bits(expected)) == bool(tier)
        self.kv.copy_(expected)
        return tier


def save_with_release(scratch, models, **settings):
    """Has release 07e2d2f store the KV under each of these names."""
    source = unpack_release(scratch)
    inputs = Path(scratch, "inputs.pt")
    torch.save((gaussian(KV_SHAPE), DIGESTS, models, settings), inputs)
    command = [sys.executable, "-P", Path(__file__).with_name("released_engine.py"), source, inputs]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, check=True)
