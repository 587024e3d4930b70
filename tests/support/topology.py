"""Made-up machines, as sysfs and procfs describe them."""

from kvlift.units import GIB


def fake_host(root, memory=(64 * GIB, 64 * GIB), gpus=(), cpuless=(), allowed=None, policy="default"):
    """`memory` has each node's bytes, and `gpus` each GPU's node (-1 for none), at 0000:a0:00.0 and up."""
    nodes = range(len(memory))
    files = {
        "sys/devices/system/node/has_memory": ",".join(str(node) for node in nodes if memory[node]),
        "sys/devices/system/node/has_cpu": ",".join(str(node) for node in nodes if node not in cpuless),
        "proc/self/status": f"Name:\tpython\nMems_allowed_list:\t{allowed or f'0-{nodes[-1]}'}",
        "proc/self/numa_maps": f"00400000 {policy} file=/usr/bin/python3 mapped=1 N0=1",
    }
    for node in nodes:
        files[f"sys/devices/system/node/node{node}/meminfo"] = f"Node {node} MemTotal:  {memory[node] // 1024} kB"
    for index, node in enumerate(gpus):
        for name, value in {"vendor": "0x10de", "class": "0x030200", "numa_node": node}.items():
            files[f"sys/bus/pci/devices/0000:{0xA0 + index:x}:00.0/{name}"] = value
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")
    return root
