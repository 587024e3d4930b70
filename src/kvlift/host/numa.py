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

_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"
_MBIND_SYSCALL_BY_MACHINE = {"x86_64": 237, "aarch64": 235}
_MPOL_PREFERRED = 1
_BITS_PER_WORD = 64


class NumaNode(NamedTuple):
    id: int
    memory: int
    """Bytes in all, free or not."""


def nodes(root: Path = Path("/")) -> list[NumaNode]:
    """The nodes whose RAM this process may use, in order. Empty if the kernel doesn't tell.

    Nodes without CPUs are left out: their memory is a GPU's own, or a CXL device's.
    """
    folder = root / "sys/devices/system/node"
    usable_ids = _parse_list(_read_text(folder / "has_memory"))
    usable_ids &= _parse_list(_read_text(folder / "has_cpu"))
    allowed = re.search(r"^Mems_allowed_list:\s*(\S+)", _read_text(root / "proc/self/status"), re.MULTILINE)
    if allowed:
        usable_ids &= _parse_list(allowed[1])
    found = []
    for node_id in sorted(usable_ids):
        total_kib = re.search(r"MemTotal:\s*(\d+)", _read_text(folder / f"node{node_id}/meminfo"))
        if total_kib:
            found.append(NumaNode(node_id, int(total_kib[1]) * KIB))
    return found


def policy(root: Path = Path("/")) -> str | None:
    """The memory policy that this process was started under, as by `numactl`: "bind:0". None for the default."""
    try:
        with (root / "proc/self/numa_maps").open(errors="replace") as mappings:
            # Each line has a mapping's address, and then its policy.
            words = mappings.readline().split()
    except OSError:
        return None
    if len(words) < 2 or words[1] == "default":
        return None
    return words[1]


def pci_address(gpu: Any) -> str:
    """A GPU's PCI address, from what `torch.cuda.get_device_properties` gives."""
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def node_of(address: str, root: Path = Path("/")) -> int | None:
    """The node of the PCI device at an address such as "0000:1b:00.0". None if the firmware names none."""
    text = _read_text(root / "sys/bus/pci/devices" / address.lower() / "numa_node")
    return int(text) if text.isdecimal() else None


def gpus(root: Path = Path("/")) -> dict[str, int | None]:
    """The node of each NVIDIA GPU on the bus, by PCI address. A container also sees those that it can't use."""
    node_by_address = {}
    for device in sorted((root / "sys/bus/pci/devices").glob("*")):
        is_nvidia = _read_text(device / "vendor") == _NVIDIA_VENDOR_ID
        if is_nvidia and _read_text(device / "class").startswith(_DISPLAY_PCI_CLASS):
            node_by_address[device.name] = node_of(device.name, root)
    return node_by_address


def prefer(address: int, size: int, node: int) -> None:
    """Have these mapped pages come from `node` while it has room, or raise OSError.

    For a shared mapping the kernel keeps this with the file, so it holds whichever process touches them first.
    """
    mbind = _MBIND_SYSCALL_BY_MACHINE.get(platform.machine())
    if mbind is None:
        raise OSError(f"kvlift can't place memory on {platform.machine()}")
    word, bit = divmod(node, _BITS_PER_WORD)
    node_mask = (ctypes.c_ulong * (word + 1))()
    node_mask[word] = 1 << bit
    # The kernel reads one bit fewer than it is told.
    max_node = _BITS_PER_WORD * len(node_mask) + 1
    flags = 0
    arguments = [mbind, address, size, _MPOL_PREFERRED, ctypes.addressof(node_mask), max_node, flags]
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(*map(ctypes.c_long, arguments)) != 0:
        errno = ctypes.get_errno()
        raise OSError(errno, os.strerror(errno))


def placement_error(node: int) -> str | None:
    """Why this process can't place memory on `node`, or None if it can. Docker needs the capability SYS_NICE."""
    page = mmap.mmap(-1, mmap.PAGESIZE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    try:
        prefer(address, len(page), node)
    except OSError as error:
        return error.strerror or str(error)
    return None


def _parse_list(text: str) -> set[int]:
    """The members of a list in the kernel's notation: "0-2,5"."""
    members: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        members.update(range(int(first), int(last or first) + 1))
    return members


def _read_text(path: Path) -> str:
    """Empty if the file can't be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
