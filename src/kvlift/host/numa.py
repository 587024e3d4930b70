"""The host's NUMA nodes, which of them each GPU hangs on, and placing memory on one.

All that is read comes from sysfs and procfs under `root`, so that a test can describe any machine.
"""

import ctypes
import mmap
import os
import platform
import re
from pathlib import Path
from typing import Any, NamedTuple

from kvlift.units import KIB

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_MBIND = {"x86_64": 237, "aarch64": 235}
_MPOL_PREFERRED = 1


class Node(NamedTuple):
    id: int
    memory: int
    """Bytes in all, free or not."""


def nodes(root: Path = Path("/")) -> list[Node]:
    """The nodes whose RAM this process may use, in order. Empty if the kernel doesn't tell.

    Nodes without CPUs are left out: their memory is a GPU's own, or a CXL device's.
    """
    folder = root / "sys/devices/system/node"
    usable = _numbers(_read(folder / "has_memory")) & _numbers(_read(folder / "has_cpu"))
    if allowed := re.search(r"^Mems_allowed_list:\s*(\S+)", _read(root / "proc/self/status"), re.MULTILINE):
        usable &= _numbers(allowed[1])
    totals = {node: re.search(r"MemTotal:\s*(\d+)", _read(folder / f"node{node}/meminfo")) for node in sorted(usable)}
    return [Node(node, int(total[1]) * KIB) for node, total in totals.items() if total]


def policy(root: Path = Path("/")) -> str | None:
    """The memory policy that this process was started under, as by `numactl`: "bind:0". None for the default."""
    try:
        with (root / "proc/self/numa_maps").open(errors="replace") as mappings:
            named = mappings.readline().split()[1:2]
    except OSError:
        return None
    return named[0] if named and named != ["default"] else None


def address_of(gpu: Any) -> str:
    """The PCI address in what `torch.cuda.get_device_properties` gives."""
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def node_of(address: str, root: Path = Path("/")) -> int | None:
    """The node of the PCI device at an address such as "0000:1b:00.0". None if the firmware names none."""
    text = _read(root / "sys/bus/pci/devices" / address.lower() / "numa_node")
    return int(text) if text.isdecimal() else None


def gpus(root: Path = Path("/")) -> dict[str, int | None]:
    """The node of each NVIDIA GPU on the bus, by PCI address. A container also sees those that it can't use."""
    return {
        device.name: node_of(device.name, root)
        for device in sorted((root / "sys/bus/pci/devices").glob("*"))
        if _read(device / "vendor") == _NVIDIA and _read(device / "class").startswith(_DISPLAY_CLASS)
    }


def prefer(address: int, size: int, node: int) -> None:
    """Have these mapped pages come from `node` while it has room, or raise OSError.

    For a shared mapping the kernel keeps this with the file, so it holds whichever process touches them first.
    """
    if (call := _MBIND.get(platform.machine())) is None:
        raise OSError(f"kvlift can't place memory on {platform.machine()}")
    mask = (ctypes.c_ulong * (node // 64 + 1))()
    mask[-1] = 1 << node % 64
    # The kernel reads one bit fewer than it is told.
    arguments = call, address, size, _MPOL_PREFERRED, ctypes.addressof(mask), 64 * len(mask) + 1, 0
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def refusal(node: int) -> str | None:
    """Why this process can't place memory on `node`, if so. Docker allows it only with the capability SYS_NICE."""
    page = mmap.mmap(-1, mmap.PAGESIZE)
    try:
        prefer(ctypes.addressof(ctypes.c_char.from_buffer(page)), len(page), node)
    except OSError as error:
        return error.strerror or str(error)
    return None


def _numbers(text: str) -> set[int]:
    """The members of a list in the kernel's notation: "0-2,5"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in spans for number in range(int(first), int(last or first) + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
