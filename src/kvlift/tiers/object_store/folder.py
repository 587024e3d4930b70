"""A shared folder as a bucket.

It uses the system's calls and not obstore's, which can't set modes, and which hide the files of a writer that was
killed. Those hold KV, so they must be listed to be erased.
"""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from kvlift.errors import ConfigError
from kvlift.tiers.disk.page_io import is_drive_full
from kvlift.tiers.object_store.bucket import ROOT, BucketRefused, ObjectInfo, front_of
from kvlift.tiers.private import make_private
from kvlift.tiers.tier import ChunkMissing, TierFull, Views


class FolderBucket:
    """A `Bucket`, whose docstrings say what the methods do."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._root = folder / ROOT

    def check_access(self) -> None:
        try:
            # Without its parents, which are more likely a file system that isn't mounted.
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._root.mkdir(mode=0o700, exist_ok=True)
            root_fd = os.open(self._root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except (FileNotFoundError, FileExistsError, NotADirectoryError, PermissionError) as error:
            raise BucketRefused(
                f"{error.strerror}: mount or make the folder, and run all its hosts as the user who owns it"
            ) from None
        try:
            make_private("object_url", self._root, root_fd)
        except ConfigError as error:
            raise BucketRefused(str(error).removeprefix("object_url: ")) from None
        finally:
            os.close(root_fd)

    def keeps_versions(self) -> bool:
        return False

    def automatic_quota(self, used_bytes: int) -> int:
        return (shutil.disk_usage(self._root).free + used_bytes) // 2

    def head(self, name: str) -> ObjectInfo | None:
        try:
            status = (self._root / name).lstat()
        except FileNotFoundError:
            return None
        return ObjectInfo(name, status.st_size, status.st_mtime)

    def read_into(self, name: str, views: Views) -> ObjectInfo | None:
        with suppress(FileNotFoundError), open(self._root / name, "rb", opener=_open_private) as file:
            status = os.fstat(file.fileno())
            if status.st_size <= sum(map(len, views)):
                for view in front_of(views, status.st_size):
                    file.readinto(view)
            return ObjectInfo(name, status.st_size, status.st_mtime)
        return None

    def write(self, name: str, views: Views) -> None:
        draft = self._write_draft(name, views)
        try:
            draft.replace(self._root / name)
        except FileNotFoundError:
            # Another host's clear has taken the draft.
            raise ChunkMissing from None

    def create(self, name: str, content: bytes) -> None:
        draft = self._write_draft(name, [memoryview(content)])
        try:
            os.link(draft, self._root / name)
        except FileExistsError:
            pass
        except OSError:
            # The file system has no links. Hosts that race then agree at their next check.
            draft.replace(self._root / name)
        draft.unlink(missing_ok=True)

    def list(self, folder: str) -> Iterator[ObjectInfo]:
        with suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                name = f"{folder}/{entry.name}"
                if entry.is_dir(follow_symlinks=False):
                    yield from self.list(name)
                    continue
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    yield ObjectInfo(name, status.st_size, status.st_mtime)

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)

    def _write_draft(self, name: str, views: Views) -> Path:
        """A chunk is checked when it is read, so the draft is not synced."""
        draft = self._root / f"{name}.draft-{secrets.token_hex(8)}"
        try:
            if not draft.parent.exists():
                for parent in reversed(Path(name).parents):
                    (self._root / parent).mkdir(mode=0o700, exist_ok=True)
            with open(draft, "xb", opener=_open_private) as file:
                file.writelines(views)
        except OSError as error:
            draft.unlink(missing_ok=True)
            if is_drive_full(error):
                raise TierFull from None
            raise
        return draft


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
