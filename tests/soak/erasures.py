"""KV that is a known mark over and over, saved before each erasure and searched for after it."""

import os
import subprocess
import sys
import threading
from contextlib import closing, suppress

import kvlift
from kvlift.client import BlockingClient, StoreDown
from tests.support.kv import MARK, marked_pool

MODEL = "secret"


class Erasures:
    def __init__(self):
        self.checked, self.leaks = 0, []
        self._pool, self._counting = marked_pool(), threading.Lock()

    def plant(self, store):
        """Returns whether the mark can now be found."""
        with suppress(kvlift.ConfigError), self._pool.cache(MODEL, store=store.path) as cache:
            cache.save(range(256), range(16), os.urandom(8).hex()).result()
        return bool(places_with_the_mark(store))

    def check(self, store, after):
        """Returns whether it could tell."""
        if (places := places_with_the_mark(store)) is None:
            return False
        with self._counting:
            self.checked += 1
            self.leaks += [f"{place} after {after}" for place in places]
        return True


def clear(store, model):
    """Returns whether `kvlift clear` says that the store's own tiers are empty. The cluster may well be down."""
    command = [
        sys.executable,
        "-m",
        "kvlift.cli",
        "clear",
        f"--store={store.path}",
        *[f"--model={model}"] * bool(model),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    return not done.returncode or "maybe not the cluster" in done.stderr


def places_with_the_mark(store):
    """Of the arena, as a new client maps it, and the folder's files. None if either can't be read just now."""
    with suppress(StoreDown, FileNotFoundError), closing(BlockingClient.connect(store.path)) as newcomer:
        contents = {"the arena": bytes(newcomer.map_arena())} | {
            own.name: own.read_bytes() for own in store.disk.iterdir()
        }
        return [place for place, content in contents.items() if MARK in content]
    return None
