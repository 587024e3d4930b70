"""What the tests do with a host's cache."""

import json
import subprocess
import sys
from contextlib import suppress

import psutil

from tests.support.kv import store_process

TOKENS, BLOCKS = range(1024), range(64)
CHUNKS, CHUNK_BYTES = 16, 260 << 10


def mooncake_children(cache):
    """The one that transfers comes first."""
    return sorted(store_process(cache).children(), key=_num_arguments, reverse=True)


def _num_arguments(process):
    """A client that can't join exits at once."""
    with suppress(psutil.NoSuchProcess):
        return len(process.cmdline())
    return 0


def publish(cache, salt=None):
    assert cache.save(TOKENS, BLOCKS, salt).result().tokens == len(TOKENS)
    cache.flush()


def kvlift(*arguments):
    done = subprocess.run([sys.executable, "-m", "kvlift.cli", *arguments], capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout
