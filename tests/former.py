"""An engine at the level of `Share` and `Rank`, which runs on release 07e2d2f's code as well as on today's."""

import json
import os
import subprocess
import sys
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import torch

import kvlift
from kvlift.cache.shares import Share, crew_for
from kvlift.config import load_settings
from kvlift.store.protocol import FLAGS, Probe
from tests.released import unpack_release
from tests.simulated import lane
from tests.support import bits, gaussian

CHUNKS = 4
DIGESTS = [sha256(b"%d" % number).digest()[:16] for number in range(CHUNKS)]
TIERS = {0: None} | {flag: tier for tier, flag in FLAGS.items()}


class Engine:
    """Every engine has the same KV, so only the names decide what hits."""

    def __init__(self, model, former=None, shown="shown", host=0, **settings):
        self.kv = gaussian((2, 2 * CHUNKS, 2, 32, 64))
        group = kvlift.Group(self.kv, "block head token dim", block_size=32)
        self.share = Share(0, lane(64, 32), group, model, "", True, *[former] * bool(former))
        self.run = self.share.run_at(DIGESTS, torch.arange(2 * CHUNKS).numpy())
        settings = load_settings({"host_size": "4MB", **settings})
        self.crew = crew_for([self.share], settings, f"{model} on {host}", shown, None, 1)
        self.close, self.store = self.crew.close, self.crew.link.path

    def ask(self, request, answer):
        with self.crew.link.use() as attached:
            return attached.store.ask(request, answer)

    def save(self):
        assert self.crew.saver.save_runs([self.run], None)
        self.crew.link.flush()

    def restored_from(self):
        """The one tier that a lookup finds all chunks in, and that they come back from bit for bit. Or None."""
        (tier,) = {TIERS[flag] for flag in self.ask(Probe(self.run.keys), bytes)}
        expected = self.kv.clone()
        self.kv.zero_()
        loaded = self.crew.loader.start_runs([self.run], 1, None, streamed=True).result()
        assert bool(loaded.tokens) == bool(tier) == torch.equal(bits(self.kv), bits(expected))
        self.kv.copy_(expected)
        return tier


def save_with_release(scratch, models, **settings):
    """Has release 07e2d2f store the KV under each of these names."""
    source, root = unpack_release(scratch), Path(__file__).parents[1]
    command = [sys.executable, "-m", "tests.former", str(source), json.dumps([models, settings], default=str)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(source)}, cwd=root, check=True)


if __name__ == "__main__":
    assert kvlift.__file__.startswith(sys.argv[1])
    models, settings = json.loads(sys.argv[2])
    engines = [Engine(models[0], shown=models[0], **settings)]
    engines += [Engine(model, shown=model, store=engines[0].store) for model in models[1:]]
    for engine in reversed(engines):
        with closing(engine):
            engine.save()
