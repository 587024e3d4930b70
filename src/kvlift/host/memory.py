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

_PAGE_BYTES = 4 * KIB


class _FreeMemory(NamedTuple):
    num_bytes: int
    cgroup_limit: int | None
    """The limit of the cgroup that leaves this much. None if it is what the host has."""


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps the figures of its memory controller."""

    mount: str
    limit_file: str
    usage_file: str
    reclaimable_counters: tuple[str, str]
    """The file LRU lists. The `cache` and `file` counters would include shared memory, which can't be dropped."""


_CGROUP_V1 = _CgroupFiles(
    mount="sys/fs/cgroup/memory",
    limit_file="memory.limit_in_bytes",
    usage_file="memory.usage_in_bytes",
    reclaimable_counters=("total_active_file", "total_inactive_file"),
)
_CGROUP_V2 = _CgroupFiles(
    mount="sys/fs/cgroup",
    limit_file="memory.max",
    usage_file="memory.current",
    reclaimable_counters=("active_file", "inactive_file"),
)


def available(root: Path = Path("/")) -> int:
    """Bytes that both the host and every cgroup above this process can still give. File cache counts as free."""
    return _least_free_memory(root).num_bytes


def arena_size(requested: int | None, claimed: int, root: Path = Path("/")) -> int:
    """Bytes for a new arena, in whole pages: `requested` if it fits, and for None a quarter of what is left.

    `claimed` is what other stores were given and have not touched, so the kernel still reports it as free.
    """
    free = _least_free_memory(root)
    bytes_left = max(free.num_bytes - claimed, 0)
    size = _automatic_size(bytes_left) if requested is None else requested
    for flag, max_size in _max_sizes_by_ulimit().items():
        if requested is None and _automatic_size(max_size):
            size = min(size, _automatic_size(max_size))
        elif size > max_size:
            raise ConfigError(
                f"host_size is {format_size(size)}, but `ulimit {flag}` leaves room for only {format_size(max_size)}: "
                "raise that limit or lower host_size"
            )
    if 0 < size <= bytes_left:
        return size // _PAGE_BYTES * _PAGE_BYTES

    shown_size = "automatic"
    if requested is not None:
        shown_size = format_size(requested)
    problem = f"host_size is {shown_size}, but only {format_size(bytes_left)} of memory is available"
    fix = "free some memory"
    if free.cgroup_limit is not None:
        problem += f" under the container's limit of {format_size(free.cgroup_limit)}"
        fix = "raise the limit"
    if claimed:
        problem += f", after {format_size(claimed)} set aside for other kvlift stores"
    if requested:
        fix += " or lower host_size"
    raise ConfigError(f"{problem}: {fix}")


def _automatic_size(free_bytes: int) -> int:
    """A quarter, in whole MiB."""
    return free_bytes // 4 // MIB * MIB


def _max_sizes_by_ulimit() -> dict[str, int]:
    """The largest arena under each limit that is set. An arena is a file in memory, which every client maps."""
    max_sizes = {}
    max_file_size, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if max_file_size != resource.RLIM_INFINITY:
        max_sizes["-f"] = max_file_size
    max_address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if max_address_space != resource.RLIM_INFINITY:
        mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
        max_sizes["-v"] = max(max_address_space - mapped_pages * _PAGE_BYTES, 0)
    return max_sizes


def _least_free_memory(root: Path) -> _FreeMemory:
    """What is free on the host or in one of this process's cgroups, whichever is least."""
    host_bytes = _read_counters(root / "proc/meminfo")["MemAvailable:"] * KIB
    least = _FreeMemory(host_bytes, cgroup_limit=None)
    for files, folder in _cgroups(root):
        free = _free_in_cgroup(files, folder)
        if free and free.num_bytes < least.num_bytes:
            least = free
    return least


def _free_in_cgroup(files: _CgroupFiles, folder: Path) -> _FreeMemory | None:
    """None if the cgroup has no limit."""
    limit_text = _read_text(folder / files.limit_file)
    if not limit_text.isdigit():  # The file is absent, or says "max".
        return None
    limit = int(limit_text)
    counters = _read_counters(folder / "memory.stat")
    # Version 1 also reports the limits of ancestors that a container can't see.
    limit = min(limit, counters.get("hierarchical_memory_limit", limit))
    usage = int(_read_text(folder / files.usage_file) or 0)
    reclaimable = sum(counters.get(name, 0) for name in files.reclaimable_counters)
    in_use = max(usage - reclaimable, 0)
    return _FreeMemory(max(limit - in_use, 0), limit)


def _cgroups(root: Path) -> Iterator[tuple[_CgroupFiles, Path]]:
    """The folders of this process's memory cgroup and of its visible ancestors."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            files = _CGROUP_V2
        elif "memory" in controllers.split(","):
            files = _CGROUP_V1
        else:
            continue
        mount = root / files.mount
        # A container may mount only its own subtree, while the path still starts at the host's root.
        parts = [part for part in path.split("/") if part not in ("", "..")]
        while parts and not mount.joinpath(*parts).is_dir():
            del parts[0]
        for depth in range(len(parts) + 1):
            yield files, mount.joinpath(*parts[:depth])


def _read_counters(path: Path) -> dict[str, int]:
    counters = {}
    for line in _read_text(path).splitlines():
        name, value, *_unit = line.split()
        counters[name] = int(value)
    return counters


def _read_text(path: Path) -> str:
    """Empty if the file is missing or hidden: sandboxes and root cgroups each lack some."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
