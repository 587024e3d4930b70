"""Checks each folder of `disk_path`. What a store keeps there is not touched: the trials run in a scratch folder."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvlift.config import MIN_DISK_SIZE, Settings
from kvlift.tiers.disk.files import DATA_FILE, INDEX_FILE, FolderFiles
from kvlift.tools.doctor import round_trip
from kvlift.tools.doctor.finding import TIER_OF_SHARED_STORE, Finding
from kvlift.units import format_size

_DRIVE_ADVICE = "choose a folder on a local NVMe drive"
_FILE_SYSTEM_WARNINGS = {
    ("tmpfs", "ramfs"): "which is RAM, and beside host_size",
    ("overlay",): "which is lost with its container",
    ("nfs", "nfs4", "cifs", "ceph", "lustre", "9p"): "and network file systems are untested",
}
_STAT_BLOCK_BYTES = 512


def check(settings: Settings, root: Path = Path("/")) -> Iterator[Finding]:
    if settings.store:
        yield TIER_OF_SHARED_STORE
        return
    if not settings.disk_path:
        yield Finding("note", "off", "set disk_path to keep more KV than RAM holds, and to keep it over a restart")
        return
    folder_quota = (settings.disk_size or 0) // len(settings.disk_path)
    for folder in settings.disk_path:
        try:
            yield from _check_folder(folder, folder_quota or MIN_DISK_SIZE, settings.encryption_key_file, root)
        except OSError as error:
            advice = "choose a folder that this user can write, or give it to them, on a drive with room"
            yield Finding("failure", f"{str(folder)!r} can't be used: {error.strerror or error}", advice)


def _check_folder(folder: Path, needed_bytes: int, key_file: Path | None, root: Path) -> Iterator[Finding]:
    name = repr(str(folder))
    # A store would make the folder, but this check must not. So it tries the nearest one that exists.
    existing_folder = next(filter(os.path.lexists, (folder, *folder.parents)))
    stored_bytes = 0
    with suppress(FileNotFoundError), (folder / INDEX_FILE).open("r+b") as index:
        try:
            fcntl.flock(index, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "unless that is the one in question, name its socket as `store`, or choose another folder"
            yield Finding("warning", f"{name} is in use by a running store, and only one can have it", advice)
        stored_bytes = _STAT_BLOCK_BYTES * (folder / DATA_FILE).stat().st_blocks
    usable_bytes = shutil.disk_usage(existing_folder).free + stored_bytes
    file_system = file_system_type(existing_folder, root)

    with tempfile.TemporaryDirectory(prefix="kvlift-doctor-", dir=existing_folder) as scratch:
        fact = f"{name} is on {file_system}, with {format_size(usable_bytes)} of room"
        if _has_direct_io(Path(scratch)):
            yield Finding("ok", f"{fact} and direct I/O")
        else:
            yield Finding("warning", f"{fact} but no direct I/O, so its KV also fills the page cache", _DRIVE_ADVICE)
        for file_systems, warning in _FILE_SYSTEM_WARNINGS.items():
            if file_system in file_systems:
                yield Finding("warning", f"{name} is on {file_system}, {warning}", _DRIVE_ADVICE)
        if needed_bytes > usable_bytes:
            fact = f"{name} would fill its drive before it has {format_size(needed_bytes)}"
            yield Finding("warning", fact, "lower disk_size, or free some room")
        yield from round_trip.check_tier(
            "disk", _DRIVE_ADVICE, disk_path=[scratch], disk_size=MIN_DISK_SIZE, encryption_key_file=key_file
        )


def _has_direct_io(folder: Path) -> bool:
    """Open a disk tier's files in the folder as a store would, and see whether they got O_DIRECT."""
    files = FolderFiles(folder)
    return bool(fcntl.fcntl(files._data, fcntl.F_GETFL) & os.O_DIRECT)


def file_system_type(folder: Path, root: Path) -> str:
    device = folder.stat().st_dev
    device_number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError):
        # A mount's third field is its device, and its type is the first field after a lone dash.
        for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == device_number:
                return line.partition(" - ")[2].split()[0]
    return "an unknown file system"
