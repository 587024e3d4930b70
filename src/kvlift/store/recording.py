"""A trace of the store's traffic, for `kvlift plan`: a line of JSON for each request, in Mooncake's format.

A chunk's id is a hash of its key under a secret that is never written, so a trace tells only which prefixes are equal.
"""

import logging
import os
import queue
import secrets
import stat
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

import msgspec

from kvlift.core.keys import SPACE_BYTES
from kvlift.errors import ConfigError
from kvlift.tiers.private import make_private

MAX_BACKLOG = 1024
CLOSE_SECONDS = 1.0

log = logging.getLogger("kvlift")


class Recording:
    """Appends to a file until that has `size` bytes. A thread writes, so a slow drive costs lines and no time."""

    def __init__(self, path: Path, size: int) -> None:
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        except OSError as error:
            raise ConfigError(f"trace_path: can't write {str(path)!r}: {error.strerror}; name another file") from None
        if not stat.S_ISREG(os.fstat(self._file).st_mode):
            os.close(self._file)
            raise ConfigError(f"trace_path: {str(path)!r} is not a regular file: name another")
        try:
            make_private("trace_path", path, self._file)
        except ConfigError:
            os.close(self._file)
            raise
        self._path, self._size = path, size
        self._secret, self._started = secrets.token_bytes(16), time.monotonic()
        self._lines: queue.Queue[bytes] = queue.Queue(MAX_BACKLOG)
        self._writer = threading.Thread(target=self._write, name="kvlift-trace", daemon=True)
        self._writer.start()

    def add(self, prefix: Sequence[bytes], kv_bytes: Callable[[bytes], int]) -> None:
        """`kv_bytes` is 0 for a chunk that isn't stored. All groups and shards of a chunk make one block."""
        if not self._writer.is_alive():
            return
        # An engine names a window only at the prefix's end, but it is stored all along.
        spaces, digests = {key[:SPACE_BYTES] for key in prefix}, dict.fromkeys(key[SPACE_BYTES:] for key in prefix)
        sizes = {digest: sum(kv_bytes(space + digest) for space in spaces) for digest in digests}
        # Models differ in their spaces, and not in their digests.
        salted = self._secret + prefix[0][:SPACE_BYTES]
        # 53 bits, which any reader of JSON keeps whole.
        ids = [int.from_bytes(blake2b(salted + digest, digest_size=7).digest()) >> 3 for digest in sizes]
        line: dict[str, object] = {"timestamp": round(1000 * (time.monotonic() - self._started)), "hash_ids": ids}
        if known := [*filter(None, sizes.values())]:
            line["block_bytes"] = sum(known) // len(known)
        with suppress(queue.Full):
            self._lines.put_nowait(msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        with suppress(queue.Full):
            self._lines.put(b"", timeout=CLOSE_SECONDS if self._writer.is_alive() else 0)
        self._writer.join(CLOSE_SECONDS)

    def _write(self) -> None:
        try:
            while line := self._lines.get():
                if (end := os.fstat(self._file).st_size) + len(line) > self._size:
                    raise OSError(0, "it has reached trace_size")
                if os.write(self._file, line) < len(line):
                    os.ftruncate(self._file, end)
                    raise OSError(0, "the drive is full")
        except OSError as error:
            log.warning("kvlift records no more in %r: %s", str(self._path), error.strerror)
        finally:
            os.close(self._file)
