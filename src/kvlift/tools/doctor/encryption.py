"""Checks the file of `encryption_key_file`."""

import stat
from collections.abc import Iterator
from pathlib import Path

from kvlift.config import Settings
from kvlift.tiers.encryption import ChunkCipher
from kvlift.tools.doctor.finding import TIER_OF_SHARED_STORE, Finding


def check(settings: Settings) -> Iterator[Finding]:
    if settings.store:
        yield TIER_OF_SHARED_STORE
        return
    key_file = settings.encryption_key_file
    if not key_file:
        yield Finding("note", "off", "to encrypt chunks below RAM, set encryption_key_file")
        return
    name = repr(str(key_file))
    cipher = ChunkCipher.from_file(key_file)
    yield Finding("ok", f"{name} holds the key with the id {cipher.key_id.hex()}")
    if key_file.stat().st_mode & stat.S_IROTH:
        yield Finding("warning", f"every user may read {name}", "give it the mode 0600")
    if any(key_file.resolve().is_relative_to(folder.resolve()) for folder in _chunk_folders(settings)):
        yield Finding("warning", f"{name} lies beside the chunks that it protects", "keep it on other storage")
    if not (settings.disk_path or settings.cluster_master or settings.object_url):
        yield Finding("note", "nothing is encrypted, since there is no tier below RAM")


def _chunk_folders(settings: Settings) -> list[Path]:
    folders = list(settings.disk_path or ())
    if settings.object_url and settings.object_url.startswith("file://"):
        folders.append(Path(settings.object_url.removeprefix("file://")))
    return folders
