"""Keeping files that hold or describe KV to their owner, also those that were there before."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from kvlift.errors import ConfigError

GROUP_AND_OTHERS = 0o077
"""The bits of a file's mode that give rights to anybody but its owner."""


def refuse_another_owner(setting: str, path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise ConfigError(
            f"{setting}: {str(path)!r} belongs to user {status.st_uid}, who could read what is written there: "
            f"run as that user, chown it to {os.geteuid()}, or choose another path"
        )


def make_private(setting: str, path: Path, descriptor: int) -> None:
    """Refuse an open file of another user's, and take all others' rights to one of ours."""
    status = os.fstat(descriptor)
    refuse_another_owner(setting, path, status)
    if not status.st_mode & GROUP_AND_OTHERS:
        return
    with suppress(PermissionError):
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode) & 0o700)
    if os.fstat(descriptor).st_mode & GROUP_AND_OTHERS:
        raise ConfigError(
            f"{setting}: others can use {str(path)!r}, and its mode can't be changed: choose another drive"
        )
