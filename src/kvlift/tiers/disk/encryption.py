"""What encryption needs on a disk: buffers for the ciphertext, and words for a folder that has another key."""

import mmap
import threading
from pathlib import Path

from kvlift.tiers.encryption import NO_KEY_ID, ChunkCipher
from kvlift.tiers.tier import Views
from kvlift.units import MIB

MAX_KEPT_BYTES = 32 * MIB
"""Each writing thread keeps a buffer of up to this size, since new pages are slow to fault in."""

_thread_state = threading.local()


def encrypted_copy(cipher: ChunkCipher, views: Views) -> memoryview:
    """It is aligned for direct I/O, and valid until this thread's next call."""
    size = sum(map(len, views))
    buffer: memoryview | None = getattr(_thread_state, "buffer", None)
    if buffer is None or len(buffer) < size:
        buffer = memoryview(mmap.mmap(-1, size))
        if size <= MAX_KEPT_BYTES:
            _thread_state.buffer = buffer
    cipher.encrypt(views, buffer[:size])
    return buffer[:size]


def describe_other_key(folder: Path, folder_key_id: bytes | None, our_key_id: bytes) -> str:
    if folder_key_id == NO_KEY_ID:
        content = "chunks that are not encrypted"
        fix = "unset the key"
    elif our_key_id == NO_KEY_ID:
        content = "encrypted chunks"
        fix = "name their key"
    else:
        content = "chunks of another key"
        fix = "name that key"
    return (
        f"encryption_key_file: the folder {str(folder)!r} holds {content}, so it is neither read nor written: "
        f"{fix}, or erase them with `kvlift clear`"
    )
