"""Checks the GPUs that torch sees, and their PCIe links."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from kvlift.config import Settings
from kvlift.host import numa
from kvlift.tools.doctor.finding import Finding
from kvlift.units import MIB, format_size

PROBE_BYTES = 64 * MIB
PROBE_REPEATS = 5
MAX_PCIE_LANES = 32


def check(settings: Settings, root: Path = Path("/")) -> Iterator[Finding]:
    if not find_spec("torch"):
        yield Finding("note", "torch is not installed, which is enough for `kvlift serve`")
        return
    import torch

    if not torch.cuda.is_available():
        yield _explain_no_gpu(torch.__version__, bool(torch.version.cuda), len(numa.gpus(root)))
        return
    if torch.version.hip:
        yield Finding("failure", "kvlift supports NVIDIA GPUs only", "use it with KV on the CPU, or on another host")
        return
    if not find_spec("triton"):
        yield Finding("failure", "Triton is not installed", "reinstall torch with its dependencies")
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        description = f"GPU {index}, {properties.name} with {format_size(properties.total_memory)}"
        yield _check_pcie_link(description, numa.pci_address(properties), root)
    load_rate, save_rate = _measure_copy_rates()
    yield Finding("ok", f"a plain copy goes to GPU 0 at {load_rate / 1e9:.1f} GB/s, and back at {save_rate / 1e9:.1f}")
    if not settings.pin_memory:
        yield Finding("warning", "pin_memory is off, so copies are several times slower", "turn it on")


def _explain_no_gpu(torch_version: str, built_for_cuda: bool, num_gpus_on_bus: int) -> Finding:
    if not num_gpus_on_bus:
        return Finding("note", f"no GPU: torch {torch_version} runs on the CPU, and so does kvlift")
    if built_for_cuda:
        advice = "check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the container was given a GPU"
    else:
        advice = "install a CUDA build of torch"
    return Finding("warning", f"no GPU: the host has {num_gpus_on_bus}, but torch {torch_version} sees none", advice)


def _check_pcie_link(description: str, pci_address: str, root: Path) -> Finding:
    folder = root / "sys/bus/pci/devices" / pci_address
    try:
        # The current speed says nothing, since an idle GPU lowers it. It does keep its lanes.
        max_speed = (folder / "max_link_speed").read_text().strip()
        lanes = (folder / "current_link_width").read_text().strip()
        max_lanes = (folder / "max_link_width").read_text().strip()
    except OSError:
        return Finding("ok", description)
    # A virtual machine may show widths that mean nothing.
    is_plausible = lanes.isdecimal() and max_lanes.isdecimal() and 0 < int(lanes) <= int(max_lanes) <= MAX_PCIE_LANES
    if not is_plausible:
        return Finding("ok", description)
    if int(lanes) < int(max_lanes):
        fact = f"{description}, has {lanes} of its {max_lanes} PCIe lanes"
        return Finding("warning", fact, f"reseat it, or use an x{max_lanes} slot")
    return Finding("ok", f"{description}, on {lanes} lanes of up to {max_speed}")


def _measure_copy_rates() -> tuple[float, float]:
    """Return the bytes a second of the fastest plain copy to GPU 0, and of the fastest one back."""
    import torch

    from kvlift.tools.bench import HostLink, timed

    link = HostLink(PROBE_BYTES, torch.device("cuda", 0))
    load_seconds = min(timed(link.load) for _ in range(PROBE_REPEATS))
    save_seconds = min(timed(link.save) for _ in range(PROBE_REPEATS))
    return PROBE_BYTES / load_seconds, PROBE_BYTES / save_seconds
