import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvlift.errors import ConfigError
from kvlift.host.memory import arena_size, available
from kvlift.units import GIB, MIB


class Machine:
    """The /proc and /sys files of a 512 GiB host, with 500 GiB available, under `root`."""

    def __init__(self, root, version):
        self.root = root
        self.version = version
        self.mount = "sys/fs/cgroup/memory" if version == 1 else "sys/fs/cgroup"
        self.host(500 * GIB)
        self.join("/")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def host(self, free):
        self.write("proc/meminfo", f"MemTotal: 536870912 kB\nMemAvailable:  {free >> 10} kB\nHugePages_Free: 0")

    def join(self, path):
        v1 = f"5:cpu,cpuacct:/other\n4:memory:{path}\n0::/"
        self.write("proc/self/cgroup", v1 if self.version == 1 else f"0::{path}")

    def cgroup(self, path, limit, anon=0, cache=0, shmem=0):
        folder, usage, half = f"{self.mount}/{path}", anon + cache + shmem, cache // 2
        if self.version == 1:
            self.write(f"{folder}/memory.limit_in_bytes", limit or 2**63 - 4096)
            self.write(f"{folder}/memory.usage_in_bytes", usage)
            stat = f"total_cache {cache + shmem}\ntotal_active_file {half}\ntotal_inactive_file {half}"
        else:
            self.write(f"{folder}/memory.max", limit or "max")
            self.write(f"{folder}/memory.current", usage)
            stat = f"file {cache + shmem}\nactive_file {half}\ninactive_file {half}"
        self.write(f"{folder}/memory.stat", stat)


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def machine(request, tmp_path):
    return Machine(tmp_path, request.param)


def test_a_request_over_the_container_limit_is_refused_with_both_numbers(machine):
    """Case 31."""
    machine.cgroup("/", 8 * GIB, anon=GIB)
    with pytest.raises(ConfigError, match=r"host_size is 16\.00 GiB.* 7\.00 GiB.* limit of 8\.00 GiB"):
        arena_size(16 * GIB, 0, machine.root)


@pytest.mark.parametrize("limit", [None, 64 * GIB])
def test_a_full_host_binds_and_the_container_is_not_blamed(machine, limit):
    machine.host(2 * GIB)
    machine.cgroup("/", limit)
    with pytest.raises(ConfigError, match=r"4\.00 GiB, but only 2\.00 GiB of memory is available: free"):
        arena_size(4 * GIB, 0, machine.root)


def test_file_cache_is_free_and_shared_memory_is_not(machine):
    machine.cgroup("/", 8 * GIB, anon=GIB, cache=5 * GIB, shmem=2 * GIB)
    assert available(machine.root) == 5 * GIB


def test_an_ancestor_filled_by_siblings_binds(machine):
    machine.join("/pods/pod/engine")
    machine.cgroup("/pods", 32 * GIB, anon=29 * GIB)
    machine.cgroup("/pods/pod", None)
    machine.cgroup("/pods/pod/engine", 8 * GIB, anon=GIB)
    machine.cgroup("/pods/other", GIB)
    assert available(machine.root) == 3 * GIB


@pytest.mark.parametrize(
    ("listed", "mounted"),
    [("/", "/"), ("/docker/abc", "/"), ("/docker/abc/engine", "/engine"), ("/../..", "/"), ("/a:b", "/a:b")],
)
def test_the_limit_is_found_however_the_container_mounts_its_cgroup(machine, listed, mounted):
    machine.join(listed)
    machine.cgroup(mounted, 8 * GIB)
    assert available(machine.root) == 8 * GIB


def test_v1_honours_the_limit_of_an_ancestor_that_is_not_mounted(tmp_path):
    machine = Machine(tmp_path, 1)
    machine.cgroup("/", None, anon=GIB)
    machine.write(f"{machine.mount}/memory.stat", f"hierarchical_memory_limit {8 * GIB}")
    assert available(tmp_path) == 7 * GIB


def test_a_sandbox_that_hides_files_gives_what_can_be_known(machine):
    machine.cgroup("/", 8 * GIB, anon=GIB)
    (machine.root / machine.mount / "memory.stat").unlink()
    assert available(machine.root) == 7 * GIB
    (machine.root / "proc/self/cgroup").unlink()
    assert available(machine.root) == 500 * GIB


def test_automatic_sizes_of_many_stores_fit_together(machine):
    machine.cgroup("/", 8 * GIB)
    sizes = []
    for _ in range(8):
        sizes.append(arena_size(None, sum(sizes), machine.root))
    assert sizes[:2] == [2 * GIB, 1536 * MIB]
    assert sum(sizes) < 8 * GIB


def test_memory_given_to_other_stores_is_not_given_twice(machine):
    machine.cgroup("/", 8 * GIB)
    assert arena_size(2 * GIB, 6 * GIB, machine.root) == 2 * GIB
    with pytest.raises(ConfigError, match=r"only 2\.00 GiB.* 6\.00 GiB set aside for other kvlift stores"):
        arena_size(3 * GIB, 6 * GIB, machine.root)


def test_an_automatic_size_in_a_full_container_is_refused(machine):
    machine.cgroup("/", 8 * GIB, anon=9 * GIB)
    with pytest.raises(ConfigError, match="host_size is automatic, but only 0 B"):
        arena_size(None, 0, machine.root)


def test_an_arena_is_whole_pages_that_fit(machine):
    amounts = st.integers(MIB, 16 * GIB)

    @given(limit=amounts, anon=amounts, claimed=amounts, requested=st.none() | amounts)
    def check(limit, anon, claimed, requested):
        machine.cgroup("/", 8 * GIB + limit, anon=anon)
        left = 8 * GIB + limit - anon - claimed
        if left < (requested or 4 * MIB):
            with pytest.raises(ConfigError):
                arena_size(requested, claimed, machine.root)
        else:
            size = arena_size(requested, claimed, machine.root)
            assert size % 4096 == 0
            assert 0 <= (requested or left // 4) - size < (4096 if requested else MIB)

    check()


def test_this_machine_can_be_read():
    assert available() > 0
