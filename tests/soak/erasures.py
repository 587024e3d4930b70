"""KV that is a known mark over and over, saved before each erasure and searched for after it."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from typing import NamedTuple

import torch

from kvlift.client import BlockingClient, StoreDown
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.places import PAGE
from kvlift.tiers.checksum import KEY_FIELD
from kvlift.tiers.tier import ChunkDamaged
from tests.support.kv import MARK, Pool, keys_of

MODEL = "secret"
TOKENS = range(64)
"""One chunk."""
RETAIN_SECONDS = 30
WRITE_SECONDS = 5
"""How long a new chunk is given to reach the bucket."""
RETRY_SECONDS = 90
"""How long a store may go on trying to erase, while other faults get in its way."""


class Secret(NamedTuple):
    salt: str
    key: bytes
    mark: bytes
    """A front that many secrets share, and then bytes of its own."""

    def is_in(self, content, cipher):
        return self.mark in content or (cipher is not None and self._has_encrypted_header(content, cipher))

    def _has_encrypted_header(self, content, cipher):
        """Whoever has the store's key must not find it either."""
        for start in range(0, len(content) - KEY_FIELD.stop, PAGE):
            header = bytearray(content[start : start + KEY_FIELD.stop])
            # The tag is of the whole chunk, so it never matches.
            with suppress(ChunkDamaged):
                cipher.decrypt([memoryview(header)], self.key)
            if header.startswith(b"KVLC\x01"):
                return True
        return False


class SecretKeeper:
    """A store's client that saves secrets."""

    def __init__(self, store_path):
        self.cache = Pool(blocks=4).cache(MODEL, store=store_path)
        (key,) = keys_of(self.cache, TOKENS)
        self.space = key[:SPACE_BYTES].hex()
        """As it is in the names of the secrets' objects."""

    def plant(self, retains=False, front=MARK):
        """Save a chunk of a new tenant. None if that has failed."""
        mark = front + os.urandom(len(front))
        pool = Pool(blocks=4)
        pool.tensor.view(torch.uint8).view(-1, len(mark))[:] = torch.tensor([*mark], dtype=torch.uint8)
        salt = f"tenant-{os.urandom(8).hex()}"
        if not self.cache.save(TOKENS, range(4), salt, kv=pool.kv).result().tokens:
            return None
        if retains and not self.cache.retain(TOKENS, RETAIN_SECONDS, salt):
            return None
        (key,) = keys_of(self.cache, TOKENS, salt)
        return Secret(salt, key, mark)


class Erasures:
    def __init__(self):
        self.checked = 0
        self.leaks = []
        self.bystanders = 0
        self.losses = []
        self._counting = threading.Lock()

    def check(self, store, secret, after, seconds=0, bucket_seconds=0):
        """The secret must be gone from the host, and from the bucket, each within so long. False if it can't tell."""
        process = store.process
        on_host = _once_empty(lambda: store.process is process and places_on_host(store, secret), seconds)
        in_bucket = _once_empty(lambda: store.process is process and objects_with(store, secret), bucket_seconds)
        if on_host is None or store.process is not process:
            return False
        with self._counting:
            self.checked += 1
            self.leaks += [f"{place} after {after}" for place in on_host + in_bucket]
        return True


def clear(store, *flags):
    """Return what `kvlift clear` says that it has emptied: "all", the "host" alone, or None."""
    command = [sys.executable, "-m", "kvlift.cli", "clear", f"--store={store.path}", "--yes", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    if not done.returncode:
        return "all"
    return "host" if "cleared this host" in done.stderr else None


def places_on_host(store, secret):
    """Of the arena, as a new client maps it, and the folder's files. None if either can't be read just now."""
    with suppress(StoreDown, FileNotFoundError), closing(BlockingClient.connect(store.path)) as newcomer:
        places = ["the arena"] if secret.mark in bytes(newcomer.map_arena()) else []
        return places + [file.name for file in store.disk.iterdir() if secret.is_in(file.read_bytes(), store.cipher)]
    return None


def objects_with(store, secret):
    """The names of the objects that hold the secret."""
    names = []
    for name in store.object_names():
        with suppress(FileNotFoundError):
            if store.secrets.space in name and secret.is_in(store.read_object(name), store.cipher):
                names.append(name)
    return names


def wait_for_object(store, secret):
    """Return whether the secret reaches the bucket."""
    return not _once_empty(lambda: not objects_with(store, secret), WRITE_SECONDS)


def places_that_lost(store, bystander, may_be_evicted):
    """Where a retained chunk that had reached the bucket is missing. None if it can't tell."""
    on_host = places_on_host(store, bystander)
    if on_host is None:
        return None
    places = [] if on_host else ["the host"]
    if not objects_with(store, bystander) and not may_be_evicted():
        places.append("the bucket")
    return places


def _once_empty(search, seconds):
    """The search's result, as soon as it finds nothing or the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        is_last = time.monotonic() >= deadline
        found = search()
        if not found or is_last:
            return found
        time.sleep(0.5)
