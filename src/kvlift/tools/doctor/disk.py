"""Each folder of `disk_path`. What a store keeps there is not touched: the trials run in a scratch folder."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvlift.config import LEAST_DISK, Settings
from kvlift.tiers.disk.files import DATA, INDEX, Files
from kvlift.tools.doctor import trip
from kvlift.tools.doctor.finding import Finding
from kvlift.units import format_size

_DRIVE = "choose a folder on a local NVMe drive"
_DOUBTFUL = {
    ("tmpfs", "ramfs"): "which is RAM, and beside host_size",
    ("overlay",): "which is lost with its container",
    ("nfs", "nfs4", "cifs", "ceph", "lustre", "9p"): "and network file systems are untested",
}


def check(settings: Settings, root: Path = Path("/")) -> Iterator[Finding]:
    if settings.store:
        yield Finding("note", "it is the store's: run this with that store's settings, and without `store`")
    elif not settings.disk_path:
        yield Finding("note", "off", "set disk_path to keep more KV than RAM holds, and to keep it over a restart")
    else:
        for folder in settings.disk_path:
            try:
                yield from _examine(folder, settings.disk_size and settings.disk_size // len(settings.disk_path), root)
            except OSError as error:
                advice = "choose a folder that this user can write, or give it to them, on a drive with room"
                yield Finding("failure", f"{str(folder)!r} can't be used: {error.strerror or error}", advice)


def _examine(folder: Path, quota: int | None, root: Path) -> Iterator[Finding]:
    name, taken = repr(str(folder)), 0
    # A store would make the folder. Looking doesn't.
    nearest = next(own for own in (folder, *folder.parents) if os.path.lexists(own))
    with suppress(FileNotFoundError), (folder / INDEX).open("r+b") as index:
        try:
            fcntl.flock(index, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            advice = "unless that is the one in question, name its socket as `store`, or choose another folder"
            yield Finding("warning", f"{name} is in use by a running store, and only one can have it", advice)
        taken = 512 * (folder / DATA).stat().st_blocks
    room, kind = shutil.disk_usage(nearest).free + taken, _file_system(nearest, root)
    with tempfile.TemporaryDirectory(prefix="kvlift-doctor-", dir=nearest) as scratch:
        direct = _is_direct(Files(Path(scratch)))
        fact = f"{name} is on {kind}, with {format_size(room)} of room"
        if direct:
            yield Finding("ok", f"{fact} and direct I/O")
        else:
            yield Finding("warning", f"{fact} but no direct I/O, so its KV also fills the page cache", _DRIVE)
        for kinds, doubt in _DOUBTFUL.items():
            if kind in kinds:
                yield Finding("warning", f"{name} is on {kind}, {doubt}", _DRIVE)
        if (quota or LEAST_DISK) > room:
            fact = f"{name} would fill its drive before it has {format_size(quota or LEAST_DISK)}"
            yield Finding("warning", fact, "lower disk_size, or free some room")
        yield from trip.through("disk", _DRIVE, disk_path=[scratch], disk_size=LEAST_DISK)


def _is_direct(files: Files) -> bool:
    return bool(fcntl.fcntl(files._data, fcntl.F_GETFL) & os.O_DIRECT)


def _file_system(folder: Path, root: Path) -> str:
    device = folder.stat().st_dev
    with suppress(OSError):
        for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0]
    return "an unknown file system"
