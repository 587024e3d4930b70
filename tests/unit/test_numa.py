import ctypes
import mmap
import os
from pathlib import Path

import pytest

from kvlift.host import numa
from kvlift.units import GIB
from tests.support.topology import fake_host


def test_nodes_are_those_with_cpus_and_memory_that_the_process_may_use(tmp_path):
    memory = [64 * GIB, 0, 32 * GIB, 96 * GIB, 64 * GIB, 16 * GIB]
    root = fake_host(tmp_path, memory, cpuless=[3], allowed="0-3,5")
    assert numa.nodes(root) == [(0, 64 * GIB), (2, 32 * GIB), (5, 16 * GIB)]


def test_a_kernel_without_numa_has_no_nodes_gpus_or_policy(tmp_path):
    assert (numa.nodes(tmp_path), numa.gpus(tmp_path), numa.policy(tmp_path)) == ([], {}, None)


def test_gpus_are_found_with_their_nodes(tmp_path):
    root = fake_host(tmp_path, gpus=[0, 1, -1, 1])
    (root / "sys/bus/pci/devices/0000:a3:00.0/class").write_text("0x068000\n")  # an NVSwitch
    assert numa.gpus(root) == {"0000:a0:00.0": 0, "0000:a1:00.0": 1, "0000:a2:00.0": None}
    assert numa.node_of("0000:A1:00.0", root) == 1  # as CUDA spells it


@pytest.mark.parametrize(("named", "found"), [("default", None), ("bind:1", "bind:1")])
def test_the_policy_of_numactl_is_seen(tmp_path, named, found):
    assert numa.policy(fake_host(tmp_path, policy=named)) == found


def test_a_preference_reaches_other_mappings_of_the_same_memory():
    if not numa.nodes() or numa.placement_error(node := numa.nodes()[0].id):
        pytest.skip("this process can't place memory")
    descriptor = os.memfd_create("placed")
    os.ftruncate(descriptor, 1 << 20)
    views = [mmap.mmap(descriptor, 1 << 20) for _ in range(2)]
    os.close(descriptor)
    ours, theirs = (ctypes.addressof(ctypes.c_char.from_buffer(view)) for view in views)
    numa.prefer(ours, 1 << 20, node)
    assert f"{theirs:x} prefer:{node} " in Path("/proc/self/numa_maps").read_text()


def test_a_node_that_does_not_exist_is_refused():
    assert numa.placement_error(1000)
