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

MAX_QUEUED_LINES = 1024
CLOSE_SECONDS = 1.0
_END_OF_TRACE = b""

log = logging.getLogger("kvlift")


class TraceRecorder:
    """Appends to a file until that has `max_bytes`. A thread writes, so a slow drive costs lines and no time."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._file = _open_for_appending(path)
        self._path = path
        self._max_bytes = max_bytes
        self._secret = secrets.token_bytes(16)
        self._started_at = time.monotonic()
        self._lines: queue.Queue[bytes] = queue.Queue(MAX_QUEUED_LINES)
        self._writer = threading.Thread(target=self._write_lines, name="kvlift-trace", daemon=True)
        self._writer.start()

    def add(self, prefix: Sequence[bytes], kv_bytes_of: Callable[[bytes], int]) -> None:
        """`kv_bytes_of` is 0 for a chunk that isn't stored. All groups and shards of a chunk make one block."""
        if not self._writer.is_alive():
            return
        spaces = {key[:SPACE_BYTES] for key in prefix}
        digests = dict.fromkeys(key[SPACE_BYTES:] for key in prefix)
        # An engine names a window only at the prefix's end, but it is stored all along.
        block_sizes = [sum(kv_bytes_of(space + digest) for space in spaces) for digest in digests]
        # Models differ in their spaces, and not in their digests.
        salt = self._secret + prefix[0][:SPACE_BYTES]
        # 53 bits, which any reader of JSON keeps whole.
        block_ids = [int.from_bytes(blake2b(salt + digest, digest_size=7).digest()) >> 3 for digest in digests]
        milliseconds = round(1000 * (time.monotonic() - self._started_at))
        line: dict[str, object] = {"timestamp": milliseconds, "hash_ids": block_ids}
        known_sizes = [size for size in block_sizes if size]
        if known_sizes:
            line["block_bytes"] = sum(known_sizes) // len(known_sizes)
        with suppress(queue.Full):
            self._lines.put_nowait(msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        if self._writer.is_alive():
            with suppress(queue.Full):
                self._lines.put(_END_OF_TRACE, timeout=CLOSE_SECONDS)
        self._writer.join(CLOSE_SECONDS)

    def _write_lines(self) -> None:
        try:
            for line in iter(self._lines.get, _END_OF_TRACE):
                file_size = os.fstat(self._file).st_size
                if file_size + len(line) > self._max_bytes:
                    raise OSError(0, "it has reached trace_size")
                if os.write(self._file, line) < len(line):
                    os.ftruncate(self._file, file_size)
                    raise OSError(0, "the drive is full")
        except OSError as error:
            log.warning("kvlift records no more in %r: %s", str(self._path), error.strerror)
        finally:
            os.close(self._file)


def _open_for_appending(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
    except OSError as error:
        raise ConfigError(f"trace_path: can't write {str(path)!r}: {error.strerror}; name another file") from None
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ConfigError(f"trace_path: {str(path)!r} is not a regular file: name another")
        make_private("trace_path", path, descriptor)
    except ConfigError:
        os.close(descriptor)
        raise
    return descriptor
