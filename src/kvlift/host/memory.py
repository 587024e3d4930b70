"""How much RAM this process may still use, and how much of it the arena gets.

An arena's pages are charged when first touched, so one that is too large starts well and is killed much
later. Sizes are therefore checked up front, against the container as well as the host.
"""

import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvlift.errors import ConfigError
from kvlift.units import KIB, MIB, format_size

_PAGE = 4 * KIB


class _Room(NamedTuple):
    free: int
    limit: int | None  # of the cgroup that leaves this much; None for the host


class _Hierarchy(NamedTuple):
    mount: str
    limit: str
    usage: str
    # The file LRU lists. The `cache` and `file` counters would include shared memory, which can't be dropped.
    reclaimable: tuple[str, str]


_V1 = _Hierarchy(
    mount="sys/fs/cgroup/memory",
    limit="memory.limit_in_bytes",
    usage="memory.usage_in_bytes",
    reclaimable=("total_active_file", "total_inactive_file"),
)
_V2 = _Hierarchy(
    mount="sys/fs/cgroup",
    limit="memory.max",
    usage="memory.current",
    reclaimable=("active_file", "inactive_file"),
)


def available(root: Path = Path("/")) -> int:
    """Bytes that both the host and every cgroup above this process can still give. File cache is free."""
    return _tightest(root).free


def arena_size(requested: int | None, claimed: int, root: Path = Path("/")) -> int:
    """Bytes for a new arena, in whole pages: `requested` if it fits, and for None a quarter of what is left.

    `claimed` is what other stores were given and have not touched, so the kernel still reports it as free.
    """
    room = _tightest(root)
    left = max(room.free - claimed, 0)
    size = left // 4 // MIB * MIB if requested is None else requested
    for flag, most in _ulimit_rooms().items():
        if requested is None and most >= 4 * MIB:
            size = min(size, most // 4 // MIB * MIB)
        elif size > most:
            raise ConfigError(
                f"host_size is {format_size(size)}, but `ulimit {flag}` leaves room for only {format_size(most)}: "
                "raise that limit or lower host_size"
            )
    if 0 < size <= left:
        return size // _PAGE * _PAGE

    asked = "automatic" if requested is None else format_size(requested)
    problem = f"host_size is {asked}, but only {format_size(left)} of memory is available"
    if room.limit is not None:
        problem += f" under the container's limit of {format_size(room.limit)}"
    if claimed:
        problem += f", after {format_size(claimed)} set aside for other kvlift stores"
    fix = "free some memory" if room.limit is None else "raise the limit"
    raise ConfigError(f"{problem}: {fix}" + (" or lower host_size" if requested else ""))


def _ulimit_rooms() -> dict[str, int]:
    """The largest arena under each limit that is set. An arena is a file in memory, which every client maps."""
    rooms = {}
    if (file_size := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        rooms["-f"] = file_size
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * _PAGE
        rooms["-v"] = max(address_space - mapped, 0)
    return rooms


def _tightest(root: Path) -> _Room:
    host = _Room(_counters(root / "proc/meminfo")["MemAvailable:"] * KIB, None)
    return min([host, *_cgroup_rooms(root)], key=lambda room: room.free)


def _cgroup_rooms(root: Path) -> Iterator[_Room]:
    for hierarchy, folder in _cgroups(root):
        if not (text := _read(folder / hierarchy.limit)).isdigit():  # absent, or "max"
            continue
        stat = _counters(folder / "memory.stat")
        # v1 also reports the limits of ancestors that a container can't see.
        limit = min(int(text), stat.get("hierarchical_memory_limit", int(text)))
        usage = int(_read(folder / hierarchy.usage) or 0)
        held = max(usage - sum(stat.get(name, 0) for name in hierarchy.reclaimable), 0)
        yield _Room(max(limit - held, 0), limit)


def _cgroups(root: Path) -> Iterator[tuple[_Hierarchy, Path]]:
    """The folders of this process's memory cgroup and of its visible ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        hierarchy = _V1 if controllers else _V2
        mount = root / hierarchy.mount
        # A container may mount only its own subtree, while the path still starts at the host's root.
        parts = [part for part in path.split("/") if part not in ("", "..")]
        while parts and not mount.joinpath(*parts).is_dir():
            del parts[0]
        for depth in range(len(parts) + 1):
            yield hierarchy, mount.joinpath(*parts[:depth])


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _read(path: Path) -> str:
    """Empty if the file is missing or hidden: sandboxes and root cgroups each lack some."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
